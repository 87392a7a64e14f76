"""An image that is both trained on and scored is pointed out."""

import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

from tests.training.support import TINY, write_image
from wcl_train import data as loading
from wcl_train.data import load_data
from wcl_train.data.summary import report_data
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World

CPU = torch.device("cpu")
UNTRAINED = [*TINY, "--epochs", 0]


@pytest.fixture
def report(capsys):
    def run(recipe, data, **keys):
        recipe = load_recipe(recipe, {"data": str(data), "image_size": 8, **keys})
        report_data(recipe, load_data(recipe, World(CPU)))
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("size", [8, 72], ids=["kept in memory", "read at each step"])
def test_copies_links_and_other_formats_are_counted_and_named(size, folder, report):
    shutil.copy(folder / "train/cat/0.png", folder / "train/cat/within one split.png")
    assert report("folder", folder, image_size=size).err == ""
    shutil.copy(folder / "train/cat/0.png", folder / "val/cat/copy.png")
    (folder / "val/cat/link.png").symlink_to(folder / "train/dog/1.png")
    with Image.open(folder / "train/dog/2.png") as image:
        image.save(folder / "val/dog/converted.bmp")
    summary, *examples = report("folder", folder, image_size=size).err.splitlines()
    assert "3 image(s) are in more than one split" in summary and "3 of the 9 scored images" in summary
    assert [line.replace(f"{folder}/", "").strip() for line in examples] == [
        "train/cat/0.png (train) = val/cat/copy.png (val)",
        "train/dog/1.png (train) = val/cat/link.png (val)",
        "train/dog/2.png (train) = val/dog/converted.bmp (val)",
    ]


def test_images_that_differ_only_outside_the_crop_are_not_copies(folder, report):
    with Image.open(folder / "train/cat/0.png") as image:
        image.putpixel((0, 0), (1, 2, 3))
        image.save(folder / "val/cat/other.png")
    assert report("folder", folder).err == ""


def test_a_copy_in_val_and_test_is_found(table, report):
    shutil.copy(table.parent / "photos/été 18.png", table.parent / "photos/été 27.png")
    warning = report("table", table).err
    assert "1 image(s)" in warning and "0 of the 9 scored" in warning and "été 27.png (test)" in warning


def test_data_sets_without_files_are_compared_too(cifar10, report):
    assert "8 of the 8 scored images" in report("cifar10", cifar10).err  # all its batches are the same


def test_unchecked_images_are_said_to_be_uncompared(folder, report):
    assert "were not looked for" in report("folder", folder, image_size=72, check_images=False).out


def test_a_digest_depends_neither_on_the_ranks_nor_on_what_fits_in_memory(tmp_path, monkeypatch):
    for i in range(5):
        write_image(tmp_path / f"{i}.jpg", i, (80, 64))
    recipe = load_recipe("folder", {"data": str(tmp_path), "image_size": 8})
    expected = load_data(recipe, World(CPU)).train.digests
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)
    with mock.patch("torch.distributed.barrier"), mock.patch("torch.distributed.all_reduce") as all_reduce:
        for rank in range(2):
            load_data(recipe, World(CPU, rank, 2))
    assert sum(call.args[0] for call in all_reduce.call_args_list).tolist() == expected


def test_training_and_scoring_both_warn(folder, wcl, tmp_path):
    shutil.copy(folder / "train/cat/0.png", folder / "val/cat/copy.png")
    run = tmp_path / "run"
    for command in (["train", "folder", "--data", folder, *UNTRAINED, "--out", run], ["evaluate", run]):
        wcl(*command)
        (warning,) = wcl.warnings
        assert "1 of the 7 scored images" in warning


def test_a_run_without_labels_knows_the_images_that_it_trained_on(folder, table, wcl, tmp_path):
    pool = shutil.copytree(folder / "val/dog", tmp_path / "pool")
    wcl("train", "folder", "--data", pool, *UNTRAINED, "--batch-size", 2, "--out", run := tmp_path / "run")
    shutil.rmtree(pool)
    wcl("evaluate", run, "--data", table)
    assert wcl.warnings == []
    wcl("evaluate", run, "--data", folder)
    (warning,) = wcl.warnings
    assert "was trained on 3 of the 6 scored images" in warning and "val/dog/2.png" in warning


def test_a_swap_that_the_fingerprint_misses_is_pointed_out(folder, wcl, tmp_path):
    for i in range(4, 64):  # now only every second file is in the fingerprint
        write_image(folder / f"train/dog/{i}.png", i, (4, 4))
    wcl("train", "folder", "--data", folder, *UNTRAINED, "--out", run := tmp_path / "run")
    trained_on, scored = folder / "train/cat/1.png", folder / "val/cat/1.png"
    content = scored.read_bytes()
    scored.write_bytes(trained_on.read_bytes())
    trained_on.write_bytes(content)
    wcl("evaluate", run)
    (warning,) = wcl.warnings
    assert "was trained on 1 of the 6 scored images" in warning
