"""Checking that a replay reproduces the first run. A gradient sent through other embeddings would be wrong.

Both runs make the same calls, and mostly give the same bits. They round differently where a kernel adds in a varying
order, or where `torch.compile` has changed kernels in between. No comparison can tell that from noise of the same
size. So in every precision a difference beyond float32's rounding is reported: with a warning if the encoder's own
rounding could explain it, and otherwise with an error.
"""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Long sums in float32 lose many of its steps, so these stand in for its epsilon.
LEAST_STEP = 4e-6
LEAST_STEP_WITH_DEPTH = 1e-4
MOST_GROWTH = 4
MOST_STEPS_OF_SPREAD = 12

_ADVICE = (
    "An encoder must give the same result twice. Draw random numbers from torch's global generator or before the call, "
    "keep what changes from call to call in buffers, and leave the inputs and parameters alone until backward. If its "
    "kernels are the cause, call torch.use_deterministic_algorithms(True)"
)


class Rounding(NamedTuple):
    """How far rounding can move an encoder's output."""

    step: float  # the epsilon of the coarsest dtype that it computes in
    growth: float  # how much that piles up over its layers

    @classmethod
    def of(cls, output: Tensor, dtypes: Iterable[torch.dtype], modules: Iterable[nn.Module]) -> "Rounding":
        step = max(torch.finfo(dtype).eps for dtype in (output.dtype, *dtypes))
        if output.is_cuda and output.dtype != torch.float64:
            step = max(step, torch.finfo(torch.float16).eps)  # TF32's, in which cuDNN computes float32 by default
        layers = sum(not module._modules for module in modules)
        return cls(step, growth=min(max(math.sqrt(layers) / 2, 1), MOST_GROWTH))

    def allowances(self, lengths: Tensor, spreads: Tensor) -> Tensor:
        """For each row, one step of its length, or more in a deep encoder.

        What depth adds is limited by the row's spread, its distance from the batch's mean row. Embeddings often share
        a large mean, which would hide a change to all that tells them apart.
        """
        steps_with_depth = torch.minimum(self.growth * lengths, MOST_STEPS_OF_SPREAD * spreads)
        with_depth = max(self.step, LEAST_STEP_WITH_DEPTH) * steps_with_depth
        return torch.maximum(max(self.step, LEAST_STEP) * lengths, with_depth)


class _Rows(NamedTuple):
    """Each field has an entry for each row."""

    distances: Tensor  # between the two runs
    lengths: Tensor
    spreads: Tensor
    weights: Tensor  # the sizes of the loss's gradients


class Drift:
    """How far one output's replay is from its first run. It stays on the device until `check`."""

    def __init__(self, name: str, whole: Tensor, rounding: Rounding) -> None:
        """`whole` is the first run's result for the whole batch."""
        self.name, self.whole, self.rounding = name, whole, rounding
        self.wide = torch.promote_types(whole.dtype, torch.float32)
        self.mean_row = _finite(whole).mean(0, dtype=self.wide).flatten()
        self.parts: list[_Rows] = []

    def add(self, replayed: Tensor, rows: slice, gradient: Tensor) -> None:
        """Compare some rows. `gradient` is the loss's for them."""
        first = self.whole[rows]
        if replayed.shape != first.shape:
            raise self._error(f"has shape {tuple(replayed.shape)} and not {tuple(first.shape)}")
        if not first.numel():
            return
        first, replayed, gradient = [_finite(x).to(self.wide).reshape(len(x), -1) for x in (first, replayed, gradient)]
        used = gradient != 0  # a loss may read only a class token, say
        lengths = (used * first).norm(dim=1)
        part = _Rows(
            distances=(used * (replayed - first)).norm(dim=1),
            lengths=lengths,
            spreads=(used * (first - self.mean_row)).norm(dim=1).minimum(lengths),
            weights=gradient.abs().amax(1),
        )
        self.parts.append(part)

    def check(self) -> None:
        if not self.parts:
            return
        rows = _Rows(*map(torch.cat, zip(*self.parts, strict=True)))
        if _excess(rows, self.rounding._replace(step=torch.finfo(torch.float32).eps)) <= 1:
            return
        if (excess := _excess(rows, self.rounding)) > 1:
            raise self._error(f"differs by {excess:.3g} times as much as rounding explains")
        warnings.warn(
            f"the replay of {self.name} differs slightly from its first run. If rounding in low precision is not the "
            f"cause, its gradient is off. {_ADVICE}",
            stacklevel=2,
        )

    def _error(self, finding: str) -> RuntimeError:
        return RuntimeError(
            f"the replay did not reproduce {self.name}, which {finding}, so its gradient would be wrong. {_ADVICE}"
        )


def _excess(rows: _Rows, rounding: Rounding) -> float:
    """The distance between the runs, as a multiple of what rounding allows.

    A row counts as much as its gradient does. So long rows do not hide short ones, and padding is left out.
    """
    tiny = torch.finfo(rows.weights.dtype).tiny
    weights = rows.weights / rows.weights.max().clamp_min(tiny)  # a GradScaler's may be huge
    allowance = (weights * rounding.allowances(rows.lengths, rows.spreads)).norm()
    return float((weights * rows.distances).norm() / allowance.clamp_min(tiny))


def _finite(x: Tensor) -> Tensor:
    """What is not finite counts as 0. An overflow in both runs is no drift, and is left to a GradScaler."""
    return x.detach().nan_to_num(0.0, 0.0, 0.0)
