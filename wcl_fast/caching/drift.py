"""Measuring how far a replay is from the first run. A gradient sent through other embeddings would be wrong."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Long sums in float32 lose many of its steps, so these stand in for its epsilon.
LEAST_STEP = 4e-6
LEAST_STEP_WITH_DEPTH = 1e-4
MOST_GROWTH = 4
MOST_STEPS_OF_SPREAD = 12


class _Rows(NamedTuple):
    """Each field has an entry for each row."""

    distances: Tensor  # between the two runs
    lengths: Tensor
    spreads: Tensor  # the distances from the batch's mean row
    weights: Tensor  # the sizes of the loss's gradients


class Drift:
    """How far two runs are apart in one output. It stays on the device until it is asked for."""

    def __init__(self, name: str, whole: Tensor, modules: Iterable[nn.Module]) -> None:
        """`whole` is the first run's result for the whole batch."""
        self.name, self.wide = name, torch.promote_types(whole.dtype, torch.float32)
        self.mean_row = _finite(whole).mean(0, dtype=self.wide).flatten()
        layers = sum(not module._modules for module in modules)
        self.growth = min(max(math.sqrt(layers) / 2, 1), MOST_GROWTH)  # how much rounding piles up over the layers
        self.parts: dict[int, _Rows] = {}

    def add(self, number: int, first: Tensor, second: Tensor, gradient: Tensor) -> None:
        """Compare the rows of one micro-batch. `gradient` is the loss's for them."""
        if second.shape != first.shape:
            raise self.error(f"has shape {tuple(second.shape)} and not {tuple(first.shape)}")
        if not first.numel():
            return
        first, second, gradient = [_finite(x).to(self.wide).reshape(len(x), -1) for x in (first, second, gradient)]
        used = gradient != 0  # a loss may read only a class token, say
        lengths = (used * first).norm(dim=1)
        self.parts[number] = _Rows(
            distances=(used * (second - first)).norm(dim=1),
            lengths=lengths,
            spreads=(used * (first - self.mean_row)).norm(dim=1).minimum(lengths),
            weights=gradient.abs().amax(1),
        )

    def excess(self, dtype: torch.dtype) -> float:
        """The distance between the runs, as a multiple of what rounding to `dtype` can explain.

        A row counts as much as its gradient does. So long rows do not hide short ones, and padding is left out.
        """
        if not self.parts:
            return 0.0
        rows = _Rows(*map(torch.cat, zip(*self.parts.values(), strict=True)))
        tiny = torch.finfo(self.wide).tiny
        weights = rows.weights / rows.weights.max().clamp_min(tiny)  # a GradScaler's may be huge
        allowance = (weights * self._allowances(rows, torch.finfo(dtype).eps)).norm()
        return float((weights * rows.distances).norm() / allowance.clamp_min(tiny))

    def _allowances(self, rows: _Rows, step: float) -> Tensor:
        """For each row, one step of its length, or more in a deep encoder.

        What depth adds is limited by the row's spread. Embeddings often share a large mean, which would hide a change
        to all that tells them apart.
        """
        steps_with_depth = torch.minimum(self.growth * rows.lengths, MOST_STEPS_OF_SPREAD * rows.spreads)
        with_depth = max(step, LEAST_STEP_WITH_DEPTH) * steps_with_depth
        return torch.maximum(max(step, LEAST_STEP) * rows.lengths, with_depth)

    def worst_micro_batch(self) -> int:
        distances = torch.stack([(rows.weights * rows.distances).max() for rows in self.parts.values()])
        return list(self.parts)[int(distances.argmax())]

    def check_within_rounding_to(self, dtype: torch.dtype) -> None:
        if (excess := self.excess(dtype)) > 1:
            raise self.error(f"differs by {excess:.3g} times as much as rounding explains")

    def error(self, finding: str) -> RuntimeError:
        return RuntimeError(
            f"the replay did not reproduce {self.name}, which {finding}, so its gradient would be wrong. "
            "An encoder must give the same result twice. Draw random numbers from torch's global generator or before "
            "the call, keep what changes from call to call in buffers, and leave the inputs and parameters alone "
            "until backward. If its kernels are the cause, call torch.use_deterministic_algorithms(True)"
        )


def _finite(x: Tensor) -> Tensor:
    """What is not finite counts as 0. An overflow in both runs is no drift, and is left to a GradScaler."""
    return x.detach().nan_to_num(0.0, 0.0, 0.0)
