"""The shortcut experiment at a tiny size: its data, its search, its stored settings and its report."""

import json
from dataclasses import replace

import pytest
import torch
from sklearn.datasets import load_digits

from tests.training.support import TINY, read_csv
from wcl_train.data import Data, Split, load_data, read_data
from wcl_train.data.augment import augment
from wcl_train.evaluation.weights import WeightHistogram, means_by_attribute
from wcl_train.experiments import EXPERIMENTS
from wcl_train.experiments.shortcut import search
from wcl_train.experiments.shortcut.comparison import headroom
from wcl_train.experiments.shortcut.rows import ROWS
from wcl_train.experiments.shortcut.settings import PACKAGED, read_settings
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World
from wcl_train.training.run_folder import RunFolder

QUICK = ["--max-steps", 2, "--batch-size", 16, "--probe-epochs", 5]


def results(run):
    return json.loads((run / "results.json").read_text())


@pytest.mark.parametrize("agreement", [0.95, 0.5])
@pytest.mark.parametrize("name", ["shortcut-digits", "shortcut-cifar10"])
def test_the_colour_follows_the_class_in_training_only(name, agreement, cifar_folders):
    recipe = load_recipe(name, {"agreement": agreement, "data": str(cifar_folders)})
    data = read_data(recipe)
    for split, share in ((data.train, agreement), (data.test, 0.5)):
        _, green, blue = split.images.float().mean((2, 3)).T
        assert torch.equal((blue > green).long(), data.attributes(split))
        assert (data.attributes(split) == split.labels).double().mean() == pytest.approx(share, abs=0.001)
    assert torch.equal(read_data(replace(recipe, seed=1)).train.images, data.train.images)
    assert not torch.equal(read_data(replace(recipe, data_seed=1)).train.images, data.train.images)


def test_the_digits_that_the_search_uses_are_never_scored(monkeypatch):
    digits = load_digits()
    for number, image in enumerate(digits.images):  # full ink shows on any background, so it can number the digit
        image[:] = 0
        image.flat[:11] = [16 * (number >> bit & 1) for bit in range(11)]
    monkeypatch.setattr("wcl_train.data.digits.load_digits", lambda: digits)

    def numbers(split):
        return {tuple(bits) for bits in (split.images.amin(1).flatten(1)[:, :11] == 255).tolist()}

    base = load_recipe("shortcut-digits")
    scored = set().union(*(numbers(read_data(replace(base, data_seed=seed)).test) for seed in (1000, 1001, 1019)))
    assert len(scored) == 539
    for seed in range(3):
        data = load_data(search.cells(base)[0].recipe(base, seed), World(torch.device("cpu")))
        assert len(numbers(data.train) | numbers(data.test) | scored) == len(data.train) + len(data.test) / 2 + 539


def test_the_search_on_cifar_uses_training_objects_only(cifar_folders):
    base = load_recipe("shortcut-cifar10", {"data": str(cifar_folders)})
    data, tuning = read_data(base), read_data(search.cells(base)[0].recipe(base, 0))
    assert sorted(tuning.train.digests + list(set(tuning.test.digests))) == sorted(data.train.digests)


def test_noise_has_its_standard_deviation_in_each_channel_of_a_grey_image():
    grey = torch.full((64, 1, 8, 8), 128, dtype=torch.uint8)
    views = augment(grey, Recipe(image_size=8, noise=0.1), cropped=False) / 255
    assert views.std(1).square().mean().sqrt().item() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("name", ["shortcut-digits", "shortcut-cifar10"])
def test_the_stored_settings_were_searched_for_todays_recipe_on_other_seeds(name):
    recipe = load_recipe(name)
    settings = read_settings(recipe, None)
    assert settings.other_keys(recipe) == [] and settings.other_keys(replace(recipe, lr=0.5)) == ["lr"]
    assert all(settings.rows[row.name] in row.candidates for row in ROWS)
    assert len({len(row.candidates) for row in ROWS}) == 1
    debiased = [row for row in ROWS if row.keys["method"] in ("dcl", "wcl")]
    assert [{setting["tau_plus"] for setting in row.candidates} for row in debiased] == 3 * [{0, 0.01, 0.1}]
    assert max(settings.seeds) < EXPERIMENTS["shortcut"].first_seed


def test_the_report_gives_the_runs_scores_with_and_without_the_shortcut(wcl, tmp_path):
    out = wcl("experiment", "shortcut", *QUICK, "--seeds", 2, "--out", tmp_path)
    assert "standard error over 2 seed(s), counted from 1000" in out and "no headroom" in out
    assert "differs from this one in `max_steps`, `batch_size`" in out
    runs = read_csv(tmp_path / "shortcut-runs.csv")
    runs = {(row["name"], row["column"], int(row["seed"])): tmp_path / "runs" / row["run"] for row in runs}
    assert len(set(runs.values())) == 8 * 2 * 2
    stored = read_settings(load_recipe("shortcut-digits"), None).rows

    for column, agreement, file in (("", 0.95, "shortcut"), ("no shortcut", 0.5, "shortcut-control")):
        recipe = json.loads((runs["Oracle", column, 1001] / "run.json").read_text())["recipe"]
        assert recipe.items() >= ({"agreement": agreement, "data_seed": 1001} | stored["Oracle"]).items()
        oracle, simclr = (
            torch.tensor([100 * results(runs[name, column, seed])["accuracy"] for seed in (1000, 1001)])
            for name in ("Oracle", "SimCLR")
        )
        for table, values in ((f"{file}.csv", oracle), (f"{file}-paired.csv", oracle - simclr)):
            last = read_csv(tmp_path / table)[-1]
            expected = [values.mean().item(), values.diff().abs().item() / 2]
            assert [float(last["Average mean"]), float(last["Average se"])] == pytest.approx(expected, abs=1e-3)
    assert len({results(run)["settings"]["test_data"] for run in runs.values()}) == 2  # each seed paints its own

    default, distance = (
        float(row["The anchor's attribute mean"]) - float(row["Another attribute mean"])
        for row in read_csv(tmp_path / "shortcut-weights.csv")
    )
    assert default < 0 < distance  # the two variants weigh opposite negatives


