"""`wcl_fast.check` raises no false alarm, notices planted faults, and changes nothing."""

import contextlib
import functools
import random
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import wcl_fast
from bench.timing import measure
from tests.losses.seeded_calls import seeded_call
from tests.support import DEVICE, make, python
from wcl_fast import check, op
from wcl_fast.selfcheck import accuracy, survey
from wcl_fast.selfcheck.cases import CASES, LOSSES, PLAIN
from wcl_kernels import tiles
from wcl_kernels.gpu import finish
from wcl_kernels.gpu import plan as gpu
from wcl_kernels.gpu.device import blocks
from wcl_kernels.gpu.host import products
from wcl_kernels.tiled import sweeps

interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="the faults are planted in the interpreter")


def views(count=2, batch=24, width=16, **options):
    x = torch.randn(count, batch, width, generator=torch.Generator().manual_seed(0))
    return [each.to(DEVICE, **options).requires_grad_() for each in x]


@pytest.mark.parametrize(("backend", "seeds"), [("torch", range(200)), ("triton", range(200, 231))])
def test_no_false_alarm(backend, seeds):
    with tiles.tuned(fast_from=(0, 0)):
        reports = [check(seeded_call(seed, backend)) for seed in seeds]
    assert [report for report in reports if not report.ok] == []
    assert any(each.allowance for report in reports for each in report.calls[0].comparisons)


