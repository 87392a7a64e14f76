"""Every experiment at a tiny size, and the arithmetic of the tables and analyses."""

import csv
import json
import statistics

import pytest
import torch
from PIL import Image

from wcl_train.data import read_data
from wcl_train.evaluation.analysis import negative_cosines, weight_histogram
from wcl_train.experiments import EXPERIMENTS
from wcl_train.recipe_files import load_recipe
from wcl_train.support.tables import Table
from wcl_train.training.models import Network

# experiment: rows of its table, runs a seed, its figures, and a published figure that the table must show
EXPECTED = {
    "methods": (6, 6, ["methods"], "| 69.01 | 42.77 |"),
    "weights": (4, 1, ["weights"], "| LoW |"),
    "cosines": (4, 4, ["cosines", "tsne"], "200,000"),
    "color-distortion": (5, 13, ["color-distortion"], "| 59.6 | 61.0 | 62.6 | 63.2 | 64.5 | 61.1 |"),
    "losses": (6, 6, ["losses"], "| 63.9 |"),
}


def tiny(waterbirds, out):
    flags = "--recipe waterbirds --no-pretrained --model mlp --feature-dim 0 --image-size 8 --batch-size 8 --epochs 1"
    return [*flags.split(), "--probe-epochs", 2, "--data", waterbirds, "--out", out]


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_writes_its_table_and_figures(name, wcl, waterbirds, tmp_path):
    rows, runs, figures, text = EXPECTED[name]
    wcl("experiment", name, "--seeds", 1, *tiny(waterbirds, out := tmp_path / "out"))
    assert len(read_csv(out / f"{name}.csv")) == rows
    assert len(list(out.glob("runs/*/results.json"))) == runs
    assert text in (out / f"{name}.md").read_text()
    for figure in figures:
        assert f"]({figure}.png)" in (out / f"{name}.md").read_text()
        assert len(Image.open(out / f"{figure}.png").getcolors(1 << 24)) > 100


def test_a_grid_skips_finished_runs_and_reports_their_results(wcl, waterbirds, tmp_path):
    flags = tiny(waterbirds, out := tmp_path / "out")
    wcl("experiment", "weights", "--seeds", 2, *flags)
    written = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/[cer]*")}
    assert len(written) == 8
    wcl("experiment", "methods", "--seeds", 2, *flags)
    assert {path: path.stat().st_mtime_ns for path in written} == written

    for row, method in zip(read_csv(out / "methods.csv"), ["simclr", "dcl", "hcl", "wcl"], strict=False):
        results = [json.loads((out / f"runs/{method}-seed{seed}/results.json").read_text()) for seed in (0, 1)]
        percent = [100 * each["accuracy"] for each in results]
        assert float(row["Average mean"]) == pytest.approx(statistics.mean(percent), abs=1e-4)
        assert float(row["Average sd"]) == pytest.approx(statistics.stdev(percent), abs=1e-4)

    wcl("experiment", "weights", "--seeds", 1, *flags, "--probe-epochs", 3)
    assert json.loads((out / "runs/wcl-seed0/results.json").read_text())["settings"]["probe_epochs"] == 3
    assert "lr was 0.001, now 0.5" in wcl("experiment", "methods", *flags, "--lr", 0.5, fails=True)
    assert "sets mining itself" in wcl("experiment", "losses", *flags, "--mining", "all", fails=True)


def test_a_table_as_markdown_and_csv():
    table = Table(["Name", "Score", "Paper"], [["a, b", [1.0, 3.0], 2.25], ["c", [4.0, float("nan")], None]])
    assert table.markdown().splitlines()[2:] == ["| a, b | 2.0 ± 1.4 | 2.25 |", "| c | 4.0 | – |"]
    assert table.csv() == 'Name,Score mean,Score sd,Paper\n"a, b",2.0,1.4142,2.25\nc,4.0,,\n'


def test_negative_pairs_never_pair_an_image_with_itself():
    cosines, differ = negative_cosines(3 * torch.eye(3), torch.tensor([0, 0, 1]), seed=0)
    assert torch.equal(cosines, torch.zeros(200_000))
    assert differ.float().mean() == pytest.approx(2 / 3, abs=0.01)


def test_weights_land_in_the_right_groups():
    """A biased encoder that sees only the background makes negatives on the other background the heavy ones."""
    recipe = load_recipe("digits", {"color_strength": 0.0, "batch_size": 64})
    main, biased = Network(recipe, 2), Network(recipe, 2)
    main.forward = lambda images: torch.ones(len(images), 2)
    biased.forward = lambda images: (images[:, 1].float() - images[:, 2]).mean((1, 2))[:, None]
    histogram = weight_histogram({"main": main, "biased": biased}, recipe, read_data(recipe))
    same_background = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1]] * 2).bool()
    assert histogram.means[same_background].max() < 1.5
    assert histogram.means[~same_background].min() > 1.9
    assert histogram.counts.sum() == 40 * 128 * 126
