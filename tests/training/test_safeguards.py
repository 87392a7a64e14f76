"""Mistakes that would give a wrong score, or a traceback, without a word of explanation."""

import json
import shutil
from unittest import mock

import pytest
import torch

from tests.training.support import write_image
from wcl_train.data.augment import crop_and_rotate
from wcl_train.errors import UserError
from wcl_train.experiments import grids
from wcl_train.recipe_files import load_recipe
from wcl_train.support.storage import write_tensors


@pytest.fixture
def train(wcl, folder, tmp_path):
    command = ("train", "simclr-small", "--data", folder, "--batch-size", 4, "--epochs", 0, "--out", tmp_path / "run")
    return lambda *more, **options: wcl(*command, *more, **options)


def test_scores_protect_a_run_whose_weights_were_deleted(wcl, train, tmp_path):
    train()
    wcl("evaluate", tmp_path / "run")
    for weights in (tmp_path / "run").glob("*.pt"):
        weights.unlink()
    assert "other settings" in train("--lr", 0.1, fails=True)


def test_other_images_with_the_same_labels_are_other_data(train, folder):
    train()
    shutil.copy(folder / "val/cat/0.png", folder / "train/cat/1.png")
    assert "trained on other data" in train(fails=True)


def test_a_finished_run_is_scored_on_other_test_images(wcl, train, folder, tmp_path):
    def count(*options):
        wcl("evaluate", tmp_path / "run", *options)
        return json.loads((tmp_path / "run/results.json").read_text())["groups"]["cat"]["count"]

    train()
    (folder / "test").mkdir()
    shutil.copy(folder / "val/cat/0.png", folder / "test")
    assert count() == 3  # a test folder without labels leaves the validation images
    for i in range(8):
        write_image(folder / "test" / ("cat", "dog")[i % 2] / f"{i}.png", 100 + i)
    assert (count(), count("--test-split", "val")) == (4, 3)


def test_the_untrained_row_is_never_pretrained():
    base = load_recipe("waterbirds", {"weights": "hf:owner/model", "frozen_stages": 2})
    starts = {cell.name: cell.recipe(base, 0).pretrained for cell in grids.methods(base)}
    assert starts["Pretrained start"] and not starts["Untrained"]


def test_a_write_that_fails_inside_a_tensor(tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(b"before")
    with mock.patch("torch.save", side_effect=RuntimeError("unexpected pos")), pytest.raises(UserError, match="full"):
        write_tensors(path, {})
    assert path.read_bytes() == b"before"


def test_running_out_of_gpu_memory_points_to_micro_batches(train):
    with mock.patch("wcl_train.training.trainer.train", side_effect=torch.OutOfMemoryError("tried to allocate")):
        assert "--micro-batch" in train(fails=True)


@pytest.mark.parametrize("allocate", [lambda *_: torch.empty(1 << 60, dtype=torch.uint8), lambda *_: bytes(1 << 60)])
def test_running_out_of_host_memory_is_named(allocate, train):
    with mock.patch("wcl_train.training.trainer.train", side_effect=allocate):
        assert "the machine is out of memory" in train(fails=True)


def test_other_runtime_errors_are_not_hidden(train):
    with mock.patch("wcl_train.training.trainer.train", side_effect=RuntimeError("bug")), pytest.raises(RuntimeError):
        train()


def test_shrinking_averages_pixels():
    noise = torch.rand(2, 3, 96, 96)
    expected = torch.nn.functional.avg_pool2d(noise, 3)
    torch.testing.assert_close(crop_and_rotate(noise, 32, None, 0), expected, atol=1e-4, rtol=0)
