"""`wcl demo`: its measurements of the loss, its training run and its pictures."""

import json
import re
from unittest import mock

import pytest
import torch
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

import wcl_fast
from wcl_fast.selfcheck import baselines
from wcl_kernels.tiled import sweeps
from wcl_train import demo
from wcl_train.__main__ import main
from wcl_train.recipe import Recipe
from wcl_train.support.figures import group_colours
from wcl_train.training.metrics import read_metrics

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    # At 2048 the matrices are several times the tiles that the torch back end works in, so its memory must be lower.
    monkeypatch.setattr(demo, "BATCHES", {"cpu": (256, 2048), "cuda": (256, 2048)})
    monkeypatch.setattr(demo, "TIMED_SECONDS", 1e-9)
    monkeypatch.setattr(demo, "CHECKED_BATCH", 32)


def cells(out, start):
    """Those after the first, in the line of a table that starts with `start`."""
    (line,) = (line for line in out.splitlines() if line.startswith(start))
    return re.split(r"  +", line.strip())[1:]


def test_the_demo_shows_the_loss_and_then_the_run_beside_an_untrained_encoder(wcl, tmp_path):
    run = tmp_path / "demo"
    out = wcl("demo", "--out", run)
    assert "its distance variant" in out and "did not help" not in out
    assert out.index("Back end: torch") < out.index("dense formula, ms") < out.index("Untrained")
    errors = re.search(r"(\S+) in the loss, (\S+) in its gradient", out).groups()
    assert all(0 < float(error) < 1e-5 for error in errors)
    fused_time, dense_time, fused_memory, dense_memory = (float(cell.replace(",", "")) for cell in cells(out, "2,048"))
    assert min(fused_time, dense_time, fused_memory) > 0 and dense_memory > 3 * fused_memory

    wcl("train", "demo", "--epochs", 0, "--out", tmp_path / "untrained")
    wcl("evaluate", tmp_path / "untrained")
    untrained, trained = cells(out, "Untrained"), cells(out, "WCL, 405 steps")
    for row, folder in ((untrained, tmp_path / "untrained"), (trained, run)):
        probes = json.loads((folder / "results.json").read_text())["probes"].values()
        assert row[1:] == [f"{probe[key]:.1%}" for probe in probes for key in ("accuracy", "worst_group_accuracy")]
    gains = [float(after[:-1]) - float(before[:-1]) for before, after in zip(untrained, trained, strict=True)]
    views_matched, _, worst_group, *_ = gains
    assert views_matched > 5 and worst_group > 15 and min(gains) > 0
    weights = [float(cell) for cell in cells(out, "0-4 on blue")]
    on_green, on_blue = weights[::2], weights[1::2]
    assert len(weights) == 4 and 1 < min(on_green) <= max(on_green) < min(on_blue) <= max(on_blue) <= 2
    for name in demo.PICTURES:
        assert str(run / name) in out
        assert len(Image.open(run / name).getcolors(1 << 24)) > 100


def test_the_dense_formula_holds_three_matrices():
    matrix = 2048**2 * 4 / 2**20
    assert 3 * matrix <= demo._cost(baselines.wcl_loss, 1024, CPU).mebibytes < 3.5 * matrix


def test_a_wrong_gradient_stops_the_demo(wcl, monkeypatch, tmp_path):
    monkeypatch.setattr(sweeps, "backward_area", mock.Mock())
    assert "The check FAILED" in wcl("demo", "--out", tmp_path, fails=True)


def test_a_formula_that_runs_out_of_memory_is_said_to(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(baselines, "wcl_loss", mock.Mock(side_effect=torch.OutOfMemoryError))
    costs = demo._show_loss(Recipe(), CPU)
    assert cells(capsys.readouterr().out, "2,048")[1::2] == ["–", "out of memory"]
    demo.plot_costs(costs, "", tmp_path / "loss.png")
    assert (tmp_path / "loss.png").exists()


@pytest.mark.parametrize("span", [1.1, 50, 5000])
def test_the_ticks_of_the_cost_plot_are_plain_numbers(span, tmp_path):
    costs = {"wcl_loss": {512: demo.Cost(14.5, 14.5), 4096: demo.Cost(14.5 * span, 14.5 * span)}}
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        demo.plot_costs(costs, "", tmp_path / "loss.png")
    for axes in save.call_args.args[0].axes:
        labels = [label.get_text() for label in axes.get_xticklabels(which="both") + axes.get_yticklabels(which="both")]
        assert len(labels) > 3 and all(re.fullmatch(r"[\d,.]+", label) for label in labels)


def test_the_memory_of_a_small_batch_is_its_own_and_not_a_first_calls():
    small, larger = (demo._cost(wcl_fast.wcl_loss, batch, CPU).mebibytes for batch in (33, 257))
    assert 4 * small < larger < 16


def test_other_settings_are_refused_before_anything_is_measured(wcl, tmp_path):
    wcl("train", "digits", "--epochs", 0, "--out", tmp_path)
    with mock.patch.object(demo, "_show_loss") as measured:
        assert "holds a run with other settings" in wcl("demo", "--out", tmp_path, fails=True)
    measured.assert_not_called()


def test_a_group_is_drawn_in_the_colour_of_its_name():
    colours = group_colours(["0-4 on green", "0-4 on blue", "5-9 on green", "5-9 on blue"])
    assert len(set(colours)) == 4
    assert torch.tensor([to_rgb(colour) for colour in colours]).argmax(1).tolist() == [1, 2, 1, 2]
    assert len(set(group_colours(["a on green", "b on green", "c on green", "a on sand"]))) == 4


def test_demo_steps_on_triton_match_the_reference(tmp_path, capsys):
    """On the GPU if there is one, and otherwise in the interpreter that the suite switches on."""
    pytest.importorskip("triton")
    flags = ["--max-steps", "3", "--batch-size", "32", "--log-every", "1"]
    assert main(["demo", *flags, "--backend", "triton", "--out", str(tmp_path / "triton")]) == 0
    out = capsys.readouterr().out
    assert "Back end: triton" in out
    assert ("dense formula, ms" in out) == ("loss.png" in out) == torch.cuda.is_available()
    assert main(["train", "demo", *flags, "--backend", "reference", "--out", str(tmp_path / "reference")]) == 0
    for key in ("loss", "biased_loss", "top1_accuracy"):
        ours, right = ([record[key] for record in read_metrics(tmp_path / name)] for name in ("triton", "reference"))
        assert len(ours) == 3
        assert ours == pytest.approx(right, rel=2e-5)
