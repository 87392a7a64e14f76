"""The last step of the backward pass: from the pulls to the gradients of the inputs, the scale and the bias."""

from typing import NamedTuple

from torch import Tensor

from wcl_fast.tiled.tile import Work
from wcl_kernels.problem import BySide, Derivatives, Trained


class _Input(NamedTuple):
    """This rank's rows of one input."""

    operands: Tensor
    lengths: Tensor | None  # None if the rows were not normalised
    pull: Tensor | None


class _Gradient(NamedTuple):
    rows: Tensor
    along: Tensor  # each row's part of the scale's gradient


def _inputs(work: Work, pulls: BySide) -> BySide:
    sides, views, operands = work.problem.sides, work.problem.layout.views, work.operands

    def rows_of(name: str, view: int = 0, step: int = 1) -> _Input | None:
        side, pull = getattr(sides, name), getattr(pulls, name)
        if side is None:
            return None
        rows = slice(side.own.start + view, side.own.stop, step)
        lengths = None if operands.lengths is None else operands.lengths[rows]
        return _Input(operands.main[rows], lengths, None if pull is None else pull[0, view::step])

    second = rows_of("first", 1, views) if views == 2 else rows_of("second")
    return BySide(rows_of("first", 0, views), second, rows_of("negatives"))


def _derivatives_by_sample(work: Work) -> Derivatives:
    """As columns, summed over a sample's anchors."""
    problem = work.problem
    stats, sides = work.stats[problem.stats_rows.derivatives : problem.stats_rows.slopes, :, None], problem.sides
    found = stats[:, sides.first.own.start : sides.first.own.stop]
    if problem.layout.views == 2:
        found = found[:, 0::2] + found[:, 1::2]
    elif problem.layout.directions == 2:
        found = found + stats[:, sides.second.own.start : sides.second.own.stop]
    return Derivatives(*found.unbind())


def finish(work: Work, pulls: BySide, trained: Trained, factor: Tensor) -> Trained:
    """`factor` is the upstream gradient, times the mean's share."""
    problem, scale, gain_squared = work.problem, work.numbers.scale, work.gain_squared
    wanted, inputs, derivatives = problem.request.wanted, _inputs(work, pulls), _derivatives_by_sample(work)
    to_gradient = factor * (scale / gain_squared**0.5)

    def through_normalisation(total: Tensor, rows: _Input) -> _Gradient:
        """`total` is Σ_j ∂loss/∂logit_ij · operand_j, and is used up."""
        along = (total * rows.operands).sum(1, keepdim=True).div_(gain_squared)
        if rows.lengths is None:
            return _Gradient(total.mul_(to_gradient), along)
        return _Gradient(total.addcmul_(rows.operands, along, value=-1).mul_(to_gradient / rows.lengths), along)

    def with_positives(rows: _Input | None, partner: _Input, is_wanted: bool) -> _Gradient | None:
        if rows is None or (rows.pull is None and not is_wanted):
            return None
        if rows.pull is None:
            return through_normalisation(partner.operands * derivatives.by_positive, rows)
        return through_normalisation(rows.pull.addcmul(partner.operands, derivatives.by_positive), rows)

    found = BySide(
        first=with_positives(inputs.first, inputs.second or inputs.first, wanted.first),
        second=with_positives(inputs.second, inputs.first, wanted.second),
        negatives=through_normalisation(inputs.negatives.pull.clone(), inputs.negatives) if wanted.negatives else None,
    )
    gradients = {
        name: getattr(found, name).rows.to(getattr(trained, name).dtype) if getattr(wanted, name) else None
        for name in BySide._fields
    }

    by_scale = by_bias = None
    if wanted.scale:
        if problem.layout.symmetric:  # both rows of a pair have counted it
            along = (found.first.along + found.second.along if found.second else found.first.along) / 2
        else:
            along = (found.second if inputs.first.pull is None else found.first).along
        chain = -scale * scale if problem.spec.inverted else 1.0
        by_scale = _like((along + derivatives.by_scale).sum() * (factor * chain), trained.scale)
    if wanted.bias:
        by_bias = _like(derivatives.by_bias.sum() * factor, trained.bias)
    return Trained(**gradients, scale=by_scale, bias=by_bias)


def _like(gradient: Tensor, number: Tensor) -> Tensor:
    return gradient.to(number.dtype).view_as(number)
