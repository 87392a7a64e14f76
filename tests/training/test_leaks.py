"""No image that the encoder was trained on is scored, and no scored image is tuned on."""

import json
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
from wcl_train.training import features

CPU = torch.device("cpu")
UNTRAINED = [*TINY, "--epochs", 0]


def load(recipe, data, **keys):
    return load_data(load_recipe(recipe, {"data": str(data), "image_size": 8, **keys}), World(CPU))


def scored(wcl, run, *flags):
    """How many images the scores rest on, and what results.json says of those that were trained on."""
    wcl("evaluate", run, *flags)
    results = json.loads((run / "results.json").read_text())
    return sum(group["count"] for group in results["groups"].values()), results["trained_on"]


@pytest.mark.parametrize("size", [8, 72], ids=["kept in memory", "read at each step"])
def test_copies_links_and_other_formats_are_left_out(size, folder):
    clean = load("folder", folder, image_size=size).test.files
    shutil.copy(folder / "train/cat/0.png", folder / "train/cat/within one split.png")
    shutil.copy(folder / "train/cat/0.png", folder / "val/cat/copy.png")
    (folder / "val/cat/link.png").symlink_to(folder / "train/dog/1.png")
    with Image.open(folder / "train/dog/2.png") as image:
        image.save(folder / "val/dog/converted.bmp")
    data = load("folder", folder, image_size=size)
    assert [path.name for path in data.overlap.left_out.files] == ["copy.png", "link.png", "converted.bmp"]
    assert (data.test.files, len(data.train)) == (clean, 9)


def test_images_that_differ_only_outside_the_crop_are_not_copies(folder):
    with Image.open(folder / "train/cat/0.png") as image:
        image.putpixel((0, 0), (1, 2, 3))
        image.save(folder / "val/cat/other.png")
    assert len(load("folder", folder).test) == 7


def test_a_validation_image_that_copies_a_test_image_is_not_tuned_on(table):
    shutil.copy(table.parent / "photos/été 18.png", table.parent / "photos/été 27.png")
    data = load("table", table)
    assert (len(data.val), len(data.test)) == (8, 9)


def test_a_public_data_set_keeps_its_protocol(cifar10, capsys):
    data = load("cifar10", cifar10)  # all its batches are the same
    assert (len(data.test), len(data.overlap.left_out), data.overlap.scored) == (8, 0, 8)
    report_data(load_recipe("cifar10"), data)
    assert "trains on 8 of the 8 scored images" in capsys.readouterr().err


def test_a_made_split_keeps_copies_together(table):
    for i in range(36):
        shutil.copy(table.parent / f"photos/été {i:02}.png", table.parent / f"{i}.png")
    rows = [f"{name},{'ab'[i % 2]}" for i in range(36) for name in (f"photos/été {i:02}.png", f"{i}.png")]
    table.write_text("\n".join(["file,label", *rows]), "utf-8")
    data = load("table", table)
    assert [(len(split), len(set(split.digests))) for split in (data.train, data.val, data.test)] == [
        (52, 26),
        (8, 4),
        (12, 6),
    ]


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


@pytest.mark.parametrize("flags", [[], ["--image-size", 72, "--no-check-images"]])
def test_the_scores_leave_out_a_copy_and_count_it(flags, folder, wcl, tmp_path):
    shutil.copy(folder / "train/cat/0.png", folder / "val/cat/copy.png")
    wcl("train", "folder", "--data", folder, *UNTRAINED, *flags, "--out", run := tmp_path / "run")
    assert scored(wcl, run) == (6, {"left_out": 1, "scored": 0})
    assert "1 test image(s) are left out" in wcl.warnings[0] and "copy.png" in wcl.warnings[0]
    assert scored(wcl, run, "--score-trained-images") == (7, {"left_out": 0, "scored": 1})
    assert "for 7 images" in wcl("embed", run, "--out", tmp_path / "features.npz")


def test_a_group_whose_test_images_are_all_copies_stops_the_training(folder, wcl, tmp_path):
    for i in range(3):
        shutil.copy(folder / f"train/dog/{i}.png", folder / "val/dog")
    error = wcl("train", "folder", "--data", folder, *UNTRAINED, "--out", tmp_path / "run", fails=True)
    assert "no test image that is not a copy" in error and "dog" in error


