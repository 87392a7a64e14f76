"""A back end's steps as a differentiable function. An eager call takes one `autograd.Function` and no dispatcher."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from wcl_fast._call import backends, custom_ops
from wcl_fast._call.custom_ops import NO_FORWARD_MODE
from wcl_fast._call.distributed import Spread
from wcl_fast.profiling import nvtx_range
from wcl_kernels import backend as steps
from wcl_kernels.backend import Operands, Work
from wcl_kernels.problem import BySide, Inputs, Numbers, PerInput, Request, Shapes

_PLAIN = Tensor.__torch_dispatch__


def is_traced(values: Iterable[Any]) -> bool:
    """Whether something must see the loss as one operator.

    A compiler must, and so must a tensor that only stands for its data. Selective checkpointing would otherwise keep
    products that the torch back end goes on to overwrite.
    """
    if torch.compiler.is_compiling():
        return True
    for mode in _get_current_dispatch_mode_stack():
        if type(mode).__module__ == "torch.utils.checkpoint":
            return True
    return any(getattr(kind, "__torch_dispatch__", _PLAIN) is not _PLAIN for kind in set(map(type, values)))


def is_transformed() -> bool:
    """Whether forward-mode differentiation or one of `torch.func`'s transforms is under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def evaluate(
    request: Request, inputs: Inputs, numbers: Numbers, trained: PerInput, spread: Spread, shapes: Shapes | None
) -> Tensor:
    """The loss of all ranks' `inputs`, with a gradient for this rank's part of them, `trained`."""
    if is_traced((*inputs, *trained, *numbers.options)):
        return custom_ops.evaluate(request, inputs, numbers, trained, spread)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(NO_FORWARD_MODE)
    plan, numbers = backends.plan_for(request, shapes or backends.shapes_of(inputs, spread), numbers)
    return _Loss.apply((plan, inputs, numbers, spread), *trained)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *trained: Tensor | None) -> Tensor:
        ctx.plan, inputs, ctx.numbers, ctx.spread = call
        loss, work = steps.forward(ctx.plan, inputs, ctx.numbers, ctx.spread, nvtx_range)
        scheduled = [value for value in ctx.numbers.options if type(value) is not float]  # to notice a change
        ctx.save_for_backward(
            work.stats, work.scalars, work.cosines, *work.operands, *work.grad_accs, *trained, *scheduled
        )
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        custom_ops.refuse_batched(upstream)
        stats, scalars, cosines, main, guide, ids, lengths, of_first, of_second, of_negatives, *rest = ctx.saved_tensors
        operands, trained = Operands(main, guide, ids, lengths), PerInput(*rest[: len(PerInput._fields)])
        work = Work(operands, ctx.numbers, stats, scalars, BySide(of_first, of_second, of_negatives), cosines)
        arguments = (ctx.plan, work, trained, upstream, ctx.spread, nvtx_range)
        if not torch.is_grad_enabled():
            return None, *steps.backward(*arguments)
        return None, *_FirstDerivative.apply(arguments, upstream, *trained)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise RuntimeError(NO_FORWARD_MODE)


class _FirstDerivative(torch.autograd.Function):
    """Under `create_graph`, gradients that depend on the inputs and refuse to be differentiated."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *depends_on: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(steps.backward(*arguments))

    backward = staticmethod(custom_ops.refuse_second_derivative)