def test_a_search_on_ones_own_table_never_sees_the_scored_images(wcl, table, monkeypatch, tmp_path):
    """With no test rows, the validation images are the scored ones."""
    table.write_text(table.read_text("utf-8").replace(",test", ",val"), "utf-8")
    monkeypatch.setattr(search, "ROWS", [replace(row, candidates=row.candidates[::17]) for row in ROWS])
    flags = ["--recipe", "table", "--data", table, *TINY, "--seeds", 1, "--out", out := tmp_path / "out"]
    assert "no settings are stored for the table data set" in wcl("experiment", "shortcut", *flags, fails=True)

    def scores(grid, cell, key="accuracy"):
        run = grid.run(cell, 0)
        assert [group["count"] for group in results(run.path)["groups"].values()] == 9 * [1]
        trained_on = RunFolder.read(run.digests)["digests"].tolist()
        assert len(trained_on) == 9 and set(trained_on) < set(grid.data.train.digests)
        best_is_last = (cell.name == "DCL") == (key == "worst_group_accuracy")
        return [cell.changes["temperature"] * (1 if best_is_last else -1)]

    with monkeypatch.context() as patch:  # scores after so few steps would mostly tie
        patch.setattr(search.Grid, "scores", scores)
        wcl("experiment", "shortcut-search", *flags)
    file = out / "shortcut-settings.json"
    chosen = json.loads(file.read_text())["rows"]
    assert (chosen["DCL"], chosen["SimCLR"]) == ({"temperature": 1.0, "tau_plus": 0.1}, {"temperature": 0.03})

    compare = ["experiment", "shortcut", *flags, "--settings", file]
    assert "chosen on the seed(s) 0" in wcl(*compare, "--seed", 0, fails=True)
    assert "Without the shortcut" not in wcl(*compare)
    assert read_csv(out / "shortcut.csv")[2]["Setting"] == "t = 1, τ⁺ = 0.1"
    assert results(out / "runs/dcl-temperature-1.0-seed1000")["settings"]["test_split"] == "test"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(format=1), "does not hold settings in format 2"),
        (lambda file: file["rows"].pop("DCL"), "must give the row 'DCL' its temperature"),
        (lambda file: file["rows"]["DCL"].update(temperature=0), "row 'DCL': temperature must lie in"),
    ],
)
def test_a_wrong_settings_file_is_named(change, message, wcl, tmp_path):
    change(content := json.loads((PACKAGED / "digits.json").read_text()))
    (file := tmp_path / "settings.json").write_text(json.dumps(content))
    assert message in wcl("experiment", "shortcut", "--settings", file, "--out", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_flags_that_cannot_apply_are_refused(wcl, tmp_path):
    assert "is not a file" in wcl("experiment", "shortcut", "--settings", tmp_path, fails=True)
    assert "only the shortcut experiment" in wcl("experiment", "methods", "--settings", tmp_path, fails=True)
    assert "sets temperature itself" in wcl("experiment", "shortcut", "--temperature", 1, fails=True)
    assert "kept clear of other test images" in wcl("experiment", "shortcut", "--split-seed", 1, fails=True)
    (tmp_path / "mine.toml").write_text('extends = "table"\ntest_split = "val"')
    assert "remove its test_split" in wcl(
        "experiment", "shortcut-search", "--recipe", tmp_path / "mine.toml", fails=True
    )
    assert "sets data_seed itself" in wcl("experiment", "shortcut-search", "--data-seed", 1, fails=True)


@pytest.mark.parametrize(("training", "oracle", "clear"), [(3.1, 3.1, True), (2.9, 3.1, False), (3.1, 2.9, False)])
def test_headroom_needs_both_gains_to_exceed_two_standard_errors(training, oracle, clear):
    scores = {  # the gains have a standard error of 1
        "Average": {"Untrained": [50, 60], "SimCLR": [50 + training, 58 + training]},
        "Worst group": {"SimCLR": [10, 30], "Oracle": [10 + oracle, 28 + oracle]},
    }
    assert headroom(scores, "Untrained").startswith("This setting has headroom") == clear


@pytest.mark.parametrize("attributes", [2, 4])
def test_mean_weights_by_attribute_count_each_pair_once(attributes):
    """With two classes, four attributes make so many groups that the histogram pools its negatives."""
    groups = torch.arange(2 * attributes)
    split = Split([], groups // attributes, groups)
    data = Data(["a", "b"], list("01234567")[: len(groups)], split, split, None, None, (groups % attributes).tolist())
    shared = (groups[:, None] if attributes == 2 else 0 * groups[:, None]) % 2 == torch.arange(4) % 2
    counts = torch.tensor([3.0, 3.0, 1.0, 1.0]).expand(len(groups), 4)
    weights = torch.where(shared, 1.5, 1.1) + torch.tensor([0.0, 0.0, 0.4, 0.4])
    histogram = WeightHistogram([], [], counts[..., None], counts * weights)
    assert means_by_attribute(histogram, data) == pytest.approx((1.6, 1.2))
