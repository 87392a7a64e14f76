"""Calls in which each anchor's positive is one of the candidates, its *target*, and a candidate may have a bias.

The sweeps leave the target out, so that its logit stays in float32 as any positive's does. Its share of the
candidates' gradient then joins their grad_acc before that is rounded to the input's dtype.
"""

import torch
from torch import Tensor

from wcl_kernels.problem import Derivatives, Inputs, Problem, Target


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`total[index] += rows`, in a fixed order. Each of these is the one that avoids atomics on its device."""
    return total.index_add_(0, index, rows) if rows.is_cpu else total.index_put_((index,), rows, accumulate=True)


def _records(problem: Problem, stats: Tensor, rows: range) -> Target:
    return Target(*stats[problem.stats_rows.values : problem.stats_rows.row_max, rows.start : rows.stop])


def store_targets(problem: Problem, inputs: Inputs, stats: Tensor) -> None:
    assert inputs.target is not None
    anchor, candidate = (
        _records(problem, stats, side.whole) for side in (problem.sides.first, problem.sides.negatives)
    )
    anchor.place.copy_(inputs.target)
    candidate.place.copy_(torch.arange(len(candidate.place), device=stats.device))
    if (bias := inputs.candidate_bias) is not None:
        candidate.bias.copy_(bias)
        anchor.bias.copy_(bias[inputs.target] if inputs.mask is None else bias[inputs.target].where(inputs.mask, 0))


def add_to_targets(problem: Problem, stats: Tensor, total: Tensor, rows: Tensor | float) -> None:
    """To each target's row of `total`, add its anchor's of `rows` times the derivative by the target's logit."""
    anchors, first_row = problem.sides.first.whole, problem.stats_rows.derivatives
    by_positive = Derivatives(*stats[first_row : problem.stats_rows.slopes, : len(anchors), None]).by_positive
    add_rows(total, _records(problem, stats, anchors).place.long(), by_positive * rows)