def wrapping(owner, name, change):
    """`change` takes the original and its arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def steeper_exp2():
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    return wrapping(
        InterpreterBuilder, "create_exp2", lambda f, self, x: f(self, TensorHandle(x.data * 1.003, x.dtype))
    )


def dropped_last_tile():
    return wrapping(
        blocks,
        "column_range",
        lambda f, first, end, size: (
            f(first, end, size)[0],
            tl.minimum(f(first, end, size)[1], (end - 1) // size * size),
        ),
    )


def dropped_last_tile_of_the_backward_pass():
    def backward(original, *args):
        with dropped_last_tile():
            original(*args)

    return wrapping(gpu.Plan, "backward", backward)


def unmasked_diagonal():
    return wrapping(blocks, "needs_mask", lambda f, *args: False)


def lost_low_halves():
    return wrapping(blocks, "add_product", lambda f, total, a, b, exact: f(total, a, b, False))


def larger_gradient():
    return wrapping(finish, "through_normalisation", lambda f, *args: f(*args) * 1.005)


def one_row_without_its_negatives():
    def backward(original, plan, work):
        original(plan, work)
        work.grad_accs.first[:, 5] = 0

    return wrapping(gpu.Plan, "backward", backward)


def overwritten_products():
    return wrapping(products, "multiply_halves", lambda f, total, *factors: f(total.zero_(), *factors))


@interpreted
@pytest.mark.parametrize(
    ("fault", "name", "width", "t", "precision"),
    [
        (steeper_exp2, "wcl", 48, 0.5, "exact"),
        (steeper_exp2, "nt-xent", 48, 0.07, "fast"),
        (dropped_last_tile, "siglip", 48, 0.1, "fast"),
        (dropped_last_tile_of_the_backward_pass, "nt-xent", 48, 0.5, "fast"),
        (unmasked_diagonal, "hcl", 48, 0.5, "fast"),
        (lost_low_halves, "clip", 48, 0.07, "exact"),
        (larger_gradient, "supcon", 48, 0.2, "fast"),
        (one_row_without_its_negatives, "info-nce", 48, 0.07, "fast"),
        (overwritten_products, "info-nce", 300, 0.07, "exact"),
    ],
)
def test_a_fault_in_the_kernels_fails(fault, name, width, t, precision):
    call = functools.partial(CASES[name], make(CASES[name], 70, width), t, backend="triton", precision=precision)
    with tiles.tuned(fast_from=(0, 0)):
        assert check(call).ok
        with fault():
            report = check(call)
    assert not report.ok and not report and report.calls[0].precision == precision
    assert "FAILED" in str(report) and 'backend="torch"' in str(report)


@interpreted
@pytest.mark.parametrize(("name", "t"), [("triplet-semi-hard", None), ("wcl", 0.07)])
def test_a_fault_does_not_hide_under_the_limit_of_an_ill_conditioned_call(name, t):
    """Every gradient is 1% too large, on inputs where rounding alone moves the gradient by more."""
    inputs = make(CASES[name], 130, 48, clustered=True)
    call = functools.partial(CASES[name], inputs, t, backend="triton", precision="fast")
    first = inputs["z1"]

    def skewed(*args, **kwargs):
        value = original(*args, **kwargs)
        return value if kwargs["backend"] != "triton" else value.detach() + 1.01 * (value - value.detach())

    original = getattr(wcl_fast, CASES[name].function)
    with tiles.tuned(fast_from=(0, 0)):
        assert check(call).ok
        with mock.patch.object(wcl_fast, CASES[name].function, functools.wraps(original)(skewed)):
            (report,) = check(call).calls
    failed = [each.quantity for each in report.comparisons if not each.ok]
    assert failed and all("well-conditioned anchors" in quantity for quantity in failed) and first.grad is None


def test_a_fault_that_float64_shares_fails_against_the_dense_formula():
    with mock.patch.object(sweeps, "backward_area"):
        report = check(wcl_fast.nt_xent_loss, *views(batch=200), backend="torch")
    assert not report.ok and "dense formula" in report.calls[0].comparisons[-1].quantity


def test_half_precision_hides_no_error_as_large_as_its_rounding():
    true = torch.randn(10_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    right, wrong = (accuracy.before_rounding((factor * true).bfloat16(), true) for factor in (1, 1.004))
    assert accuracy.relative(right, true) == 0 and accuracy.relative(wrong, true) > 1e-3


def test_the_report_names_what_ran():
    with torch.autocast(DEVICE, torch.bfloat16):
        report = check(wcl_fast.wcl_loss, *views(4, 65, 40), backend="triton")
    text = str(report)
    assert report.ok and torch.__version__ in text and triton.__version__ in text and "under autocast" in text
    assert "Precision: fast" in text and re.search(r"wcl_backward_\w+_fast, in tiles of \d+×\d+", text)
    assert re.search(r"gradient of z2 +\| \d.\de-0\d \| 1.0e-03 \| ok", text) and "gradient of b1" not in text


def test_a_back_end_that_declines_fast_is_held_to_exact(backend):
    (report,) = check(wcl_fast.nt_xent_loss, *views(), backend=backend, precision="fast").calls
    assert report.precision == "exact" and max(each.limit for each in report.comparisons) == 2e-5


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_even_if_the_call_wants_none(mode):
    with mode():
        (report,) = check(wcl_fast.nt_xent_loss, *(x.detach().clone() for x in views())).calls
    assert report.ok and "gradient of z1" in [each.quantity for each in report.comparisons]


@pytest.mark.parametrize("name", [name for name, case in PLAIN.items() if case.module])
def test_each_module(name):
    case = PLAIN[name]
    module, inputs = getattr(wcl_fast, case.module)(), make(case, 12, 8) | case.learnt_scalars(DEVICE)
    (report,) = check(module, *inputs.values()).calls
    assert report.ok and report.call.startswith(case.function)


def test_losses_that_cancel_in_their_mean_are_no_false_alarm():
    assert check(CASES["bias-mean"], make(CASES["bias-mean"], 1032, 128)).ok


ROWS = torch.arange(400, device=DEVICE)
ORDERED = {
    "sorted ids": ("logsumexp", {"anchor_ids": ROWS // 100, "candidate_ids": ROWS // 100}),
    "one id but for a row": ("logsumexp", {"anchor_ids": (ROWS == 9).long(), "candidate_ids": (ROWS == 9).long()}),
    "leading weights of 0": ("logsumexp", {"candidate_weight": (ROWS >= 100).float()}),
    "sorted ids of views": ("nt-xent", {"ids": ROWS // 100}),
    "sorted labels": ("supcon", {"labels": ROWS // 100}),
    "labels that repeat late": ("supcon", {"labels": ROWS % 200}),
    "leading padding": ("info-nce-queue", {"mask": ROWS >= 390, "ids": torch.arange(803, device=DEVICE) // 3}),
    "leading ignored targets": ("cross-entropy", {"target": ROWS.where(ROWS >= 390, -100)}),
}


@pytest.mark.parametrize("order", ORDERED)
def test_the_order_of_a_batch_neither_raises_an_alarm_nor_hides_a_shared_fault(order):
    name, changes = ORDERED[order]
    inputs = make(CASES[name], 400, 8) | changes
    assert check(CASES[name], inputs, backend="torch").ok
    if order != "one id but for a row":  # whose sample may have no pair at all
        with mock.patch.object(sweeps, "backward_area"):
            assert not check(CASES[name], inputs, backend="torch").calls[0].comparisons[-1].ok


def test_a_threshold_in_a_weight_function_is_no_false_alarm():
    query, key = views(batch=64)
    threshold = torch.cosine_similarity(query[0], key[1], 0).item()
    weights = [lambda pair, at=threshold + n * 1e-8: op.where(pair.cos > at, 0.0, 1.0) for n in range(-4, 5)]
    assert all(check(wcl_fast.info_nce_loss, query, key, pair_weight=weight, temperature=0.5).ok for weight in weights)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bank_size", [16, (16, 8)])
def test_a_training_step_is_checked_and_changes_nothing(bank_size, compiled):
    encoder = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout()).to(DEVICE)
    moco, (x1, x2) = wcl_fast.NTXentLoss(nn.Parameter(torch.tensor(0.2)), bank_size).to(DEVICE), views()
    encoder[0].weight.grad = earlier = torch.ones_like(encoder[0].weight)
    other = torch.compile(wcl_fast.bias_amplifying_loss, backend="eager", fullgraph=True)

    def step():
        z1, z2 = encoder(x1 * random.random()), encoder(x2)
        (moco.forward(z1, z2) + (other if compiled else wcl_fast.bias_amplifying_loss)(z1, z2)).backward()

    def state():
        device_generator = [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
        tensors = [torch.get_rng_state(), *device_generator, *encoder.buffers(), *moco.buffers()]
        return [x.tolist() for x in tensors], random.getstate()

    before = state()
    report = check(step)
    assert report.ok and len(report.calls) == 2 and "gradient of temperature" in str(report)
    assert state() == before and encoder[0].weight.grad is earlier and (earlier == 1).all()
    assert [x.grad for x in (x1, x2, encoder[0].bias, moco.temperature)] == [None] * 4
    step()
    assert state() != before


def test_the_callers_graph_can_still_be_differentiated():
    x1, x2 = views()
    z1 = x1.exp()
    assert check(wcl_fast.nt_xent_loss, z1, x2).ok
    wcl_fast.nt_xent_loss(z1, x2).backward()
    assert x1.grad.any()


def test_bad_input():
    z1, z2 = views()
    with pytest.raises(ValueError) as own:
        wcl_fast.nt_xent_loss(z1, z2[:3])
    with pytest.raises(ValueError, match=re.escape(str(own.value))):
        check(wcl_fast.nt_xent_loss, z1, z2[:3])
    with pytest.raises(ValueError, match="called none"):
        check(torch.add, z1, z2)
    with pytest.raises(TypeError, match="an instance of a module"):
        check(wcl_fast.NTXentLoss, z1, z2)
    report = check(wcl_fast.nt_xent_loss, z1 * torch.inf, z2)
    assert not report.ok and "not finite" in str(report)


def test_memory_is_linear(monkeypatch):
    monkeypatch.setattr(sweeps, "LEAST_ALLOWANCE", 0)
    for name in ("CPU_TILES", "DEVICE_TILES"):
        monkeypatch.setattr(sweeps, name, sweeps.TileSizes(256, 256, 256))
    steps = [functools.partial(check, wcl_fast.nt_xent_loss, *views(batch=n), backend="torch") for n in (256, 1024)]
    assert all(step().ok for step in steps)
    small, large = map(measure.peak_bytes, steps)
    assert large < 4 * small


def test_the_command_needs_torch_alone():
    script = """
