"""The log's measures of a batch, and the warning about a collapse."""

import json
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from wcl_train.recipe import Recipe
from wcl_train.support.world import World
from wcl_train.training import health
from wcl_train.training.metrics import read_metrics

CPU = World(torch.device("cpu"))
PAIRS = 32
NEGATIVE = ~torch.eye(PAIRS, dtype=torch.bool).repeat(2, 2)


@pytest.fixture
def outputs():
    """From pairs whose views agree to pairs whose views have little in common."""
    first, noise, biased = torch.randn(3, PAIRS, 8, generator=torch.Generator().manual_seed(0))
    return torch.cat([first, first + torch.linspace(0, 2, PAIRS)[:, None] * noise]), torch.cat([biased, noise]) + 1


def cosines(output):
    return F.normalize(output.double()) @ F.normalize(output.double()).T


@pytest.mark.parametrize("method", ["dcl", "constant-weight", "hcl", "wcl"])
def test_the_measures_are_those_of_the_dense_formulas(method, outputs):
    z, b = outputs
    recipe = Recipe(method=method, batch_size=PAIRS, temperature=0.2, tau_plus=0.2, beta=0.2)
    values = health.measure(recipe, outputs if method == "wcl" else [z], None, CPU)

    e, n = (cosines(z) / 0.2).exp() * NEGATIVE, 2 * PAIRS - 2
    weights = {
        "dcl": 1,
        "constant-weight": 1.5,
        "hcl": n * e**0.2 / (e**0.2).sum(1, keepdim=True),
        "wcl": wcl_fast.wcl_weights(*z.chunk(2), *b.chunk(2), range(2 * PAIRS), temperature=0.2),
    }[method]
    positive = cosines(z).diagonal(PAIRS).repeat(2)
    clamped = ((weights * e).sum(1) - 0.2 * n * (positive / 0.2).exp()) / 0.8 < n * math.exp(-5)
    assert 0.1 < clamped.double().mean() < 0.9
    nearest = positive > cosines(z).masked_fill(~NEGATIVE, -1).amax(1)
    assert 0.1 < nearest.double().mean() < 0.9
    expected = {
        "top1_accuracy": nearest.double().mean(),
        "clamped_share": clamped.double().mean(),
        "mean_cosine": cosines(z)[NEGATIVE].mean(),
    }
    if method == "wcl":
        expected["biased_mean_cosine"] = cosines(b)[NEGATIVE].mean()
    assert values == pytest.approx({name: value.item() for name, value in expected.items()})


def test_a_healthy_run_is_measured_at_log_steps_only_and_gets_no_warning(wcl, tmp_path):
    with mock.patch.object(health, "measure", wraps=health.measure) as measure:
        wcl("train", "digits", "--max-steps", 12, "--log-every", 5, "--out", tmp_path)
    assert measure.call_count == 3
    assert all(
        record.keys() >= {"top1_accuracy", "clamped_share", *health.COSINES} for record in read_metrics(tmp_path)
    )
    assert wcl.warnings == []


def test_a_collapse_is_told_once_with_its_remedy(wcl, tmp_path):
    flags = ["--optimizer", "sgd", "--biased-lr", 10, "--max-steps", 6, "--log-every", 1]
    wcl("experiment", "weights", "--recipe", "digits", "--seeds", 1, "--batch-size", 32, *flags, "--out", tmp_path)
    (warning,), run = wcl.warnings, tmp_path / "runs/wcl-seed0"
    assert "the biased encoder has collapsed" in warning and "--biased-lr" in warning
    assert sum(record["biased_mean_cosine"] > health.COLLAPSED for record in read_metrics(run)) > 1
    assert "WCL: at the end of 1 of 1 run(s), the biased encoder has collapsed" in (tmp_path / "weights.md").read_text()
    wcl("weights", run, "--batches", 1)
    assert "the biased encoder has collapsed" in wcl.warnings[0]


def test_the_main_encoders_collapse_has_its_own_remedy():
    (warning,) = health.troubles({"step": 3, "mean_cosine": 0.9999, "biased_mean_cosine": 0.5}).values()
    assert warning.startswith("the encoder has collapsed") and warning.endswith("a lower --lr")


@pytest.mark.parametrize(("share", "told"), [(0.5, False), (0.51, True)])
def test_the_floor_is_a_trouble_for_over_half_of_the_anchors(share, told):
    assert bool(health.troubles({"step": 3, "clamped_share": share})) == told


def test_a_run_at_the_floor_says_so_and_so_do_its_results(wcl, tmp_path):
    flags = ["--method", "dcl", "--tau-plus", 0.9, "--temperature", 0.1, "--max-steps", 4, "--log-every", 1]
    wcl("train", "digits", *flags, "--out", tmp_path)
    (warning,), trouble = wcl.warnings, "over half of the anchors are at the debiasing floor"
    assert trouble in warning and "--tau-plus" in warning
    assert trouble in wcl("evaluate", tmp_path)
    assert trouble in json.loads((tmp_path / "results.json").read_text())["warnings"][0]