def test_a_run_without_labels_knows_the_images_that_it_trained_on(folder, table, wcl, tmp_path):
    pool = shutil.copytree(folder / "val/dog", tmp_path / "pool")
    wcl("train", "folder", "--data", pool, *UNTRAINED, "--batch-size", 2, "--out", run := tmp_path / "run")
    shutil.rmtree(pool)
    assert scored(wcl, run, "--data", table) == (9, {"left_out": 0, "scored": 0})
    assert scored(wcl, run, "--data", folder) == (3, {"left_out": 3, "scored": 0})
    assert json.loads((run / "results.json").read_text())["worst_group_accuracy"] is None  # no dog is left
    shutil.rmtree(folder / "val/cat")
    assert "trained on all 3 test images" in wcl("evaluate", run, "--data", folder, fails=True)


def test_a_run_that_kept_no_record_is_scored_once_it_has_one(folder, wcl, tmp_path):
    run = tmp_path / "run"
    command = ["train", "folder", "--data", folder / "val/dog", *UNTRAINED, "--batch-size", 2, "--image-size", 72]
    wcl(*command, "--no-check-images", "--out", run)
    assert "has no record of its images" in wcl("evaluate", run, "--data", folder, fails=True)
    assert scored(wcl, run, "--data", folder, "--score-trained-images") == (6, {"left_out": 0, "scored": None})
    assert "already finished" in wcl(*command, "--out", run)
    assert scored(wcl, run, "--data", folder) == (3, {"left_out": 3, "scored": 0})


def test_a_run_that_starts_from_anothers_encoder_inherits_its_record(folder, wcl, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    for name in ("cat", "dog"):
        shutil.copy(folder / "val" / name / "0.png", pool / f"{name}.png")
    first, second = tmp_path / "first", tmp_path / "second"
    flags = [*UNTRAINED, "--batch-size", 2, "--model", "resnet18", "--method", "simclr"]
    wcl("train", "folder", "--data", pool, *flags, "--out", first)
    wcl("train", "folder", "--data", folder, *flags, "--pretrained", "--weights", first / "encoder.pt", "--out", second)
    shutil.rmtree(first)
    assert scored(wcl, second) == (4, {"left_out": 2, "scored": 0})
    shutil.rmtree(second)  # pytest keeps its folders


def test_an_encoder_whose_run_kept_no_record_is_refused_until_it_has_one(folder, wcl, tmp_path):
    first, flags = tmp_path / "first", [*UNTRAINED, "--batch-size", 2, "--model", "resnet18", "--image-size", 72]
    earlier = ["train", "folder", "--data", folder / "val", *flags, "--method", "simclr", "--out", first]
    later = ["train", "folder", "--data", folder, *flags, "--pretrained", "--weights", first / "encoder.pt"]
    wcl(*earlier, "--no-check-images")
    assert "has no record of its images" in wcl(*later, "--out", tmp_path / "second", fails=True)
    wcl(*earlier)
    assert "not a copy of a training image" in wcl(*later, "--out", tmp_path / "second", fails=True)
    shutil.rmtree(first)  # pytest keeps its folders


def test_a_swap_that_the_fingerprint_misses_is_left_out(folder, wcl, tmp_path):
    for i in range(4, 64):  # now only every second file is in the fingerprint
        write_image(folder / f"train/dog/{i}.png", i, (4, 4))
    wcl("train", "folder", "--data", folder, *UNTRAINED, "--out", run := tmp_path / "run")
    trained_on, held_out = folder / "train/cat/1.png", folder / "val/cat/1.png"
    content = held_out.read_bytes()
    held_out.write_bytes(trained_on.read_bytes())
    trained_on.write_bytes(content)
    assert scored(wcl, run) == (5, {"left_out": 1, "scored": 0})


@pytest.mark.parametrize(("fixture", "bank", "queries"), [("folder", 6, 2), ("table", 18, 9)])
def test_the_monitor_never_sees_a_scored_image(fixture, bank, queries, wcl, request, tmp_path):
    """The folder's validation images are its scored ones, and the table has both kinds."""
    source = request.getfixturevalue(fixture)
    with mock.patch.object(features, "extract", wraps=features.extract) as extract:
        wcl("train", fixture, "--data", source, *TINY, "--out", tmp_path / "run")
    known, asked = (set(call.args[1].files) for call in extract.call_args_list)
    assert (len(known), len(asked), len(known | asked)) == (bank, queries, bank + queries)
    assert (known | asked).isdisjoint(load(fixture, source).test.files)
