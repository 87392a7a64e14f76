"""Every experiment at a tiny size, and the arithmetic of the tables and analyses."""

import json
import re
import statistics

import pytest
import torch
from PIL import Image

from tests.training.support import TINY, read_csv
from wcl_train.data import load_data
from wcl_train.experiments import EXPERIMENTS
from wcl_train.experiments.cosines import negative_cosines
from wcl_train.experiments.results import differences, tabulated
from wcl_train.support.world import World
from wcl_train.training.features import extract
from wcl_train.training.run_folder import RunFolder

# experiment: rows of its table, runs a seed, its figures, and words that its page must show
EXPECTED = {
    "controls": (6, 6, ["controls", "controls-paired"], "| Oracle weight − DCL |"),
    "methods": (6, 6, ["methods", "methods-paired"], "| WCL | 69.01 | 42.77 |"),
    "weights": (4, 1, ["weights"], "| LoW |"),
    "cosines": (4, 4, ["cosines", "tsne"], "200,000"),
    "color-distortion": (3, 13, ["color-distortion"], "| SimCLR | 59.6 | 61.0 | 62.6 | 63.2 | 64.5 | 61.1 |"),
    "losses": (6, 6, ["losses"], "| NT-Xent | 63.9 |"),
}


def tiny(waterbirds, out):
    flags = "--recipe waterbirds --no-pretrained --model mlp --feature-dim 0 --image-size 8 --batch-size 8 --epochs 1"
    return [*flags.split(), "--probe-epochs", 2, "--data", waterbirds, "--out", out]


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if not name.startswith("shortcut")])  # see test_shortcut
def test_every_experiment_writes_its_table_and_figures(name, wcl, waterbirds, tmp_path):
    rows, runs, figures, text = EXPECTED[name]
    wcl("experiment", name, "--seeds", 1, *tiny(waterbirds, out := tmp_path / "out"))
    assert len(read_csv(out / f"{name}.csv")) == rows
    assert len(list(out.glob("runs/*/results.json"))) == runs
    assert text in re.sub(" +", " ", (out / f"{name}.md").read_text())
    assert (out / f"{name}-paired.csv").exists() == (name != "weights")
    assert "published" not in (out / f"{name}.csv").read_text().lower()
    for figure in figures:
        assert f"]({figure}.png)" in (out / f"{name}.md").read_text()
        assert len(Image.open(out / f"{figure}.png").getcolors(1 << 24)) > 100
    if name == "cosines":
        assert_authors_mean_is_of_features_from_different_groups(out)


def assert_authors_mean_is_of_features_from_different_groups(out):
    run, cpu = RunFolder(out / "runs/wcl-seed0"), torch.device("cpu")
    test = load_data(run.recipe(), World(cpu)).test
    unit = torch.nn.functional.normalize(extract(run.networks(cpu)[0]["main"], test, run.recipe()))
    expected = (unit @ unit.T)[test.groups[:, None] != test.groups].mean().item()
    assert float(read_csv(out / "cosines.csv")[-1]["Authors' mean mean"]) == pytest.approx(expected, abs=1e-3)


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

    runs = {(row["name"], row["seed"]): float(row["accuracy"]) for row in read_csv(out / "methods-runs.csv")}
    paired = {row["Difference"]: row for row in read_csv(out / "methods-paired.csv")}["Untrained − DCL"]
    first, second = (runs["Untrained", seed] - runs["DCL", seed] for seed in "01")
    assert float(paired["Average mean"]) == pytest.approx((first + second) / 2, abs=1e-3)
    assert float(paired["Average se"]) == pytest.approx(abs(first - second) / 2, abs=1e-3)

    wcl("experiment", "weights", "--seeds", 1, *flags, "--probe-epochs", 3)
    assert json.loads((out / "runs/wcl-seed0/results.json").read_text())["settings"]["probe_epochs"] == 3
    assert "lr was 0.001, now 0.5" in wcl("experiment", "methods", *flags, "--lr", 0.5, fails=True)
    assert "sets mining itself" in wcl("experiment", "losses", *flags, "--mining", "all", fails=True)


def test_differences_are_taken_seed_by_seed():
    scores = {"Score": {"a": [10.0, 20.0, 30.0], "b": [11.0, 22.0, 33.0], "c": [10.0, 20.0, 24.0]}}
    table = tabulated("Difference", differences(scores, "a", ("b", "c")), digits=2, paired=True)
    assert [re.split("  +", line) for line in table.plain().splitlines()[2:]] == [
        ["b − a", "+2.00 ± 0.58"],
        ["c − a", "-2.00 ± 2.00"],
        ["b − c", "+4.00 ± 2.52"],
    ]


def test_a_grid_that_cannot_finish_trains_nothing(wcl, folder, tmp_path):
    flags = ["--recipe", "folder", *TINY, "--out", tmp_path / "out"]
    assert "needs an attribute" in wcl("experiment", "controls", *flags, "--data", folder, fails=True)
    assert "needs labels" in wcl("experiment", "methods", *flags, "--data", folder / "val", fails=True)
    assert not (tmp_path / "out").exists()


def test_negative_pairs_never_pair_an_image_with_itself():
    cosines, differ = negative_cosines(3 * torch.eye(3), torch.tensor([0, 0, 1]), seed=0)
    assert torch.equal(cosines, torch.zeros(200_000))
    assert differ.float().mean() == pytest.approx(2 / 3, abs=0.01)
