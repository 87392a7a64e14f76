"""`wcl_fast.integrations.lightly` against lightly's classes. `test_lightly` covers the memory bank."""

import pickle
import sys
from functools import partial

import pytest
import torch

import wcl_fast
from tests.integration.peers import (
    ONE_WORKER,
    assert_examples_run,
    assert_linear_memory,
    assert_rounding_does_not_cancel,
    columns,
    compare,
    converged,
    one_warning,
    parameters_of,
    peer,
)
from tests.support import DEVICE, assert_near
from wcl_fast.integrations import lightly

pytestmark = [
    ONE_WORKER,
    pytest.mark.filterwarnings("ignore:To copy construct from a tensor", "error:wcl_fast cannot fuse"),
]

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
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "gather_distributed": True}])
def test_values_and_gradients(name, options):
    compare(*both(name, **options), *columns(2, 33))


@NAMES
def test_converged_views_under_autocast(name):
    assert_rounding_does_not_cancel(*both(name, "triton", temperature=0.07), *converged(2))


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


def test_a_subclass_with_its_own_loss_of_a_view_runs_lightlys_code():
    def build(module):
        class Mine(module.DCLLoss):
            def _loss(self, *views):
                return super()._loss(*views) ** 2

        return Mine()

    with one_warning("an overridden _loss"):
        compare(build(lightly), build(peer("lightly.loss")), *columns(2))


def test_weights_or_temperatures_that_broadcast_run_lightlys_code():
    with one_warning("a weight_fn that does not return one weight for each sample"):
        compare(*both("DCLLoss", weight_fn=lambda out0, out1: out0[:, :1]), *columns(2))
    with one_warning("a temperature that is not one"):
        compare(*both("DCLLoss", temperature=torch.linspace(0.1, 1, 9, device=DEVICE)[:, None]), *columns(2))


def replace_the_bank(loss):
    loss.memory_bank = peer("lightly.models.modules.memory_bank").MemoryBankModule((7, 6)).to(DEVICE)


CHANGES = {
    "a changed cross_entropy": lambda loss: setattr(loss.cross_entropy, "label_smoothing", 0.2),
    "a replaced memory_bank": replace_the_bank,
    "a replaced memory": lambda loss: setattr(loss.memory_bank, "_dequeue_and_enqueue", lambda keys: None),
    "a memory bank with its own gather_distributed": lambda loss: setattr(loss, "gather_distributed", True),
    "a memory bank that was given rows of": lambda loss: setattr(loss.memory_bank, "bank", 2 * loss.memory_bank.bank),
    "a memory bank that was given rows of other": lambda loss: loss.memory_bank.bank.data[15].mul_(2),
}


@pytest.mark.parametrize(
    ("cause", "size"), [*((cause, (20, 6)) for cause in CHANGES), *((c, 0) for c in [*CHANGES][:2])]
)
def test_an_attribute_that_is_changed_later_runs_lightlys_code(cause, size):
    def steps(module):
        torch.manual_seed(0)
        loss = module.NTXentLoss(0.2, size).to(DEVICE)
        CHANGES[cause](loss)
        views = [x.clone().requires_grad_() for x in columns(4)]
        value = sum(loss(*views[n : n + 2]) for n in range(3))
        return [value, *torch.autograd.grad(value, views)]

    expected = steps(peer("lightly.loss"))
    with one_warning(cause):
        assert_near(steps(lightly), expected)


@pytest.mark.parametrize("length", [1, 2])
def test_a_long_row_in_the_bank_gives_nan_where_the_bank_cannot_be_read(length):
    loss = lightly.NTXentLoss(0.2, (20, 6)).to(DEVICE)
    loss.memory_bank.bank[15] *= length
    assert torch.compile(loss, backend="aot_eager", fullgraph=True)(*columns(2)).isnan() == (length == 2)


def test_long_keys_that_were_given_to_the_bank_run_lightlys_code_where_it_cannot_be_read(monkeypatch):
    monkeypatch.setattr("wcl_fast._call.validation.is_readable", lambda _: False)

    def step(module):
        torch.manual_seed(0)
        loss = module.NTXentLoss(0.2, (20, 6)).to(DEVICE)
        loss.memory_bank(*columns(1, seed=1), update=True)
        return [loss(*columns(2))]

    with one_warning("a memory bank that was given rows of other lengths"):
        assert_near(step(lightly), step(peer("lightly.loss")))


@pytest.mark.parametrize(("name", "hook"), [("DCLLoss", "_loss"), ("DCLLoss", "forward"), ("NTXentLoss", "forward")])
def test_a_method_that_is_replaced_in_lightlys_class_runs(name, hook, monkeypatch):
    original = getattr(peer("lightly.loss"), name)
    method = getattr(original, hook)
    monkeypatch.setattr(original, hook, lambda *arguments, **keywords: 2 * method(*arguments, **keywords))
    with one_warning(f"an overridden {hook}"):
        compare(*both(name), *columns(2))


def test_what_lightlys_code_cannot_serve_is_refused(monkeypatch):
    loss = lightly.NTXentLoss(reduction="sum")
    loss.cross_entropy.label_smoothing = 0.2
    with pytest.raises(ValueError, match="a changed cross_entropy needs lightly's code, which has no ids or reduction"):
        loss(*columns(2), ids=torch.arange(9))
    loss.reduction = "mean"
    monkeypatch.setitem(sys.modules, "lightly.loss", None)
    with pytest.raises(ImportError, match="Run: pip install lightly"):
        loss(*columns(2))


def test_a_loss_that_was_pickled_without_lightlys_attributes_gains_them():
    loss = lightly.NTXentLoss(0.2, (20, 6), gather_distributed=True).to(DEVICE)
    expected = loss(*columns(2))
    del loss.cross_entropy, loss.memory_bank.gather_distributed
    assert pickle.loads(pickle.dumps(loss))(*columns(2)) == expected


def test_the_name_that_released_pickles_hold_is_kept_but_not_exported():
    function = pickle.loads(b"cwcl_fast.integrations.lightly\nnegative_mises_fisher_weights\n.")
    assert function is lightly.DCLWLoss().weight_fn.func and function.__name__ not in lightly.__all__


def test_bad_input_is_refused(monkeypatch):
    out0, out1 = columns(2)
    with pytest.raises(ValueError, match="out0 and out1 must have the same number of rows"):
        lightly.DCLLoss()(out0, out1[:4])
    with pytest.raises(TypeError, match="weight_fn must be a function"):
        lightly.DCLLoss(0.1, 0.5)
    for name in ("temperature", "sigma"):
        with pytest.raises(ValueError, match=f"{name} must be finite and greater than 0"):
            lightly.DCLWLoss(**{name: 0})
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for loss in (lightly.DCLLoss, lightly.NTXentLoss):
        with pytest.raises(ValueError, match=r"gather_distributed=True needs torch\.distributed"):
            loss(gather_distributed=True)
