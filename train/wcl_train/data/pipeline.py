"""The input pipeline: which images each rank sees at each step, and their way to the device."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from wcl_train.data import Data, Split
from wcl_train.data.augment import augment
from wcl_train.data.images import centre_crop, open_image, stated_levels
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import generator, reseed
from wcl_train.support.signals import outlast_signals
from wcl_train.support.world import World

WORKER_BATCH = 128  # a step's files are decoded in pieces, or every worker would queue whole batches in memory
EVALUATION_BATCH = 256
CENTRE_SHARE = 224 / 256


@dataclass(frozen=True)
class Batch:
    """This rank's n images of one step, on its device."""

    views: Tensor  # uint8 [views × n, 3, size, size], with all first views first
    labels: Tensor  # [n]
    attributes: Tensor  # [n]


class Pipeline:
    """Augmented batches. A step's batch depends only on the seed, the step, and the rank among the ranks."""

    def __init__(self, recipe: Recipe, data: Data, world: World) -> None:
        self.recipe, self.world = recipe, world
        self.views = 1 if recipe.method == "supervised" else 2
        self.split = data.train if self.views == 1 else data.unlabelled or data.train
        self.attributes = data.attributes(self.split)
        self.steps_per_epoch = len(self.split) // recipe.batch_size
        if not self.steps_per_epoch:
            raise UserError(
                f"batch_size is {recipe.batch_size}, but there are only {len(self.split)} training images; "
                "lower --batch-size"
            )
        if recipe.batch_size < 2 * world.size:
            raise UserError(f"batch_size is {recipe.batch_size}, but {world.size} ranks need {2 * world.size} or more")

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        labels, attributes = self.split.labels.to(self.world.device), self.attributes.to(self.world.device)
        images = self.split.images
        in_memory = isinstance(images, Tensor)
        source = self._from_memory(images, start, stop) if isinstance(images, Tensor) else self._from_files(start, stop)
        for step, (views, rows) in enumerate(source, start):
            reseed(self.recipe.seed, "step", step, self.world.rank)
            yield Batch(augment(views, self.recipe, cropped=not in_memory), labels[rows], attributes[rows])

    def rows(self, start: int, stop: int, device: torch.device | str = "cpu") -> Iterator[Tensor]:
        """This rank's share of each step. Each epoch drops the images that do not fill a batch."""
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if step == start or position == 0:
                order = torch.randperm(len(self.split), generator=generator(self.recipe.seed, "order", epoch))
                batches = order.to(device).split(self.recipe.batch_size)
            yield batches[position][self.world.rank :: self.world.size]

    def _from_memory(self, images: Tensor, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.world.device
        images = images.contiguous().to(device)
        for rows in self.rows(start, stop, device):
            yield images[rows.repeat(self.views)], rows

    def _from_files(self, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.world.device
        pieces = -(-self.recipe.batch_size // (self.world.size * WORKER_BATCH))
        keys = (
            [(step, row) for row in piece.tolist()]
            for step, rows in enumerate(self.rows(start, stop), start)
            for piece in rows.tensor_split(pieces)
        )
        loader = iter(
            _loader(RandomCrops(self.split, self.recipe, self.views), self.recipe, device, batch_sampler=keys)
        )
        for _ in range(start, stop):
            parts = [[tensor.to(device, non_blocking=True) for tensor in next(loader)] for _ in range(pieces)]
            crops, rows = (torch.cat(column) for column in zip(*parts, strict=True))
            yield crops.transpose(0, 1).flatten(0, 1), rows


class RandomCrops(Dataset):
    """Decodes a file once and crops each view. The other augmentations run on the device."""

    def __init__(self, split: Split, recipe: Recipe, views: int) -> None:
        self.paths = [str(path) for path in split.images]
        self.seed, self.views, self.levels = recipe.seed, views, stated_levels(recipe)
        self.crop = v2.RandomResizedCrop(recipe.image_size, scale=(recipe.crop_scale, 1.0))

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        step, row = key
        image = open_image(Path(self.paths[row]), levels=self.levels)
        torch.default_generator.set_state(generator(self.seed, "crop", step, row).get_state())
        crops = [v2.functional.pil_to_tensor(self.crop(image)) for _ in range(self.views)]
        return torch.stack(crops), row


class CentreCrops(Dataset):
    def __init__(self, paths: Sequence[Path], recipe: Recipe) -> None:
        self.paths, self.size, self.levels = paths, recipe.image_size, stated_levels(recipe)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> Tensor:
        return centre_crop(open_image(self.paths[row], levels=self.levels), self.size, CENTRE_SHARE)


def plain_batches(split: Split, recipe: Recipe, device: torch.device) -> Iterator[Tensor]:
    """The images in order, without augmentation, as uint8 [n, 3, size, size]."""
    size, rows = recipe.image_size, min(EVALUATION_BATCH, recipe.micro_batch or EVALUATION_BATCH)
    if isinstance(split.images, Tensor):
        batches: Iterable[Tensor] = split.images.split(rows)
    else:
        batches = _loader(CentreCrops(split.images, recipe), recipe, device, batch_size=rows)
    for batch in batches:
        batch = batch.to(device, non_blocking=True)
        if batch.shape[-2:] != (size, size):
            batch = F.interpolate(batch.float(), (size, size), mode="bilinear", antialias=True).round().byte()
        yield batch.expand(-1, 3, -1, -1)


def _loader(dataset: Dataset, recipe: Recipe, device: torch.device, **batching: Any) -> DataLoader:
    workers = recipe.workers
    if workers < 0:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(16, max(0, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))
    pinned = device.type == "cuda"
    return DataLoader(dataset, num_workers=workers, pin_memory=pinned, worker_init_fn=outlast_signals, **batching)
