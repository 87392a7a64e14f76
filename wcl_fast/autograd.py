"""The schedule as a differentiable function. An eager call takes one `autograd.Function` and no dispatcher."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from wcl_fast import operators, schedule
from wcl_fast.schedule import Job
from wcl_kernels.problem import BySide, Findings, Operands, Trained

_PLAIN = Tensor.__torch_dispatch__
NO_FORWARD_MODE = 'the fast back ends have no forward-mode derivative and no torch.func; use backend="reference"'


def is_traced(values: Iterable[Any]) -> bool:
    """Whether something must see the loss as one operator.

    A compiler must, and so must a tensor that only stands for its data. Selective checkpointing would otherwise keep
    products that the torch back end goes on to overwrite.
    """
    if torch.compiler.is_compiling():
        return True
    if any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack()):
        return True
    return any(isinstance(x, Tensor) and type(x).__torch_dispatch__ is not _PLAIN for x in values if x is not None)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or one of `torch.func`'s transforms is under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def evaluate(job: Job, trained: Trained) -> Tensor:
    """The loss, with a gradient for the tensors in `trained`: this rank's part of the job's inputs."""
    if is_traced((*job.inputs, *trained, *job.numbers.options)):
        return operators.evaluate(job, trained)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(NO_FORWARD_MODE)
    return _Loss.apply(job, *trained)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *trained: Tensor | None) -> Tensor:
        job = schedule.read_numbers(job)
        plan = schedule.plan_for(job)
        loss, operands, found = schedule.forward(plan, job.inputs, job.numbers)
        ctx.plan, ctx.numbers, ctx.shards = plan, job.numbers, job.samples
        learnt_options = [value for value in job.numbers.options if isinstance(value, Tensor)]  # to notice a change
        ctx.save_for_backward(*trained, *operands, found.stats, found.scalars, *found.pulls, *learnt_options)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)

        def take(kind: Any) -> Any:
            return kind(*[next(saved) for _ in kind._fields])

        trained, operands = take(Trained), take(Operands)
        found = Findings(stats=next(saved), scalars=next(saved), pulls=take(BySide))
        arguments = (ctx.plan, trained, ctx.numbers, operands, found, upstream, ctx.shards)
        if not torch.is_grad_enabled():
            return None, *schedule.backward(*arguments)
        return None, *_FirstDerivative.apply(arguments, upstream, *trained)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise RuntimeError(NO_FORWARD_MODE)


class _FirstDerivative(torch.autograd.Function):
    """Under `create_graph`, gradients that depend on the inputs and refuse to be differentiated."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *depends_on: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(schedule.backward(*arguments))

    backward = staticmethod(operators.refuse_second_derivative)
