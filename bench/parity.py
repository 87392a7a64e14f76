"""Measuring a fast back end's error against the dense reference in float64. Tests and qualification share it."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import wcl_fast
from wcl_fast.selfcheck.accuracy import OVER_DENSE, Errors, relative, tolerance, worst_anchor
from wcl_fast.selfcheck.cases import Case

DEBIASED = ("wcl_loss", "debiased_loss", "hard_negative_loss")


LEAST_CLEAR = 0.25  # the share of anchors that must be clear, or the table would say little about the inputs


def copies(inputs: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    return {
        name: x.detach().to(dtype or x.dtype, copy=True).requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for name, x in inputs.items()
    }


def evaluate(
    case: Case, inputs: Mapping[str, Tensor], t: Any, upstream: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Each anchor's loss, and the gradients of all trained inputs as one vector."""
    losses = case(inputs, t, reduction="none", **options)
    gradients = torch.autograd.grad(losses, [inputs[name] for name in case.trained], upstream.to(losses.dtype))
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def _settings(case: Case, options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(getattr(wcl_fast, case.function)).parameters
    return {name: p.default for name, p in parameters.items()} | dict(case.options) | dict(options)


def _views(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The stacked unit vectors in float64, and each one's cosine to its positive."""
    z = F.normalize(torch.cat([inputs["z1"].double(), inputs["z2"].double()]).detach(), dim=1)
    return z, (z * z.roll(len(z) // 2, 0)).sum(1)


def _copies_as_negatives(inputs: Mapping[str, Tensor]) -> Tensor:
    """For two views: how often each candidate counts for each anchor."""
    z1 = inputs["z1"]
    ids = inputs.get("ids", torch.arange(len(z1), device=z1.device)).repeat(2)
    weights = inputs.get("candidate_weight", z1.new_ones(len(z1))).double() * inputs.get("mask", 1)
    return (ids[:, None] != ids) * weights.repeat(2)


@torch.no_grad()
def _sides_of_clamp(
    case: Case, inputs: Mapping[str, Tensor], t: float, options: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Anchors clearly below the debiasing clamp, and clearly above it.

    Just above the clamp, subtracting τ⁺·N·p magnifies any rounding without limit. So an anchor is
    clearly above only if the subtraction leaves at least half of 1 + S/p.
    """
    positive, tau = _views(inputs)[1], _settings(case, options)["tau_plus"]
    plain = {**options, "tau_plus": 0.0, "backend": "reference", "reduction": "none"}
    whole, n = case(copies(inputs, torch.float64), t, **plain).expm1(), _copies_as_negatives(inputs).sum(1)
    ratio, floor = (whole - tau * n) / (1 - tau), n * ((-1 - positive) / t).exp()
    return ratio < floor - 0.02 * whole, (ratio >= floor + 0.02 * whole) & (1 + ratio >= (1 + whole) / 2)


def clamped_share(case: Case, inputs: Mapping[str, Tensor], t: float) -> float:
    return float(_sides_of_clamp(case, inputs, t, {})[0].float().mean())


def clear_anchors(case: Case, inputs: Mapping[str, Tensor], t: float, precision: str, **options: Any) -> Tensor:
    """Anchors that sit clearly on one side of each jump in the gradient, where rounding cannot flip them."""
    if case.function in DEBIASED:
        return torch.logical_or(*_sides_of_clamp(case, inputs, t, options))
    first = inputs[case.inputs[0]]
    clear = torch.ones(case.anchors_per_row * len(first), dtype=torch.bool, device=first.device)
    if case.jumps and len(first) > 1:
        (z, positive), settings = _views(inputs), _settings(case, options)
        gap = 3e-4 if precision == "fast" else 3e-6
        sample = torch.arange(len(z), device=z.device) % len(first)
        lead = (z @ z.T - positive[:, None])[sample[:, None] != sample].view(len(z), -1)
        if settings["mining"] == "semi_hard":
            best = torch.where(lead < 0, lead, -10 - lead).topk(2).values
            clear &= (lead.abs().amin(1) > gap) & (best[:, 0] - best[:, 1] > gap)
        if "margin" in settings:
            clear &= (lead + settings["margin"]).abs().amin(1) > gap
    return clear


def errors_between(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], anchors: Tensor | slice) -> Errors:
    """Of two results of `evaluate`, with the losses of the given anchors."""
    ours, true = found[0][anchors].double(), expected[0][anchors]
    return Errors(relative(ours.sum(), true.sum()), worst_anchor(ours, true), relative(found[1], expected[1]))


def _upstream(anchors: Tensor) -> Tensor:
    return torch.randn(len(anchors), generator=torch.Generator().manual_seed(0)).to(anchors.device) * anchors


def measure(case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any) -> Errors:
    """Errors over the clear anchors, with the gradient under a random upstream gradient."""
    clear = clear_anchors(case, inputs, t, precision, **options)
    if clear.float().mean() < LEAST_CLEAR:
        raise ValueError(f"only {int(clear.sum())} of {len(clear)} anchors of these {case.name} inputs are clear")
    expected = evaluate(case, copies(inputs, torch.float64), t, _upstream(clear), backend="reference", **options)
    found = evaluate(case, inputs, t, _upstream(clear), backend=backend, precision=precision, **options)
    return errors_between(found, expected, clear)


def measure_unfiltered(
    case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any
) -> tuple[Errors, Errors]:
    """Errors over all anchors: ours, and the dense formula's with products in float32 or, for "fast", float16."""
    first = inputs[case.inputs[0]]
    upstream = _upstream(torch.ones(case.anchors_per_row * len(first), device=first.device))
    expected = evaluate(case, copies(inputs, torch.float64), t, upstream, backend="reference", **options)
    found = evaluate(case, inputs, t, upstream, backend=backend, precision=precision, **options)
    with _HalfProducts() if precision == "fast" else contextlib.nullcontext():
        dense = evaluate(case, copies(inputs, torch.float32), t, upstream, backend="reference", **options)
    return errors_between(found, expected, slice(None)), errors_between(dense, expected, slice(None))


class _HalfProducts(TorchFunctionMode):
    """Rounds the operands and the result of each matrix product to float16, as autocast does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def rounded(x: Tensor) -> Tensor:
            return x + (x.half().float() - x).detach()

        return rounded(func(*map(rounded, args))) if func is Tensor.matmul else func(*args, **kwargs or {})


def _limits(case: Case, inputs: Mapping[str, Tensor], t: float, precision: str) -> Errors:
    first, limits = inputs[case.inputs[0]], tolerance(precision, t)
    rounding = torch.finfo(first.dtype).eps / 2 if first.element_size() == 2 else 0  # of the gradient itself
    return limits._replace(gradient=limits.gradient + rounding)


def hold(errors: Errors, limits: Errors, what: str) -> Errors:
    if not all(error <= limit for error, limit in zip(errors, limits, strict=True)):
        raise AssertionError(f"{what}: {errors} exceeds {limits}")
    return errors


def check(case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any) -> Errors:
    """`measure`, and raise AssertionError unless the accuracy table holds."""
    errors = measure(case, inputs, t, backend, precision, **options)
    return hold(errors, _limits(case, inputs, t, precision), f"{case.name} {precision} at t = {t}")


def check_unfiltered(
    case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any
) -> Errors:
    """`measure_unfiltered`, and raise AssertionError if ours is worse than the table and the dense formula explain."""
    ours, dense = measure_unfiltered(case, inputs, t, backend, precision, **options)
    table = _limits(case, inputs, t, precision)
    # The anchors' errors cancel in the dense formula's sum by chance, so that sum is no yardstick.
    anchor = table.anchor + OVER_DENSE * dense.anchor
    limits = Errors(loss=anchor, anchor=anchor, gradient=table.gradient + OVER_DENSE * dense.gradient)
    return hold(ours, limits, f"{case.name} {precision} at t = {t}, all anchors")
