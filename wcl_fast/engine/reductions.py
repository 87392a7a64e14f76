"""The row reductions: the sweeps that each makes, and the O(rows) arithmetic between them.

`forward` returns the values and what the backward pass needs, one vector of each per anchor.
`stats` turns upstream gradients into the vectors from which a sweep rebuilds ∂loss/∂logit.
In lists of stats the peaks come last, and are absent when the logits are bounded.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wcl_kernels.sweep import WEIGHT_EPSILON

if TYPE_CHECKING:
    from wcl_fast.engine.job import Job

LN2 = math.log(2)
# Bounded sums of squares exceed this unless they are empty. With it, a product of two of the
# weights' denominators, which share a reciprocal in the kernels, is still a normal float32.
_LEAST_SQUARES = 2.0**-84

Vectors = Sequence[Tensor]


def _log(total: Tensor, peaks: Vectors) -> Tensor:
    return torch.add(total.log(), peaks[0], alpha=LN2) if peaks else total.log()


def _nonzero(total: Tensor) -> Tensor:
    return total.clamp_min(1e-30)


class Reduction:
    term: str  # the pair function of the backward sweep
    values = 1
    saved = (1, 2)  # vectors kept when the logits are bounded, and when they are not
    exponential = True  # whether bounded logits have a faster path

    def steepness(self, parameter: float) -> float:
        """The largest multiple of the logit that is exponentiated."""
        return 1.0

    def parameter(self, job: "Job") -> float:
        """The number that the pair functions receive."""
        return job.spec.parameter

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        raise NotImplementedError

    def ceiling(self, job: "Job", upstream: Tensor, saved: Vectors) -> Tensor:
        """Per-anchor numbers whose largest magnitude bounds the coefficient of any pair."""
        return upstream

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        raise NotImplementedError

    def positive_gradient(self, upstream: Tensor, saved: Vectors, direct: Tensor) -> Tensor:
        """The positive logit's gradient: `direct`, plus whatever reaches it through the values."""
        return direct


class LogSumExp(Reduction):
    """log Σ_j e_ij."""

    term = "exp"

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        total, *peak = job.reduce("exp")
        return [_log(total, peak)], [total, *peak]

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        return [upstream[0] / saved[0], *saved[1:]]  # an empty sum's 0/0 meets only excluded pairs


class TiltedMean(Reduction):
    """log(Σ_j e_ij^(1+β) / Σ_j e_ij^β)."""

    term = "tilted"
    saved = (2, 4)

    def steepness(self, parameter: float) -> float:
        return 1 + parameter

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        steep, gentle, *peaks = job.reduce("tilted")
        value = _log(steep / _nonzero(gentle), [peaks[0] - peaks[1]] if peaks else [])
        return [value], [steep, gentle, *peaks]

    def ceiling(self, job: "Job", upstream: Tensor, saved: Vectors) -> Tensor:
        return upstream * (1 + job.spec.parameter)

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        beta = job.spec.parameter
        return [upstream[0] * (1 + beta) / saved[0], upstream[0] * -beta / saved[1], *saved[2:]]


class LabelledSums(Reduction):
    """log Σ e_ij over other labels, the same over the anchor's label, and the sum of logits over the latter."""

    term = "labelled"
    values = 3
    saved = (2, 4)

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        others, alike, logits, *peaks = job.reduce("labelled")
        values = [_log(others, peaks[:1]), _log(alike, peaks[1:2]), logits * LN2]
        return values, [others, alike, *peaks[:2]]

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        return [upstream[0] / saved[0], upstream[1] / saved[1], upstream[2], *saved[2:]]


class SimilarityWeighted(LogSumExp):
    """log Σ_j w_ij·e_ij, where the biased encoder's exponentials are f_ij.

    Multiplied through by ‖e_i‖, the weight is 1 + e / (e + f·‖e_i‖/‖f_i‖ + 1e-6·‖e_i‖).
    """

    term = "similarity_weighted"
    saved = (3, 5)

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        squares = job.reduce_stacked("similarity_norms")
        main, biased = squares[:2].clamp_min(_LEAST_SQUARES).sqrt_()
        peaks = [] if job.bounded else list(squares[2:] / 2)
        stats = [main / biased, main * WEIGHT_EPSILON, *peaks]
        (total,) = job.reduce(self.term, *stats)
        return [job.with_biased_nans(_log(total, peaks))], [total, *stats]


class DistanceWeighted(LogSumExp):
    """log Σ_j w_ij·e_ij, with distances as the difficulty scores."""

    term = "distance_weighted"
    saved = (3, 4)

    def parameter(self, job: "Job") -> float:
        return job.gain**2  # the dot product at distance 0

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        squares = job.reduce_stacked("distance_norms")
        inverse_norms = squares.clamp_min((0.5e-12 * job.gain**2) ** 2).rsqrt_()
        total, *peak = job.reduce(self.term, *inverse_norms)
        return [job.with_biased_nans(_log(total, peak))], [total, *inverse_norms, *peak]


class Softplus(Reduction):
    """Σ_j softplus(logit_ij + bias). With a bias, the sum of slopes is kept for its gradient."""

    term = "softplus"
    saved = (1, 1)
    exponential = False

    def __init__(self, forward_term: str) -> None:
        self.forward_term = forward_term

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        sums = job.reduce(self.forward_term)
        return sums[:1], sums[-1:]

    def ceiling(self, job: "Job", upstream: Tensor, saved: Vectors) -> Tensor:
        return upstream * saved[0].clamp(1e-25, 1)  # a slope is at most 1, and at most its softplus

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        return upstream


class Hinge(Reduction):
    """Σ_j max(s_ij − s_i+ + margin, 0)."""

    term = "hinge"
    saved = (2, 2)
    exponential = False

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        threshold = (job.positive - job.spec.parameter) * job.gain**2
        total, active = job.reduce("hinge", threshold)
        return [total / job.gain**2 + 0 * threshold], [active, threshold]

    def stats(self, job: "Job", upstream: Vectors, saved: Vectors) -> Vectors:
        return [upstream[0], saved[1]]

    def positive_gradient(self, upstream: Tensor, saved: Vectors, direct: Tensor) -> Tensor:
        return direct - upstream[0] * saved[0]


class SemiHard(Reduction):
    """The index of the semi-hard negative. It has no gradient."""

    saved = (1, 1)
    exponential = False

    def parameter(self, job: "Job") -> float:
        return job.gain**2

    def forward(self, job: "Job") -> tuple[Vectors, Vectors]:
        index, key = job.reduce("semi_hard", job.positive * job.gain**2)
        return [index], [key]


REDUCTIONS: dict[str, Reduction] = {
    "log_sum_exp": LogSumExp(),
    "tilted_mean": TiltedMean(),
    "labelled_sums": LabelledSums(),
    "similarity_weighted": SimilarityWeighted(),
    "distance_weighted": DistanceWeighted(),
    "softplus": Softplus("softplus"),
    "biased_softplus": Softplus("biased_softplus"),
    "hinge": Hinge(),
    "semi_hard": SemiHard(),
}
