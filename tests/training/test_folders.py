"""Folders without labels, and what else users' folders and class lists hold."""

import json
import shutil
import unicodedata

import pytest

from tests.training.support import TINY, write_image
from wcl_train.data import read_data
from wcl_train.errors import UserError
from wcl_train.recipe import METHODS
from wcl_train.recipe_files import load_recipe


def read(root, **keys):
    return read_data(load_recipe("folder", {"data": str(root), **keys}))


@pytest.mark.parametrize("places", [["."], ["train"], ["train/all"], [".", "2023", "2024/may"]])
def test_images_without_labels_are_all_for_training(places, tmp_path):
    for place in places:
        write_image(tmp_path / place / "0.png", 0)
    data = read(tmp_path)
    assert (data.labelled, len(data.train), len(data.test)) == (False, len(places), 0)


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"supervised", "oracle-weight", "attribute-oracle"}))
def test_every_self_supervised_method_trains_without_labels(method, folder, wcl, tmp_path):
    out = wcl("train", "folder", "--data", folder / "train/cat", *TINY, "--method", method, "--out", tmp_path / "run")
    assert "4 images without labels" in out
    assert (tmp_path / "run/encoder.pt").exists()


def test_a_run_without_labels_is_scored_on_labels_that_come_later(folder, table, wcl, tmp_path):
    for i in range(36):
        write_image(tmp_path / "pool" / f"{i}.png", 100 + i)
    command = ["train", "folder", "--data", tmp_path / "pool", *TINY, "--out", run := tmp_path / "run"]
    assert "needs labels" in wcl(*command, "--method", "supervised", fails=True)
    wcl(*command)
    assert "scores need labels" in wcl("evaluate", run, fails=True)
    for flags, groups in ((["--data", table], 9), (["--data", folder], 2), (["--dataset", "digits"], 4)):
        wcl("evaluate", run, *flags)
        assert len(json.loads((run / "results.json").read_text("utf-8"))["groups"]) == groups
    assert "all images" in wcl("weights", run, "--batches", 1)
    assert "features, files for 36 images" in wcl("embed", run, "--out", tmp_path / "features.npz")


def test_files_that_are_left_out_are_counted_aloud(folder, wcl, tmp_path):
    write_image(folder / "train/stray.png", 0)
    for name in ("train/cat/a.dcm", "val/dog/b.DCM", "train/dog/features.h5"):
        (folder / name).touch()
    out = wcl("train", "folder", "--data", folder, *TINY, "--out", tmp_path / "run")
    assert "3 file(s) are not read as images: .dcm (2), .h5 (1)." in out
    (stray,) = wcl.warnings
    assert "in no class folder" in stray and "stray.png" in stray


def test_every_format_that_pillow_opens_is_used(wcl, tmp_path):
    for seed, suffix in enumerate(["png", "jp2", "JP2", "tga", "pcx", "jpe", "pnm"]):
        write_image(tmp_path / "scans.rgb" / "more.bw" / f"{seed}.{suffix}", seed)
    out = wcl("train", "folder", "--data", tmp_path / "scans.rgb", *TINY, "--out", tmp_path / "run")
    assert "7 images without labels" in out


def test_a_class_without_test_images_stops_the_training(folder, wcl, tmp_path):
    shutil.rmtree(folder / "val/dog")
    error = wcl("train", "folder", "--data", folder, *TINY, "--out", tmp_path / "run", fails=True)
    assert "no test image" in error and "dog" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("names", [("Training", "Testing"), ("TRAIN", "Validation"), ("training", "valid")])
def test_the_usual_names_are_a_split(names, folder):
    for old, new in zip(("train", "val"), names, strict=True):
        (folder / old).rename(folder / new)
    data = read(folder)
    assert (data.class_names, len(data.train), len(data.test)) == (["cat", "dog"], 8, 6)


@pytest.mark.parametrize("name", ["seg_test", "TestSet", "test2017", "hold-out", "dev", "all/val", "cat/testdata"])
def test_a_name_that_suggests_a_held_out_part_is_not_trained_on(name, tmp_path):
    for place in ("valley", "contest", name):
        write_image(tmp_path / place / "0.png", 0)
    with pytest.raises(UserError, match=f"--no-detect-split.*\n  {tmp_path / name}$"):
        read(tmp_path)
    assert len(read(tmp_path, detect_split=False).train) == 3


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        ("Validation", "could both be the val split"),
        ("test_set", "may hold images that you keep for scoring"),
        ("train/Cat", "the classes 'Cat' and 'cat' look like two spellings"),
    ],
)
def test_an_ambiguous_folder_beside_the_usual_ones_is_named(copy, message, folder):
    shutil.copytree(folder / "val", folder / copy)
    with pytest.raises(UserError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("train/cat/up", "..", "which contains it"),
        ("train/cat/self", ".", "which contains it"),
        ("train/all", "..", "which contains it"),
        ("train/cat/more", "../dog", "are the same folder"),
        ("train/bird", "nowhere", "which is missing"),
    ],
)
def test_a_link_that_would_mix_or_drop_classes_is_named(link, target, message, folder):
    (folder / link).symlink_to(target)
    with pytest.raises(UserError, match=f"{link} .*{message}"):
        read(folder)


def test_a_class_folder_may_be_a_link(folder, tmp_path):
    (folder / "train/cat").rename(tmp_path / "elsewhere")
    (folder / "train/cat").symlink_to(tmp_path / "elsewhere")
    assert read(folder).train.labels.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("name", ["n02085620-Chihuahua", "n02085620 Chihuahua", "Pékinois", "#1"])
@pytest.mark.parametrize(("on_disk", "in_list"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_class_list_may_spell_a_class_as_its_folder_does(name, on_disk, in_list, folder, tmp_path):
    (folder / "train/cat").rename(folder / "train" / unicodedata.normalize(on_disk, name))
    (folder / "val/cat").rename(folder / "val" / unicodedata.normalize(in_list, name))
    write_image(folder / "train/other/0.png", 0)
    (tmp_path / "list.txt").write_text(f"# mine\n{unicodedata.normalize(in_list, name)}\nDOG\n", encoding="utf-8")
    data = read(folder, classes=str(tmp_path / "list.txt"))
    assert data.class_names == sorted([unicodedata.normalize(on_disk, name), "dog"])
    assert data.group_sizes(data.test) == [3, 3]
