"""Measuring a fast back end's error against the dense reference in float64. Tests and qualification share it."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from bench.cases import Case

DEBIASED = ("wcl_loss", "debiased_loss", "hard_negative_loss")


class Errors(NamedTuple):
    loss: float
    gradient: float


def tolerance(precision: str, temperature: float) -> Errors:
    """The accuracy table: one column for t ≥ 0.07, and one for t down to 0.01."""
    table = {"exact": ((2e-5, 2e-5), (2e-4, 2e-4)), "fast": ((1e-4, 1e-3), (1e-3, 1e-2))}
    return Errors(*table[precision][temperature < 0.07])


def relative(found: Tensor, expected: Tensor, least: float = 1e-30) -> float:
    """‖found − expected‖ / ‖expected‖. `least` keeps values that float32 cannot hold out of the comparison."""
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp_min(least))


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
    whole, n = case(copies(inputs, torch.float64), t, **plain).expm1(), len(positive) - 2
    ratio, floor = (whole - tau * n) / (1 - tau), n * ((-1 - positive) / t).exp()
    return ratio < floor - 0.02 * whole, (ratio >= floor + 0.02 * whole) & (1 + ratio >= (1 + whole) / 2)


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


def measure(case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any) -> Errors:
    """Errors of the summed loss, and of the gradient under a random upstream gradient, over the clear anchors."""
    clear = clear_anchors(case, inputs, t, precision, **options)
    if not clear.any():
        raise ValueError(f"no anchor of these {case.name} inputs is clear of the gradient's jumps")
    upstream = torch.randn(len(clear), generator=torch.Generator().manual_seed(0)).to(clear.device) * clear
    expected = evaluate(case, copies(inputs, torch.float64), t, upstream, backend="reference", **options)
    found = evaluate(case, inputs, t, upstream, backend=backend, precision=precision, **options)
    return Errors(relative(found[0][clear].sum(), expected[0][clear].sum()), relative(found[1], expected[1]))


def check(case: Case, inputs: Mapping[str, Tensor], t: float, backend: str, precision: str, **options: Any) -> Errors:
    """`measure`, and raise AssertionError unless the accuracy table holds.

    A clamped anchor sends nothing through the backward sweep. So where nearly every clear anchor is
    clamped, as on tight clusters at a low temperature, the loss is checked with τ⁺ = 0 instead.
    """
    if case.function in DEBIASED and _sides_of_clamp(case, inputs, t, options)[1].float().mean() < 0.1:
        options |= {"tau_plus": 0.0}
    errors, limits = measure(case, inputs, t, backend, precision, **options), tolerance(precision, t)
    first = inputs[case.inputs[0]]
    rounding = torch.finfo(first.dtype).eps / 2 if first.element_size() == 2 else 0  # of the gradient itself
    if not (errors.loss <= limits.loss and errors.gradient <= limits.gradient + rounding):
        raise AssertionError(f"{case.name} {tuple(first.shape)} {precision} at t = {t}: {errors} exceeds {limits}")
    return errors
