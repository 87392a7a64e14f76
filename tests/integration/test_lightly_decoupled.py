"""`wcl_fast.integrations.lightly` against lightly's classes. `test_lightly` covers the memory bank."""

from functools import partial

import pytest
import torch

import wcl_fast
from tests.integration.peers import (
    ONE_WORKER,
    assert_examples_run,
    assert_linear_memory,
    columns,
    compare,
    parameters_of,
    peer,
)
from tests.support import DEVICE, assert_near
from wcl_fast.integrations import lightly

pytestmark = [ONE_WORKER, pytest.mark.filterwarnings("ignore:To copy construct from a tensor")]  # lightly's weights

NAMES = pytest.mark.parametrize("name", ["DCLLoss", "DCLWLoss", "NTXentLoss"])


def both(name, backend="auto", **options):
    ours, theirs = (getattr(module, name)(**options) for module in (lightly, peer("lightly.loss")))
    ours.backend = backend
    return ours, theirs


@NAMES
def test_the_signatures_are_lightlys(name):
    ours, theirs = getattr(lightly, name), getattr(peer("lightly.loss"), name)
    for found, expected in ((ours, theirs), (ours.forward, theirs.forward)):
        assert [p for p in parameters_of(found) if p[1] != p[1].VAR_KEYWORD] == parameters_of(expected)


def test_the_examples_run():
    assert_examples_run(lightly)


@NAMES
@pytest.mark.parametrize("options", [{}, {"temperature": 0.07}, {"temperature": 1.0, "gather_distributed": True}])
@pytest.mark.parametrize("rows", [2, 33])
def test_values_and_gradients(name, options, rows):
    compare(*both(name, **options), *columns(2, rows))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_sigma_on_the_other_back_ends(backend):
    compare(*both("DCLWLoss", backend, sigma=0.2), *columns(2))


def test_a_weight_function_that_is_not_symmetric_and_has_a_gradient():
    compare(*both("DCLLoss", weight_fn=lambda out0, out1: (out0 - 2 * out1)[:, 0].exp()), *columns(2))


def test_a_learnt_temperature():
    def loss(module, temperature, *views):
        return module.DCLWLoss(temperature)(*views)

    compare(partial(loss, lightly), partial(loss, peer("lightly.loss")), 0.2, *columns(2))


def test_one_sample_has_no_negatives():
    assert [loss(*columns(2, rows=1)) for loss in both("DCLLoss")] == [-torch.inf] * 2


def test_under_autocast_and_compiled():
    loss, views = lightly.DCLWLoss(), [x.bfloat16() for x in columns(2)]
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near([loss(*views)], [loss(*[x.double() for x in views])])
    compare(torch.compile(loss, fullgraph=True, backend="aot_eager"), both("DCLWLoss")[1], *columns(2))


def test_memory_is_linear(monkeypatch):
    assert_linear_memory(both("DCLWLoss", "torch")[0], 2, monkeypatch)


@NAMES
def test_check_takes_the_loss(name):
    report = wcl_fast.check(getattr(lightly, name)(), *[x.clone().requires_grad_() for x in columns(2)])
    assert report.ok and len(report.calls) == 1


def test_bad_input_is_refused(monkeypatch):
    out0, out1 = columns(2)
    with pytest.raises(ValueError, match="out0 and out1 must have the same number of rows"):
        lightly.DCLLoss()(out0, out1[:4])
    with pytest.raises(ValueError, match=r"weight_fn must return shape \(9,\)"):
        lightly.DCLLoss(weight_fn=lambda out0, out1: out0[:, :1])(out0, out1)
    with pytest.raises(TypeError, match="weight_fn must be a function"):
        lightly.DCLLoss(0.1, 0.5)
    for name in ("temperature", "sigma"):
        with pytest.raises(ValueError, match=f"{name} must be finite and greater than 0"):
            lightly.DCLWLoss(**{name: 0})
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for loss in (lightly.DCLLoss, lightly.NTXentLoss):
        with pytest.raises(ValueError, match=r"gather_distributed=True needs torch\.distributed"):
            loss(gather_distributed=True)
