"""`wcl_fast.check`: holding each call of a loss to its limits."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast.selfcheck import accuracy, noise
from wcl_fast.selfcheck.accuracy import LEAST_SIZE, OVER_DENSE
from wcl_fast.selfcheck.loss_call import LossCall, Result
from wcl_fast.selfcheck.recording import record
from wcl_fast.selfcheck.report import CallReport, Comparison, Report
from wcl_kernels.gpu.host.launch import Launch
from wcl_kernels.tiled.precision import float32_precision

LOSS, WORST_ANCHOR = "loss", "worst anchor's loss"
DENSE_SAMPLES = 64  # on so many, the float64 torch back end is itself checked against the dense formula
LEAST_SHARE = 0.01  # a smaller part of the embeddings' gradient is measured against this share of the whole
# In multiples of the real rounding. Anchors are called clear with room to spare, so that the nearer probes move none.
REACH, REACH_AMONG_CLEAR = 8.0, 2.0
OVER_JUMPS = 2.0
OVER_SCATTER = (
    10.0  # an error that is one number, or one anchor's, differs from probe to probe, and a few may all be low
)


class _Allowance(NamedTuple):
    errors: dict[str, float]  # that rounding explains, besides the table's limits
    clear: Tensor  # the anchors whose losses neither jump nor magnify rounding


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Find out whether `loss(*args, **kwargs)` is right on this device, at this size and in this precision.

    Each call of one of our losses that it makes is run forward and backward, and compared with float64 on the torch
    back end, in memory linear in the batch. Gradients, memory banks, other buffers and the random state stay as they
    were. If the loss gathers from other ranks, all of them must call this.

    Args:
        loss: One of our functions or modules, or any function or module that calls them.
        *args: Its arguments. Pass a real batch, because a smaller one runs other kernels.
        **kwargs: Its keywords.

    Returns:
        A report. `ok` says whether every error is within its limit, and printing it shows what ran and each error.

    Example:
        >>> z1, z2, b1, b2 = torch.randn(4, 256, 128, requires_grad=True)
        >>> report = wcl_fast.check(wcl_fast.wcl_loss, z1, z2, b1, b2, temperature=0.5)
        >>> report.ok
        True
    """
    calls, result = record(loss, args, kwargs)
    finite = not (isinstance(result, torch.Tensor) and result.dim() == 0) or bool(result.isfinite())
    with torch.inference_mode(False), torch.enable_grad():
        return Report(tuple(map(compare, calls)), finite)


def compare(call: LossCall) -> CallReport:
    """Errors within the accuracy table pass. Larger ones pass only if the formula's conditioning explains them."""
    expected = call.in_float64().result()
    if factor := _factor_for_float16(call, expected):
        call = replace(call, upstream=factor)
        expected = expected._replace(gradients={name: factor * x for name, x in expected.gradients.items()})
    found = call.result()
    precision = _precision(call, found.launches)
    report = CallReport(
        call=_described(call),
        device=call.first.device,
        backend=call.backend,
        precision="float64" if found.loss.dtype == torch.float64 else precision,
        kernels=tuple(dict.fromkeys(launch.description for launch in found.launches)),
        comparisons=(),
    )
    if call.largest(not expected.loss.isfinite()):
        return report
    return replace(report, comparisons=(*_comparisons(call, found, expected, precision), *_against_dense(call)))


def _comparisons(call: LossCall, found: Result, expected: Result, precision: str) -> list[Comparison]:
    plain = _against_table(call, found, expected, precision)
    if not call.largest(not all(each.ok for each in plain)):
        return plain
    allowance = _allowance(call, expected, precision, REACH)
    widened = [replace(each, allowance=allowance.errors[each.quantity]) for each in plain]
    if not call.largest(not allowance.clear.all()) or not call.largest(bool(allowance.clear.any())):
        return widened

    # One anchor at a jump widens a whole gradient's limit, which could hide a fault. So the rest are tried alone.
    call = call.over(allowance.clear)
    expected = call.in_float64().result()
    clear = _against_table(call, call.result(), expected, precision)
    if call.largest(not all(each.ok for each in clear)):
        among_clear = _allowance(call, expected, precision, REACH_AMONG_CLEAR).errors
        clear = [replace(each, allowance=among_clear[each.quantity]) for each in clear]
    scope = f"{int(allowance.clear.sum()):,} well-conditioned anchors"
    return widened + [replace(each, quantity=f"{each.quantity}, {scope}") for each in clear]


def _against_dense(call: LossCall) -> list[Comparison]:
    """Both fast back ends run the same maths, so a fault in it would not show between them."""
    if not len(call.first) or not len(call.arguments.get("candidates", call.first)):
        return []
    dense = call.sampled(DENSE_SAMPLES).in_float64("reference")
    if dense.sums_only:  # among so few candidates a sum can be empty, and its −∞ would swallow the others
        dense = dense.with_arguments(reduction="none")
    comparisons = _comparisons(dense, dense.result(), dense.in_float64().result(), "exact")
    worst = max(comparisons, key=lambda each: each.error / each.limit if each.ok else math.inf)
    return [replace(worst, quantity=f"float64 against the dense formula, {len(dense.first)} samples")]


