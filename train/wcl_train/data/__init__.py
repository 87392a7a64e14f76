"""From a recipe to checked data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from wcl_train.data.backgrounds import read_cifar_backgrounds, read_cifar_tinted
from wcl_train.data.digits import read_digits
from wcl_train.data.folders import read_folders
from wcl_train.data.grouped import read_celeba, read_waterbirds
from wcl_train.data.images import SIXTEEN_BITS, check_images, digest_images, load_images, stated_levels
from wcl_train.data.leaks import check_every_group_is_scored, for_tuning, without_trained_images
from wcl_train.data.own_table import read_own_table
from wcl_train.data.splits import Data, History, Split, digest_files
from wcl_train.data.standard import read_cifar, read_fashion_mnist, read_stl10
from wcl_train.errors import UserError
from wcl_train.recipe import REDRAWN, Recipe
from wcl_train.support.world import World

__all__ = ["IN_FILES", "Data", "History", "Split", "decode", "load_data", "load_whole_data", "read_data"]

NEW_RUN = History()
IN_FILES = ("table", "folder", "imagenet", "waterbirds", "celeba")
READERS: dict[str, Callable[[Recipe], Data]] = {
    "waterbirds": read_waterbirds,
    "celeba": read_celeba,
    "cifar10": read_cifar,
    "cifar100": read_cifar,
    "cifar10-backgrounds": read_cifar_backgrounds,
    "cifar10-tinted": read_cifar_tinted,
    "stl10": read_stl10,
    "fashion-mnist": read_fashion_mnist,
    "digits": read_digits,
}
# Files are decoded once and kept in memory up to this side and this total.
SMALL_SIDE, SMALL_BYTES = 64, 2 << 30


def read_data(
    recipe: Recipe, history: History = NEW_RUN, decode_table: Callable[[Split], Split] = lambda split: split
) -> Data:
    """Read the labels and list the files. Only `decode_table` opens images: a table's, before it is split."""
    if recipe.dataset in IN_FILES:
        _check_source(recipe)
    if history.earlier_release:
        recipe = replace(recipe, detect_split=False)
    if recipe.dataset == "table":
        data = read_own_table(recipe, history, decode_table)
    elif recipe.dataset in ("folder", "imagenet"):
        data = read_folders(recipe, history)
    else:
        data = READERS[recipe.dataset](recipe)
    if recipe.class_count not in (0, len(data.class_names)):
        raise UserError(
            f"the recipe is for {recipe.class_count} classes, but the data has {len(data.class_names)}; "
            "choose them with --classes FILE, or accept any number with --class-count 0"
        )
    if recipe.test_split == "val":
        if data.val is None:
            raise UserError(f"test_split is 'val', but this {recipe.dataset} data has no validation split")
        data = replace(data, test=data.val)
    for name, split in (("training", data.train), ("test", data.test), ("validation", data.val)):
        if data.labelled and split is not None and not len(split):
            raise UserError(f"the {name} split of {recipe.data} has no images")
    return data


def _check_source(recipe: Recipe) -> None:
    source, table = Path(recipe.data), recipe.dataset == "table"
    if not recipe.data:
        raise UserError(f"the {recipe.dataset} data set needs --data {'TABLE' if table else 'FOLDER'}")
    if table and source.is_dir():
        raise UserError(f"--data {source} is a folder; name the table in it, or use the folder recipe")
    if not table and not source.is_dir():
        advice = "; for a table, use the table recipe or --dataset table" if source.is_file() else ""
        raise UserError(f"--data {source} is not a folder{advice}")


def load_data(recipe: Recipe, world: World, history: History = NEW_RUN) -> Data:
    """The data to train on and to score, with no scored image that training reaches."""
    if history.scoring:
        recipe = replace(recipe, check_images=True)
    data = without_trained_images(load_whole_data(recipe, world, history), recipe, history.trained_on)
    if recipe.test_split == "tuning" and recipe.dataset not in REDRAWN:  # their readers paint a tuning split
        data = for_tuning(data)
    if not history.started:
        check_every_group_is_scored(data, recipe)
    return data


def load_whole_data(recipe: Recipe, world: World, history: History) -> Data:
    """Every image of every split, decoded or checked."""
    downloads = recipe.dataset not in IN_FILES
    if downloads and not world.is_writer:
        world.barrier()  # rank 0 goes first
    data = read_data(recipe, history, lambda split: decode(split, recipe, world, len(split)))
    if downloads and world.is_writer:
        world.barrier()

    count = len(data.train) + len(data.test) + len(data.val or ())
    levels = stated_levels(recipe)
    other_levels = b"" if levels in (None, SIXTEEN_BITS) else repr(levels).encode()  # they make other images

    def load(split: Split) -> Split:
        split = decode(split, recipe, world, count)
        return replace(split, content=digest_files(split.files) + other_levels) if split.files else split

    train, test = load(data.train), load(data.test)
    return replace(data, train=train, test=test, val=test if data.val is data.test else data.val and load(data.val))


def decode(split: Split, recipe: Recipe, world: World, count: int) -> Split:
    """Load small images into memory, or check that large ones decode. `count` images will be in memory together."""
    paths = split.images
    if split.digests or not len(split):
        return split
    if isinstance(paths, Tensor):
        return replace(split, digests=digest_images(paths))
    if recipe.image_size <= SMALL_SIDE and 3 * count * recipe.image_size**2 <= SMALL_BYTES:
        loaded = load_images(paths, recipe.image_size, stated_levels(recipe))
        return replace(split, images=loaded.images, files=paths, digests=loaded.digests)
    return replace(split, files=paths, digests=_check_on_all_ranks(paths, recipe, world) if recipe.check_images else [])


def _check_on_all_ranks(paths: list[Path], recipe: Recipe, world: World) -> list[int]:
    """Each rank decodes a share of the files, and all get every digest."""
    # A JPEG's digest depends on the scale that it is decoded at, so small images take the one that loading them uses.
    draft = 2 * recipe.image_size if recipe.image_size <= SMALL_SIDE else 8
    share = slice(world.rank, None, world.size)
    digests = torch.zeros(len(paths), dtype=torch.int64)
    digests[share] = torch.tensor(check_images(paths[share], draft, stated_levels(recipe)), dtype=torch.int64)
    return world.sum(digests.to(world.device)).tolist()
