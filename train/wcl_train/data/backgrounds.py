"""CIFAR-10's vehicles and animals, pasted on a photograph that nearly gives the class away."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image
from torch import Tensor

from wcl_train.data.folders import read_folders
from wcl_train.data.images import digest_images, load_images
from wcl_train.data.locate import child
from wcl_train.data.splits import Data, Split
from wcl_train.data.standard import read_cifar
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import generator

CLASSES = {
    "vehicle": ("airplane", "automobile", "ship", "truck"),
    "animal": ("bird", "cat", "deer", "dog", "frog", "horse"),
}
PHOTOGRAPHS = {"temple": "china.jpg", "flower": "flower.jpg"}  # scikit-learn ships both
TRAIN_OBJECTS, TEST_OBJECTS = 960, 480  # of each class
AGREEMENT = 0.95  # share of the training images whose photograph follows the class
CIFAR_SIDE, CROP_SIDE = 32, 64
OBJECT_SHARE = 44 / 64  # of the image's side


def read_cifar_backgrounds(recipe: Recipe) -> Data:
    """The same images for every seed. Each test object appears once on each photograph."""
    in_folders = recipe.data and child(Path(recipe.data), "train")
    cifar = read_folders(recipe) if in_folders else read_cifar(replace(recipe, dataset="cifar10"))
    kinds = [name.lower() for name in cifar.class_names]
    if absent := [kind for members in CLASSES.values() for kind in members if kind not in kinds]:
        raise UserError(f"{recipe.data} is not CIFAR-10: it lacks the classes {', '.join(absent)}")
    random = generator("backgrounds")

    objects, labels = _objects(cifar.train, kinds, TRAIN_OBJECTS)
    backgrounds = labels.clone()
    for label in (0, 1):
        members = (labels == label).nonzero()[:, 0]
        shuffled = members[torch.randperm(len(members), generator=random)]
        backgrounds[shuffled[round(AGREEMENT * len(members)) :]] = 1 - label
    train = _paste(objects, labels, backgrounds, recipe.image_size, random)

    objects, labels = _objects(cifar.test, kinds, TEST_OBJECTS)
    backgrounds = torch.arange(2).repeat_interleave(len(labels))
    test = _paste(objects.repeat(2, 1, 1, 1), labels.repeat(2), backgrounds, recipe.image_size, random)
    groups = [f"{name} on {photograph}" for name in CLASSES for photograph in PHOTOGRAPHS]
    return Data(list(CLASSES), groups, train, test, group_attributes=[0, 1, 0, 1])


def _objects(split: Split, kinds: list[str], count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` vehicles and as many animals, the first of each kind in equal parts, and their labels."""
    rows, labels = [], []
    for label, members in enumerate(CLASSES.values()):
        for kind in members:
            first = (split.labels == kinds.index(kind)).nonzero()[: count // len(members), 0]
            rows.append(first)
            labels += [label] * len(first)
    images = split.take(torch.cat(rows)).images
    return images if isinstance(images, Tensor) else load_images(images, CIFAR_SIDE).images, torch.tensor(labels)


def _paste(objects: Tensor, labels: Tensor, backgrounds: Tensor, size: int, random: torch.Generator) -> Split:
    """Each object in the middle of a random crop of its photograph."""
    photographs = [torch.tensor(load_sample_image(name)).permute(2, 0, 1) for name in PHOTOGRAPHS.values()]
    side = round(OBJECT_SHARE * size)
    middle = slice((size - side) // 2, (size + side) // 2)
    images = torch.empty(len(objects), 3, size, size, dtype=torch.uint8)
    for image, thing, background in zip(images, objects, backgrounds.tolist(), strict=True):
        photograph = photographs[background]
        _, height, width = photograph.shape
        top, left = (int(torch.randint(length - CROP_SIDE + 1, (), generator=random)) for length in (height, width))
        image[:] = _resize(photograph[:, top : top + CROP_SIDE, left : left + CROP_SIDE], size)
        image[:, middle, middle] = _resize(thing, side)
    content = hashlib.sha256(objects.contiguous().numpy().tobytes()).digest()
    return Split(images, labels, 2 * labels + backgrounds, content, digests=digest_images(objects))


def _resize(image: Tensor, side: int) -> Tensor:
    return F.interpolate(image[None].float(), (side, side), mode="bilinear", antialias=True)[0].round().byte()
