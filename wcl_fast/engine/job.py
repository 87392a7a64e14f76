"""One forward or backward evaluation of a reduction: which sweeps a layout needs, on which back end.

Layouts, for inputs x1 and x2:

- "views": anchors and candidates are both inputs' rows, alternating, so a sample's two views are neighbours.
- "set": anchors and candidates are the rows of x1.
- "towers": anchors from x1, candidates from x2. "both_towers" adds the opposite direction.
- "queue": as "towers", but x2 holds no positives.

A job receives the whole batch and works out the rows in `spec.own`. On one process that is all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast.engine import tiled
from wcl_fast.engine.reductions import REDUCTIONS, Vectors
from wcl_fast.profiling import nvtx_range
from wcl_kernels.sweep import Side, Sweep

LOG2E = math.log2(math.e)
# With 1/t between these limits, exponentials, their squares and their sums all fit in float32,
# and operands scaled by √(log₂e / t) stay clear of float16's subnormals.
BOUNDED_SCALES = (0.1, 1 / 0.035)
UNBOUNDED_GAIN = 64.0
COEFFICIENT_RANGE = 2.0**13  # up to four coefficients add up in one float16

_GROUP = {"views": 2, "set": 1, "towers": 1, "both_towers": 1, "queue": 0}


class Spec(NamedTuple):
    """The arguments of an operator call that are not tensors."""

    reduction: str
    layout: str
    backend: str
    exact: bool
    bounded: bool
    scale: float  # ignored when the scale is a tensor
    parameter: float
    own: Sequence[int]  # start and count in x1, then in x2; empty for every row


class Inputs(NamedTuple):
    x1: Tensor
    x2: Tensor | None
    b1: Tensor | None
    b2: Tensor | None
    scale: Tensor | None
    bias: Tensor | None
    labels: Tensor | None


def is_bounded(reduction: str, scale: float | Tensor, parameter: float) -> bool:
    kind, (low, high) = REDUCTIONS[reduction], BOUNDED_SCALES
    if not kind.exponential or isinstance(scale, Tensor):
        return False
    return bool(low <= scale and scale * kind.steepness(parameter) <= high)


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _backend(name: str) -> Any:
    if name == "torch":
        return tiled
    from wcl_fast.engine import fused

    return fused


def _stack(vectors: Vectors) -> Tensor:
    return torch.stack(list(vectors))


class Job:
    def __init__(self, inputs: Inputs, spec: Spec) -> None:
        self.inputs, self.spec, self.bounded = inputs, spec, spec.bounded
        self.kind, self.backend = REDUCTIONS[spec.reduction], _backend(spec.backend)
        self.one_sided = spec.layout in ("views", "set")
        self.gain = math.sqrt(LOG2E * spec.scale) if spec.bounded else UNBOUNDED_GAIN
        self.scale = spec.scale if inputs.scale is None else inputs.scale
        self.rate = None
        if not spec.bounded:
            rate = self.scale * (LOG2E / self.gain**2)
            self.rate = (
                rate if isinstance(rate, Tensor) else inputs.x1.new_full((), rate, dtype=result_dtype(inputs.x1))
            )
        self.offset = None if inputs.bias is None else inputs.bias * LOG2E
        with nvtx_range("prepare"):
            self._prepare()

    def _prepare(self) -> None:
        x1, x2, b1, b2 = self.inputs[:4]
        layout, step = self.spec.layout, 2 if self.spec.layout == "views" else 1
        counts = (step * x1.shape[0], step * (x1 if x2 is None else x2).shape[0])
        self.exact = self.backend.is_exact(self.spec.exact, counts[0], x1.shape[1], self.scale)

        def prepare(first: Tensor, second: Tensor | None, scale: float) -> tuple[Sequence[Tensor], Tensor]:
            return self.backend.prepare(first, second, step == 2, self.gain, scale, self.exact)

        operands, positive = prepare(x1, None if layout == "queue" else x2, self.spec.scale)
        if layout == "queue" and x2 is not None:
            operands = [*operands, *prepare(x2, None, 1.0)[0]]
        biased = None
        if b1 is not None:
            (biased,), self._biased_positive = prepare(b1, b2, 1.0)
        own = [step * n for n in self.spec.own] or [0, counts[0], 0, counts[1]]
        self.whole = [
            Side(main, biased, self.inputs.labels, 0, count)
            for main, count in zip((operands[0], operands[-1]), counts, strict=True)
        ]
        self.own = [replace(side, start=own[2 * n], count=own[2 * n + 1]) for n, side in enumerate(self.whole)]
        self.anchors = slice(own[0], own[0] + own[1])
        self.positive = positive[self.anchors]

    def with_biased_nans(self, values: Tensor) -> Tensor:
        """A lone sample has no negatives whose weights could carry a NaN from the biased encoder."""
        return values + 0 * self._biased_positive[self.anchors] if self.whole[0].count == 2 else values

    def _sweep(self, term: str, rows: Side, columns: Side) -> Sweep:
        symmetric = self.one_sided and not self.spec.own
        parameter = self.kind.parameter(self)
        return Sweep(
            term, rows, columns, _GROUP[self.spec.layout], self.exact, self.rate, self.offset, parameter, symmetric
        )

    def reduce_stacked(self, term: str, *stats: Tensor) -> Tensor:
        """One forward pass. Returns [outputs, anchors]; with two directions, the second's anchors follow."""
        rows, columns = self.own[0].having(stats), self.whole[1]
        with nvtx_range(f"forward {term}"):
            if self.spec.layout != "both_towers":
                return self.backend.reduce(self._sweep(term, rows, columns))[0]
            if not self.spec.own:
                return torch.cat(self.backend.reduce(self._sweep(term, rows, columns.having(stats))), 1)
            opposite = self._sweep(term, self.own[1].having(stats), self.whole[0])
            return torch.cat([self.backend.reduce(s)[0] for s in (self._sweep(term, rows, columns), opposite)], 1)

    def reduce(self, term: str, *stats: Tensor) -> Vectors:
        return self.reduce_stacked(term, *stats).unbind()

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Values [values · directions, anchors], positive logits [anchors], and the vectors saved."""
        values, saved = self.kind.forward(self)
        positive = self.positive if self.inputs.scale is None else self.positive * self.inputs.scale
        directions = 2 if self.spec.layout == "both_towers" else 1
        anchors = self.own[0].count
        stacked = [_stack(vectors).view(directions * len(vectors), anchors) for vectors in (values, saved)]
        return stacked[0], positive, stacked[1]

    def backward(
        self, upstream: Tensor, upstream_positive: Tensor, saved: Tensor, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Gradients of x1, x2, the scale and the bias, where `needs` asks for them.

        `upstream` and `saved` cover the whole batch; `upstream_positive` covers this job's anchors.
        """
        if self.spec.layout == "both_towers":
            upstream, saved = upstream.reshape(self.kind.values, -1), saved.view(saved.shape[0] // 2, -1)
        own_upstream, own_saved = upstream[:, self.anchors], saved[:, self.anchors]
        gradients: list[Tensor | None] = [None] * 4
        if needs[3]:
            gradients[3] = (own_upstream[0] * own_saved[0]).sum()
        # A logit is scale · z_i·z_j, so Σ z_i·∂loss/∂z_i over one side also gives the scale's gradient.
        sides = [needs[0] or (needs[2] and not needs[1]), needs[1]]
        if self.spec.layout == "views" and needs[2]:
            sides = [True, True]
        if not any(sides):
            return gradients

        kept = saved.unbind()
        largest = torch.linalg.vector_norm(self.kind.ceiling(self, upstream, kept), math.inf)
        unit = largest.clamp_min_(torch.finfo(largest.dtype).tiny * 1e8).div_(COEFFICIENT_RANGE)
        with nvtx_range(f"backward {self.kind.term}"):
            pulls = self._pulls(self.kind.stats(self, (upstream / unit).unbind(), kept), sides)

        positive = self.kind.positive_gradient(own_upstream, own_saved.unbind(), upstream_positive)
        if self.spec.layout == "views":
            positive = positive.reshape(positive.shape[0] // 2, 2).sum(1)
        own = self.spec.own
        x = [v if v is None or not own else v.narrow(0, *own[2 * n : 2 * n + 2]) for n, v in enumerate(self.inputs[:2])]
        radial = []
        with nvtx_range("finish"):
            for n, pull in enumerate(pulls):
                if pull is not None:
                    partner = None if self.spec.layout == "queue" else x[1 - n]
                    gradients[n], along = self.backend.finish(
                        x[n], partner, pull, unit, self.gain, positive, self.scale
                    )
                    radial.append(along)
        if needs[2]:
            gradients[2] = torch.cat(radial).sum() / 2 if self.one_sided else radial[0].sum()
        return gradients

    def _pulls(self, stats: Vectors, sides: Sequence[bool]) -> list[Tensor | None]:
        """For each wanted input, Σ_j coefficient_ij · operand_j as [parts, own rows, padded width]."""
        terms: list[tuple[Tensor, ...] | None] = [tuple(stats), tuple(stats) if self.one_sided else None]
        if self.spec.layout == "both_towers":
            terms = list(zip(*(stat.chunk(2) for stat in stats), strict=True))
        whole = [side.having(term) for side, term in zip(self.whole, terms, strict=True)]

        def sweep(n: int) -> Sweep:
            rows, term = self.own[n], terms[n]
            own_stats = term and tuple(stat[rows.start : rows.start + rows.count] for stat in term)
            return self._sweep(self.kind.term, rows.having(own_stats), whole[1 - n])

        if self.one_sided:
            pull = self.backend.pull(sweep(0), False)[0]
            views = (pull[:, 0::2], pull[:, 1::2]) if self.spec.layout == "views" else (pull, None)
            return [view if wanted else None for view, wanted in zip(views, sides, strict=True)]
        if all(sides) and not self.spec.own:
            return list(self.backend.pull(sweep(0), True))
        return [self.backend.pull(sweep(n), False)[0] if wanted else None for n, wanted in enumerate(sides)]
