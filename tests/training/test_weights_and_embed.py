"""What people do with a run: `wcl weights` and `wcl embed`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.training.support import ATTRIBUTES, LABELS, TINY, read_csv
from wcl_train.data import load_data, read_data
from wcl_train.evaluation.weights import analyse_weights
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World
from wcl_train.training.features import extract
from wcl_train.training.models import Network
from wcl_train.training.run_folder import RunFolder

CPU = torch.device("cpu")


@pytest.fixture
def run(wcl, table, tmp_path):
    wcl("train", "table", "--data", table, *TINY, "--out", tmp_path / "run")
    return tmp_path / "run"


def networks(recipe, biased_features):
    """The main encoder sees nothing, so the biased one alone decides the weights."""
    main, biased = Network(recipe, 2), Network(recipe, 2)
    main.forward, biased.forward = lambda images: torch.ones(len(images), 2), biased_features
    return {"main": main, "biased": biased}


def test_weights_land_in_the_right_groups():
    """A biased encoder that sees only the background makes negatives on the other background the heavy ones."""
    recipe = load_recipe("digits", {"color_strength": 0.0, "batch_size": 64})

    def greenness(images):
        return (images[:, 1].float() - images[:, 2]).mean((1, 2))[:, None]

    histogram, examples = analyse_weights(networks(recipe, greenness), recipe, read_data(recipe))
    same_background = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1]] * 2).bool()
    assert histogram.means[same_background].max() < 1.5
    assert histogram.means[~same_background].min() > 1.9
    assert histogram.counts.sum() == 40 * 128 * 126

    assert [example.anchor.group for example in examples] == [name for name in histogram.anchors for _ in range(2)]
    for example in examples:
        views = [example.anchor, *example.heaviest, *example.lightest]
        green = [view.group.endswith("green") for view in views]
        assert green == (greenness(torch.stack([view.image for view in views]))[:, 0] > 0).tolist()
        assert [each == green[0] for each in green[1:]] == [False] * 4 + [True] * 4
        assert min(view.weight for view in example.heaviest) > max(view.weight for view in example.lightest) >= 1


def test_many_groups_are_pooled_by_class_and_attribute(table):
    recipe = load_recipe("table", {"data": str(table), "model": "mlp", "image_size": 8, "color_strength": 0, "grey": 0})
    data = read_data(recipe)
    colours = 255 * torch.eye(3, dtype=torch.uint8)[data.attributes(data.train), :, None, None].expand(-1, -1, 8, 8)
    data = replace(data, train=replace(data.train, images=colours))
    histogram, _ = analyse_weights(networks(recipe, lambda images: images[:, :, 0, 0]), recipe, data, batches=1)
    assert histogram.counts.sum(-1).tolist() == [[4 * 2, 4 * 8, 4 * 8, 4 * 16]] * 9
    heavy = [name for name, column in zip(histogram.negatives, histogram.means.T, strict=True) if column.min() > 1.6]
    assert heavy == ["own class, other attribute", "other class and attribute"]


def test_weights_writes_its_table_and_pictures(run, wcl):
    assert "œuf / rue" in wcl("weights", run, "--batches", 8)
    assert [row["Anchor"] for row in read_csv(run / "weights.csv")] == [
        f"{y} / {a}" for y in LABELS for a in ATTRIBUTES
    ]
    for name in ("weights.png", "negatives.png"):
        assert len(Image.open(run / name).getcolors(1 << 24)) > 100


def test_only_wcl_has_weights(wcl, tmp_path):
    wcl("train", "digits", "--method", "dcl", "--epochs", 0, "--out", tmp_path)
    assert "only a wcl run has weights" in wcl("weights", tmp_path, fails=True)


def embed(wcl, run, *flags):
    wcl("embed", run, *flags, "--out", run.parent / "new" / "features.npz")
    return dict(np.load(run.parent / "new" / "features.npz"))  # which refuses pickled arrays


def test_embed_gives_the_test_splits_features_with_their_names(run, table, wcl):
    arrays = embed(wcl, run)
    rows = [row for row in read_csv(table) if row["split"] == "test"]
    assert arrays["files"].tolist() == [row["file"] for row in rows]
    assert arrays["labels"].tolist() == [row["label"] for row in rows]
    assert arrays["groups"].tolist() == [f"{row['label']} / {row['attribute']}" for row in rows]
    folder = RunFolder(run)
    test = load_data(folder.recipe(), World(CPU)).test
    assert np.array_equal(arrays["features"], extract(folder.networks(CPU)[0]["main"], test, folder.recipe()))
    assert len(embed(wcl, run, "--split", "train")["files"]) == 18


def test_embed_takes_every_image_of_other_data(run, table, folder, wcl):
    test, whole, bare = (
        embed(wcl, run),
        embed(wcl, run, "--data", table),
        embed(wcl, run, "--data", table.parent / "photos"),
    )
    assert whole["groups"][27:].tolist() == test["groups"].tolist()
    assert whole["features"][27:] == pytest.approx(test["features"], abs=1e-5)
    assert list(bare) == ["features", "files"] and np.array_equal(bare["features"], whole["features"])
    table.write_text("file\nphotos/été 35.png\n", encoding="utf-8")
    assert embed(wcl, run, "--data", table)["features"] == pytest.approx(test["features"][-1:], abs=1e-5)
    for source, count in ((folder, 14), (folder / "val", 6)):
        arrays = embed(wcl, run, "--data", source)
        assert len(arrays["files"]) == count
        assert arrays["labels"].tolist() == [file.split("/")[-2] for file in arrays["files"]]


def test_embed_a_supervised_run_of_images_that_are_not_files(wcl, tmp_path):
    wcl("train", "digits", "--method", "supervised", "--epochs", 0, "--out", tmp_path / "run")
    arrays = embed(wcl, tmp_path / "run")
    assert arrays["features"].shape == (1078, 64) and arrays["files"][5] == "test/5"
    assert "has no val split" in wcl(
        "embed", tmp_path / "run", "--split", "val", "--out", tmp_path / "x.npz", fails=True
    )
    assert "ends in .npz" in wcl("embed", tmp_path / "run", "--out", tmp_path / "run/encoder.pt", fails=True)
