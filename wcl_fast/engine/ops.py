"""The engine as PyTorch operators, which `torch.compile` calls without tracing into them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wcl_fast.engine.job import Inputs, Job, Spec, result_dtype
from wcl_fast.engine.reductions import REDUCTIONS

# The fields of `Inputs`, then those of `Spec`.
_ARGUMENTS = (
    "Tensor x1, Tensor? x2, Tensor? b1, Tensor? b2, Tensor? scale_tensor, Tensor? bias, Tensor? labels, "
    "str reduction, str layout, str backend, bool exact, bool bounded, float scale, float parameter, SymInt[] own"
)
_TENSORS = len(Inputs._fields)


def _unpack(arguments: Sequence[Any]) -> tuple[Inputs, Spec]:
    return Inputs(*arguments[:_TENSORS]), Spec(*arguments[_TENSORS:])


@torch.library.custom_op(
    "wcl_fast::reduce_pairs", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def forward_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return Job(*_unpack(arguments)).forward()


@forward_op.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, spec = _unpack(arguments)
    kind, directions = REDUCTIONS[spec.reduction], 2 if spec.layout == "both_towers" else 1
    anchors = (spec.own[1] if spec.own else inputs.x1.shape[0]) * (2 if spec.layout == "views" else 1)
    positive = inputs.x1.new_empty(anchors, dtype=result_dtype(inputs.x1))
    values, saved = directions * kind.values, directions * kind.saved[0 if spec.bounded else 1]
    return positive.new_empty(values, anchors), positive, positive.new_empty(saved, anchors)


@torch.library.custom_op(
    "wcl_fast::reduce_pairs_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor upstream_positive, Tensor saved, bool[] needs, {_ARGUMENTS}) -> Tensor[]",
)
def backward_op(upstream: Tensor, positive: Tensor, saved: Tensor, needs: list[bool], *arguments: Any) -> list[Any]:
    gradients = Job(*_unpack(arguments)).backward(upstream, positive, saved, needs)
    return [gradient for gradient, needed in zip(gradients, needs, strict=True) if needed]


@backward_op.register_fake
def _backward_shapes(
    upstream: Tensor, positive: Tensor, saved: Tensor, needs: list[bool], *arguments: Any
) -> list[Any]:
    inputs, spec = _unpack(arguments)
    embeddings = [
        x.new_empty(spec.own[2 * n + 1] if spec.own else x.shape[0], x.shape[1])
        for n, x in enumerate(inputs[:2])
        if x is not None and needs[n]
    ]
    return embeddings + [saved.new_empty(()) for needed in needs[2:] if needed]


def gradients(
    upstream: Tensor, positive: Tensor, saved: Tensor, needs: Sequence[bool], inputs: Sequence[Any], spec: Spec
) -> tuple[Tensor | None, ...]:
    """One gradient, or None, for each field of `Inputs`."""
    wanted = [needs[0], needs[1], needs[4], needs[5]]
    found = iter(backward_op(upstream, positive, saved, wanted, *inputs, *spec))
    x1, x2, scale, bias = (next(found) if needed else None for needed in wanted)
    return x1, x2, None, None, scale, bias, None


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.spec = Spec(*inputs[_TENSORS:])
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(output[2], *inputs[:_TENSORS])


def _differentiate(ctx: Any, upstream: Tensor, positive: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved, *inputs = ctx.saved_tensors
    found = gradients(upstream, positive, saved, ctx.needs_input_grad, inputs, ctx.spec)
    return *found, *[None] * (len(Spec._fields) - 1), [] if ctx.needs_input_grad[-1] == [] else None


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError('the fast back ends have no second derivative; use backend="reference"')


forward_op.register_autograd(_differentiate, setup_context=_keep)
backward_op.register_autograd(_refuse_second_derivative)


@torch.library.custom_op("wcl_fast::take_rows", mutates_args=())
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with a gradient that is summed in a fixed order, compiled or not."""
    return x.index_select(0, index)


@torch.library.custom_op("wcl_fast::add_rows", mutates_args=())
def _add_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    total = rows.new_zeros(count, rows.shape[1])
    # Each of these is the one that avoids atomics on its device.
    return total.index_add_(0, index, rows) if rows.is_cpu else total.index_put_((index,), rows, accumulate=True)


def _keep_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


take_rows.register_fake(lambda x, index: x.new_empty(index.shape[0], x.shape[1]))
_add_rows.register_fake(lambda rows, index, count: rows.new_empty(count, rows.shape[1]))
take_rows.register_autograd(
    lambda ctx, grad: (_add_rows(grad, *ctx.saved_tensors, ctx.count), None), setup_context=_keep_index
)
_add_rows.register_autograd(_refuse_second_derivative)