def _against_table(call: LossCall, found: Result, expected: Result, precision: str) -> list[Comparison]:
    table = accuracy.tolerance(precision, call.temperature)
    limits = {LOSS: table.loss, WORST_ANCHOR: table.anchor}
    errors = _errors(found, expected)
    return [Comparison(name, error, limits.get(name, table.gradient)) for name, error in errors.items()]


def _gradient_of(argument: str) -> str:
    return f"gradient of {argument}"


def _errors(found: Result, expected: Result) -> dict[str, float]:
    device = expected.loss.device
    errors = {
        LOSS: accuracy.relative(found.loss.to(device), expected.loss, expected.least_loss),
        WORST_ANCHOR: accuracy.worst_anchor(found.anchors.to(device), expected.anchors, expected.least_anchor),
    }
    whole = math.hypot(*(float(x.norm()) for x in expected.gradients.values() if x.numel() > 1))
    for name, true in expected.gradients.items():
        ours = found.gradients[name].to(device) if name in found.gradients else torch.full_like(true, math.nan)
        least = max(LEAST_SHARE * whole if true.numel() > 1 else 0, LEAST_SIZE)
        errors[_gradient_of(name)] = accuracy.relative(accuracy.before_rounding(ours, true), true, least)
    return errors


def _allowance(call: LossCall, expected: Result, precision: str, reach: float) -> _Allowance:
    magnified, jumped = [], []
    slope, bend = torch.zeros_like(expected.anchors), torch.zeros_like(expected.anchors)
    for probe in noise.probes(call.in_float64(), expected, precision, reach):
        magnified.append(_errors(probe.magnified, expected))
        jumped.append(_errors(probe.jumped, expected))
        slope = slope.maximum((probe.magnified.anchors - expected.anchors).abs())
        bend = bend.maximum((probe.jumped.anchors - expected.anchors).abs())

    # Where an anchor's gradient jumps, its loss has a corner, and so bends by as much as it moves.
    sizes = accuracy.anchor_sizes(expected.anchors, expected.least_anchor)
    smooth = bend <= 0.1 * reach * slope + 1e-13 * sizes
    steady = slope <= accuracy.tolerance(precision, call.temperature).anchor * sizes

    numbers = [_gradient_of(name) for name, x in expected.gradients.items() if x.numel() == 1]
    with_shared = noise.with_shared_errors(call.in_float64(), expected, precision) if numbers else ()
    shared = [_errors(result, expected) for result in with_shared]

    def explained(name: str) -> float:
        small, jumps = [each[name] for each in magnified], [each[name] for each in jumped]
        if not math.isfinite(sum(small) + sum(jumps)):
            return 0.0
        total = OVER_DENSE * statistics.mean(small) + OVER_SCATTER * statistics.stdev(small) + OVER_JUMPS * max(jumps)
        if name in numbers:
            total += OVER_DENSE * sum(each[name] for each in shared)
        if name in (LOSS, *numbers) and not smooth.all():  # in one number, jumps can cancel out of the even part
            total += OVER_JUMPS * 2 * reach * max(small)
        return total

    return _Allowance({name: explained(name) for name in magnified[0]}, smooth & steady)


def _factor_for_float16(call: LossCall, expected: Result) -> float | None:
    """A power of two that lifts float16 gradients out of the subnormals, as `GradScaler` does."""
    halves = [x for name, x in expected.gradients.items() if call.arguments[name].dtype == torch.float16 and x.numel()]
    largest = call.largest(max((float(x.abs().max()) for x in halves), default=0.0))
    return 2.0 ** min(24, math.floor(math.log2(256 / largest))) if 0 < largest < math.inf else None


def _precision(call: LossCall, launches: Sequence[Launch]) -> str:
    """That of the products which really ran. A back end may decline "fast", and is then held to "exact"."""
    if call.backend == "triton":
        return "fast" if any(each.rounds for each in launches) else "exact"
    tf32 = float32_precision(call.first.device.type) == "tf32" and call.first.dtype != torch.float64
    return "fast" if tf32 and call.backend == "torch" and call.may_round else "exact"


def _described(call: LossCall) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, Tensor):
            size = "×".join(map(str, value.shape)) if value.numel() != 1 else f"{value.item():g}"
            return f"{size} {str(value.dtype).removeprefix('torch.')}"
        if isinstance(value, list):
            return f"({', '.join(map(shown, value))})"
        return getattr(value, "__qualname__", repr(value))

    given = {name: x for name, x in call.arguments.items() if x is not None and name != "process_group"}
    arguments = ", ".join(f"{name}={shown(x)}" for name, x in given.items())
    autocast = call.autocast.dtypes.get(call.first.device.type)
    return f"{call.function.__name__}({arguments})" + (f" under autocast to {autocast}" if autocast else "")
