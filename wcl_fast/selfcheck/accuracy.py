"""The accuracy table of docs/losses.md, and how its errors are measured."""

from typing import NamedTuple

import torch
from torch import Tensor

OVER_DENSE = 3.0  # by how much an error over all anchors may exceed the dense formula's, besides the table's limit
LEAST_SIZE = 1e-30  # keeps values that float32 cannot hold out of a comparison


class Errors(NamedTuple):
    loss: float  # of the sum over the anchors
    anchor: float  # of the worst anchor's loss, relative to that loss or to the mean one, whichever is larger
    gradient: float


def tolerance(precision: str, temperature: float) -> Errors:
    """The accuracy table: one column for t ≥ 0.07, and one for t down to 0.01."""
    if precision == "exact":
        return Errors(2e-5, 2e-5, 2e-5) if temperature >= 0.07 else Errors(2e-4, 2e-4, 2e-4)
    return Errors(1e-4, 2e-3, 1e-3) if temperature >= 0.07 else Errors(1e-3, 2e-2, 1e-2)


def relative(found: Tensor, expected: Tensor, least: float = LEAST_SIZE) -> float:
    """‖found − expected‖ / ‖expected‖, with a divisor of at least `least`."""
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp_min(least))


def require_near(found: Tensor, expected: Tensor, limit: float, what: str, least: float = LEAST_SIZE) -> None:
    """For a result that is not of one of our losses, such as a baseline's, and so is beyond `check`."""
    if found.shape != expected.shape:
        raise AssertionError(f"{what}: its shape is {tuple(found.shape)}, and not {tuple(expected.shape)}")
    if not (error := relative(found, expected, least)) <= limit:
        raise AssertionError(f"{what}: its relative error is {error:.2g}, over the limit of {limit:.2g}")


def anchor_sizes(losses: Tensor, least: float = LEAST_SIZE) -> Tensor:
    """What each anchor's error is relative to."""
    return losses.abs().clamp_min(losses.abs().mean()).clamp_min(least)


def worst_anchor(found: Tensor, expected: Tensor, least: float = LEAST_SIZE) -> float:
    return float(((found.double() - expected).abs() / anchor_sizes(expected, least)).max()) if len(expected) else 0.0


def before_rounding(found: Tensor, expected: Tensor) -> Tensor:
    """Of the values that round to a half-precision `found`, those nearest to `expected`. Other dtypes stay as they are.

    Adding the dtype's rounding to the limit would hide an error of that size.
    """
    if found.element_size() != 2:
        return found
    limits, found = torch.finfo(found.dtype), found.double()
    half_step = found.abs().clamp_min(limits.tiny).log2().floor().exp2() * (limits.eps / 2)
    return expected.clamp(found - half_step, found + half_step).where(found.isfinite(), found)
