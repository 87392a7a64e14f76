"""Saving an encoder's features for other programs."""

import os
from pathlib import Path

import numpy as np

from wcl_train.data import Data, decode
from wcl_train.data.entries import image_folder
from wcl_train.data.listing import list_images
from wcl_train.data.splits import Split, by_class
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.storage import atomic
from wcl_train.support.text import readable
from wcl_train.support.world import World
from wcl_train.training.features import extract
from wcl_train.training.models import Network

Arrays = dict[str, np.ndarray]  # each with a row for every image


def embed_split(network: Network, recipe: Recipe, data: Data, name: str) -> Arrays:
    split: Split | None = getattr(data, name)
    if not split:
        raise UserError(f"the run's data has no {name} split")
    files = _file_names(split.files, recipe) or [f"{name}/{row}" for row in range(len(split))]
    arrays = {"features": extract(network, split, recipe).numpy(), "files": np.array(files)}
    if data.labelled:
        arrays["labels"] = _names(data.class_names)[split.labels.numpy()]
        arrays["groups"] = _names(data.group_names)[split.groups.numpy()]
    return arrays


def embed_everything(network: Network, recipe: Recipe, world: World) -> Arrays:
    """Every image of the table or the folder at `recipe.data`."""
    listing = list_images(Path(recipe.data))
    split = decode(by_class(listing.paths, [0] * len(listing.paths)), recipe, world, len(listing.paths))
    arrays = {"features": extract(network, split, recipe).numpy(), "files": np.array(_file_names(split.files, recipe))}
    if listing.labels:
        arrays |= {"labels": _names(listing.labels), "groups": _names(listing.groups)}
    return arrays


def check_output(path: Path) -> None:
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise UserError(f"--out must name a file that ends in .npz, not {path}")


def write_arrays(path: Path, arrays: Arrays) -> None:
    if not np.isfinite(arrays["features"]).all():
        raise UserError("the encoder gives features that are not finite; if it ran in fp16, try --amp off")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _names(names: list[str]) -> np.ndarray:
    return np.array([readable(name) for name in names])


def _file_names(paths: list[Path], recipe: Recipe) -> list[str]:
    """From where the table's paths start, or from the data folder, spelled so that they open."""
    source = Path(recipe.data)
    root = image_folder(source) if source.is_file() else source
    return [Path(os.path.relpath(path, root)).as_posix() for path in paths]