import runpy, sys
sys.modules.update(dict.fromkeys(["triton", "numpy", "psutil", "bench", "wcl_train"]))
from wcl_fast.selfcheck import survey
survey.TIMED_SECONDS, sys.argv[1:] = 0, ["--batch", "12", "--device", "cpu"]
runpy.run_module("wcl_fast", run_name="__main__")
"""
    out = python("-c", script)
    rows = re.findall(r"^\| (\S+) +\| (\d+) +\| torch, exact \| ok (.*×)?", out, re.MULTILINE)
    expected = [(name, width, bool(case.baseline)) for name, case in LOSSES.items() for width in case.widths]
    assert [(name, int(width), bool(raced)) for name, width, raced in rows] == expected
    assert f"All {len(rows)} checks passed." in out


def test_every_loss_has_a_row():
    public = {name for name in wcl_fast.__all__ if name.endswith("_loss") and name != "cached_loss"}
    assert {case.function for case in LOSSES.values()} == {*public, "logsumexp"}


@pytest.mark.parametrize(("effect", "words"), [(None, "Do not train"), (RuntimeError("ptxas"), "RuntimeError: ptxas")])
def test_the_command_reports_a_failure_and_goes_on(effect, words, monkeypatch, capsys):
    monkeypatch.setattr(survey, "TIMED_SECONDS", 0)
    monkeypatch.setattr(survey, "LOSSES", {name: CASES[name] for name in ("dcl", "bias")})
    monkeypatch.setattr(sweeps, "backward_area", mock.Mock(side_effect=effect))
    assert survey.main(["--batch", "8", "--device", "cpu"]) == 1
    out, progress = capsys.readouterr()
    assert "1 of 2 checks FAILED" in out and words in out and "[2/2] bias, D = 128 ... ok" in progress


@pytest.mark.parametrize(("free_gib", "batch"), [(80, 4104), (1.5, 2056), (0.5, 520)])
def test_the_command_takes_a_batch_that_fits_the_gpu(free_gib, batch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * 2**30, 80 * 2**30))
    assert survey.batch_for(torch.device("cuda")) == batch
