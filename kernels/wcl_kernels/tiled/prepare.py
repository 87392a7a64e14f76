"""The first step: from the inputs to the operands and the `RowInfo` of the stats."""

import math
from typing import Any

import torch
from torch import Tensor

from wcl_kernels.backend import Operands
from wcl_kernels.lengths import lengths
from wcl_kernels.maths import LOG2E, Value
from wcl_kernels.problem import BySide, Inputs, Numbers, Problem, RowInfo


def _stacked(problem: Problem, first: Any, second: Tensor | None, negatives: Tensor | None) -> Tensor:
    """A new tensor with an entry for each row of the operands."""
    if problem.layout.views == 2 and second is not None:
        return torch.stack([first, second], 1).flatten(0, 1)
    return torch.cat([x for x in (first, second, negatives) if x is not None])


def _by_input(problem: Problem, stacked: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of the first input, and those of their partners in the second. With only one input, it is both."""
    if problem.layout.views == 2:
        return stacked[0::2], stacked[1::2]
    first, second = problem.sides.first.whole, problem.sides.second
    partners = second.whole[problem.first_samples] if second else first
    return stacked[: first.stop], stacked[partners.start : partners.stop]


def _operands(
    problem: Problem, embeddings: BySide, live: Tensor | None, gain: Value, normalize: bool
) -> tuple[Tensor, Tensor | None]:
    rows = _stacked(problem, *[x if x is None else x.to(problem.shapes.float_dtype) for x in embeddings])
    if live is not None:
        rows.masked_fill_(~live[:, None], 0)
    if not normalize:
        return rows.mul_(gain), None
    length = lengths(rows)
    return rows.div_(length / gain), length


def prepare(problem: Problem, inputs: Inputs, numbers: Numbers, gain_squared: Value) -> tuple[Operands, Tensor]:
    gain, extra = gain_squared**0.5, len(problem.sides.negatives.whole) if problem.sides.negatives else 0

    def for_each_row(samples: Tensor, negatives: Tensor | None = None) -> Tensor:
        negatives = samples.new_ones(extra) if negatives is None else negatives
        return _stacked(problem, samples[problem.first_samples], None if inputs.second is None else samples, negatives)

    def positives(matrix: Tensor) -> Tensor:
        return torch.linalg.vecdot(*_by_input(problem, matrix)).div_(gain_squared)

    live = None if inputs.mask is None else for_each_row(inputs.mask)
    main, length = _operands(problem, inputs.main(), live, gain, problem.request.normalize)
    stats = main.new_zeros(problem.stats_rows.end, problem.height)
    info, positive = RowInfo(*stats[: len(RowInfo._fields)].unbind()), positives(main)
    guide = ids = None
    if inputs.guide_first is not None:
        teacher = problem.loss.has_teacher
        guide_gain = (numbers.options.teacher_scale * LOG2E) ** 0.5 if teacher else gain
        guide, _ = _operands(problem, inputs.guides(), live, guide_gain, problem.request.normalize or not teacher)
        guide_positive = positives(guide)
        for place in _by_input(problem, info.guide_positive):
            place.copy_(guide_positive)
        positive.masked_fill_(guide_positive.isnan(), math.nan)
    if problem.has_copies or live is not None:
        info.live.copy_(live) if live is not None else info.live.fill_(1)
        info.copies.copy_(info.live)
    if inputs.weights is not None:
        weights = for_each_row(inputs.weights, inputs.negative_weights)
        checked = weights.where((weights >= 0) & weights.isfinite(), math.nan)
        info.copies.copy_(checked.masked_fill_(info.live == 0, 0))
        positive.masked_fill_(_by_input(problem, info.copies)[0].isnan(), math.nan)
    for place in _by_input(problem, info.positive):
        place.copy_(positive)
    if inputs.ids is not None:  # as their ranks, which a float holds exactly
        stacked = for_each_row(inputs.ids, inputs.negative_ids)
        ids = torch.searchsorted(stacked.sort().values, stacked)
        ids = ids.to(problem.shapes.float_dtype) if problem.height <= 2**24 else ids
    return Operands(main, guide, ids, length), stats
