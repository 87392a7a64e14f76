"""Small data sets in the layouts that users have, and ways to run the `wcl` command."""

import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from tests.training.support import ATTRIBUTES, CIFAR_CLASSES, LABELS, write_checked, write_image
from wcl_train.__main__ import main

ROOT = Path(__file__).parents[2]
WNIDS = ["n02869837", "n01749939", "n02488291"]


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """The trainer runs as it does for users, and as it does in the subprocesses that it is compared with."""


@pytest.fixture(autouse=True)
def one_thread():
    """Bitwise comparisons with subprocesses need the same thread count on both sides."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def child_env():
    roots = os.pathsep.join(str(ROOT / name) for name in (".", "kernels", "train"))
    return os.environ | {"PYTHONPATH": roots, "OMP_NUM_THREADS": "1"}


@pytest.fixture
def wcl(capsys):
    """Run a command in this process, on the CPU. Returns its output, or with `fails` its error message.

    The warnings of the last command are in `wcl.warnings`.
    """

    def run(*arguments, fails=False):
        status = main([*map(str, arguments), "--device", "cpu", "--workers", "0"])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        run.warnings = err.split("wcl: warning: ")[1:]
        return err.rpartition("wcl: error: ")[2] if fails else out

    return run


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "pets"
    for split, count in (("train", 4), ("val", 3)):
        for label, name in enumerate(("cat", "dog")):
            for i in range(count):
                write_image(root / split / name / f"{i}.png", [count, label, i])
    return root


@pytest.fixture
def table(tmp_path):
    """36 images in a flat folder: of each of 3 × 3 groups, two in train, one in val and one in test."""
    lines = ["file,label,attribute,split"]
    for i in range(36):
        write_image(tmp_path / "own" / "photos" / f"été {i:02}.png", i)
        split = ("train", "train", "val", "test")[i // 9]
        lines.append(f"photos/été {i:02}.png,{LABELS[i % 3]},{ATTRIBUTES[i // 3 % 3]},{split}")
    (path := tmp_path / "own" / "labels.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.fixture
def cifar_folders(tmp_path):
    """CIFAR-10's classes as folders. Each image is one shade of grey, which tells its class."""
    for split, count in (("train", 10), ("test", 1)):
        for label, name in enumerate(CIFAR_CLASSES):
            (folder := tmp_path / "cifar-folders" / split / name).mkdir(parents=True)
            for i in range(count):
                Image.new("L", (32, 32), 20 * label + i).save(folder / f"{i}.png")
    return tmp_path / "cifar-folders"


@pytest.fixture
def imagenet(tmp_path):
    root = tmp_path / "imagenet"
    for label, wnid in enumerate(WNIDS):
        for i in range(3):
            write_image(root / "train" / wnid / f"{wnid}_{i}.JPEG", [label, i])
        write_image(root / "val" / wnid / f"ILSVRC2012_val_0000000{label}.JPEG", label)
    return root


@pytest.fixture
def waterbirds(tmp_path):
    """24 images: in each split, two of each group."""
    root = tmp_path / "cub" / "waterbird_complete95_forest2water2"
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    for i in range(24):
        name = f"00{i % 2}.Some_Bird/Some_Bird_{i:04}.jpg"
        write_image(root / name, i)
        lines.append(f"{i + 1},{name},{i % 2},{i // 8},{i // 2 % 2},/o/ocean/{i:08}.jpg")
    (root / "metadata.csv").write_text("\n".join(lines) + "\n")
    return root.parent


CELEBA_NAMES = ["5_o_Clock_Shadow", "Attractive", "Bald", "Male", "Young"]
CELEBA_ROWS = [(f"{i + 1:06}.jpg", [-1, i % 2 * 2 - 1, 1, i // 2 % 2 * 2 - 1, -1], i // 8) for i in range(24)]


@pytest.fixture
def celeba(tmp_path):
    root = tmp_path / "celeba-official"
    for i, (name, _, _) in enumerate(CELEBA_ROWS):
        write_image(root / "img_align_celeba" / name, i)
    rows = "".join(f"{name} {' '.join(f'{value:2}' for value in values)}\n" for name, values, _ in CELEBA_ROWS)
    (root / "list_attr_celeba.txt").write_text(f"{len(CELEBA_ROWS)}\n{' '.join(CELEBA_NAMES)} \n{rows}")
    (root / "list_eval_partition.txt").write_text("".join(f"{name} {split}\n" for name, _, split in CELEBA_ROWS))
    return root


@pytest.fixture
def celeba_kaggle(tmp_path):
    root = tmp_path / "celeba-kaggle"
    for i, (name, _, _) in enumerate(CELEBA_ROWS):
        write_image(root / "img_align_celeba" / "img_align_celeba" / name, i)
    tables = {
        "list_attr_celeba.csv": [["image_id", *CELEBA_NAMES], *([name, *values] for name, values, _ in CELEBA_ROWS)],
        "list_eval_partition.csv": [["image_id", "partition"], *([name, split] for name, _, split in CELEBA_ROWS)],
    }
    for name, rows in tables.items():
        (root / name).write_bytes("".join(",".join(map(str, row)) + "\r\n" for row in rows).encode())
    return root


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def write_cifar(root, monkeypatch, reader, label_key):
    base = root / reader.base_folder
    batch = pickle.dumps({"data": pixels(8, 3072), label_key: [0, 1] * 4})
    for listing in ("train_list", "test_list"):
        monkeypatch.setattr(
            reader, listing, [write_checked(base / name, batch) for name, _ in getattr(reader, listing)]
        )
    _, md5 = write_checked(base / reader.meta["filename"], pickle.dumps({reader.meta["key"]: ["ant", "bee"]}))
    monkeypatch.setitem(reader.meta, "md5", md5)
    return root


@pytest.fixture
def cifar10(tmp_path, monkeypatch):
    return write_cifar(tmp_path / "cifar", monkeypatch, datasets.CIFAR10, "labels")


@pytest.fixture
def cifar100(tmp_path, monkeypatch):
    return write_cifar(tmp_path / "cifar", monkeypatch, datasets.CIFAR100, "fine_labels")


@pytest.fixture
def stl10(tmp_path, monkeypatch):
    base = tmp_path / "stl" / datasets.STL10.base_folder
    images, labels = pixels(4, 3, 96, 96).tobytes(), bytes([1, 2, 1, 2])
    for listing in ("train_list", "test_list"):
        names = [name for name, _ in getattr(datasets.STL10, listing)]
        entries = [write_checked(base / name, labels if name.endswith("_y.bin") else images) for name in names]
        monkeypatch.setattr(datasets.STL10, listing, entries)
    (base / "class_names.txt").write_text("ant\nbee\n")
    return base.parent


@pytest.fixture
def fashion_mnist(tmp_path):
    """The four packed files in one folder, as Debian installs them."""
    root = tmp_path / "fashion"
    root.mkdir()
    for prefix, count in (("train", 20), ("t10k", 10)):
        images = struct.pack(">4I", 0x803, count, 28, 28) + pixels(count, 28, 28).tobytes()
        labels = struct.pack(">2I", 0x801, count) + bytes(i % 10 for i in range(count))
        (root / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (root / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return root
