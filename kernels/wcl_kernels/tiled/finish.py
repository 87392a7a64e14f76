"""The last step of the backward pass: from the grad_accs to the gradients of the inputs, the scale and the bias."""

from typing import NamedTuple

import torch
from torch import Tensor

from wcl_kernels.problem import BySide, Derivatives, PerInput
from wcl_kernels.tiled.tile import Context


class _Input(NamedTuple):
    """This rank's rows of one input."""

    operands: Tensor
    lengths: Tensor | None  # None if the rows were not normalised
    grad_acc: Tensor | None


class _Gradient(NamedTuple):
    rows: Tensor
    along: Tensor  # each row's part of the scale's gradient


def _inputs(context: Context, grad_accs: BySide) -> BySide:
    sides, views, operands = context.problem.sides, context.problem.layout.views, context.operands

    def rows_of(name: str, view: int = 0, step: int = 1) -> _Input | None:
        side, grad_acc = getattr(sides, name), getattr(grad_accs, name)
        if side is None:
            return None
        rows = slice(side.home.start + view, side.home.stop, step)
        lengths = None if operands.lengths is None else operands.lengths[rows]
        return _Input(operands.main[rows], lengths, None if grad_acc is None else grad_acc[0, view::step])

    second = rows_of("first", 1, views) if views == 2 else rows_of("second")
    return BySide(rows_of("first", 0, views), second, rows_of("negatives"))


def _derivatives_by_sample(context: Context) -> Derivatives:
    """As columns, summed over a sample's anchors."""
    problem = context.problem
    stats, sides = context.stats[problem.stats_rows.derivatives : problem.stats_rows.slopes, :, None], problem.sides
    found = stats[:, sides.first.own.start : sides.first.own.stop]
    if problem.layout.views == 2:
        found = found[:, 0::2] + found[:, 1::2]
    elif problem.layout.directions == 2:
        found = found + stats[:, sides.second.home.start : sides.second.home.stop]
    return Derivatives(*found.unbind())


def finish(context: Context, grad_accs: BySide, trained: PerInput, factor: Tensor) -> PerInput:
    """`factor` is the upstream gradient, times the mean's share."""
    problem, scale, gain_squared = context.problem, context.numbers.scale, context.gain_squared
    derivatives = _derivatives_by_sample(context)
    if problem.request.one_rectangle:  # the candidates' grad_accs have their factors already
        grad_accs = grad_accs._replace(first=None if grad_accs.first is None else grad_accs.first * factor)
        derivatives, factor = Derivatives(*(x * factor for x in derivatives)), torch.ones_like(factor)
    wanted, inputs = problem.request.wanted, _inputs(context, grad_accs)
    to_gradient = factor * (scale / gain_squared**0.5)

    def through_normalisation(total: Tensor, rows: _Input) -> _Gradient:
        """`total` is Σ_j ∂loss/∂logit_ij · operand_j, and is used up."""
        along = (total * rows.operands).sum(1, keepdim=True).div_(gain_squared)
        if rows.lengths is None:
            return _Gradient(total.mul_(to_gradient), along)
        return _Gradient(total.addcmul_(rows.operands, along, value=-1).mul_(to_gradient / rows.lengths), along)

    def with_positives(rows: _Input | None, partner: _Input, is_wanted: bool) -> _Gradient | None:
        if rows is None or (rows.grad_acc is None and not is_wanted):
            return None
        if rows.grad_acc is None:
            return through_normalisation(partner.operands * derivatives.by_positive, rows)
        return through_normalisation(rows.grad_acc.addcmul(partner.operands, derivatives.by_positive), rows)

    found = BySide(
        first=with_positives(inputs.first, inputs.second or inputs.first, wanted.first),
        second=with_positives(inputs.second, inputs.first, wanted.second),
        negatives=through_normalisation(inputs.negatives.grad_acc.clone(), inputs.negatives)
        if wanted.negatives
        else None,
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
            along = (found.second if inputs.first.grad_acc is None else found.first).along
        chain = -scale * scale if problem.request.inverted else 1.0
        by_scale = _like((along + derivatives.by_scale).sum() * (factor * chain), trained.scale)
    if wanted.bias:
        by_bias = _like(derivatives.by_bias.sum() * factor, trained.bias)
    return PerInput(**gradients, scale=by_scale, bias=by_bias, candidate_bias=None)


def _like(gradient: Tensor, number: Tensor) -> Tensor:
    return gradient.to(number.dtype).view_as(number)
