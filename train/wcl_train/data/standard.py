"""The small data sets that torchvision reads and downloads."""

import gzip
import math
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from wcl_train.data.locate import child, find
from wcl_train.data.splits import Data, Split, by_class
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe


def read_cifar(recipe: Recipe) -> Data:
    reader = datasets.CIFAR10 if recipe.dataset == "cifar10" else datasets.CIFAR100
    parts = [_open(reader, recipe, train=train) for train in (True, False)]
    train, test = (by_class(torch.from_numpy(part.data).permute(0, 3, 1, 2), part.targets) for part in parts)
    return Data(parts[0].classes, parts[0].classes, train, test)


def read_stl10(recipe: Recipe) -> Data:
    parts = [_open(datasets.STL10, recipe, split=split) for split in ("train", "test", "train+unlabeled")]
    train, test, everything = (by_class(torch.from_numpy(part.data), part.labels.astype(np.int64)) for part in parts)
    return Data(parts[0].classes, parts[0].classes, train, test, unlabelled=everything)


def read_fashion_mnist(recipe: Recipe) -> Data:
    """torchvision's layout, or the four IDX files in one folder, as Zalando and Debian ship them."""
    root, names = _root(recipe), list(datasets.FashionMNIST.classes)
    if child(root, "train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"):
        train, test = (_idx_split(root, prefix) for prefix in ("train", "t10k"))
    else:
        parts = [_open(datasets.FashionMNIST, recipe, train=train) for train in (True, False)]
        train, test = (by_class(part.data[:, None], part.targets) for part in parts)
    return Data(names, names, train, test)


def _root(recipe: Recipe) -> Path:
    return Path(recipe.data or "data")


def _open(reader: Callable[..., Any], recipe: Recipe, **options: Any) -> Any:
    root = _root(recipe)
    if root.name == getattr(reader, "base_folder", "FashionMNIST"):
        root = root.parent
    try:
        return reader(str(root), download=recipe.download, **options)
    except (RuntimeError, OSError) as error:
        tried = "found or downloaded" if recipe.download else "found (download is off)"
        raise UserError(f"{recipe.dataset} could not be {tried} in {root}: {error}") from None


def _idx_split(root: Path, prefix: str) -> Split:
    names = (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte")
    images, labels = (_read_idx(find(root, (), name, f"{name}.gz")) for name in names)
    if len(images) != len(labels):
        raise UserError(f"{root}: {names[0]} has {len(images)} images, but {names[1]} has {len(labels)} labels")
    return by_class(images[:, None], labels)


def _read_idx(path: Path) -> Tensor:
    """torchvision's reader takes only unpacked files in its own layout, and a system folder is read-only."""
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
    except (gzip.BadGzipFile, EOFError, zlib.error, IndexError, struct.error) as error:
        raise UserError(f"{path} is not an IDX file ({error}); download it again") from None
    pixels = raw[4 + 4 * len(shape) :]
    if raw[:3] != b"\0\0\x08" or len(pixels) != math.prod(shape):
        raise UserError(f"{path} is not a complete IDX file; download it again")
    return torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(shape)
