"""The schedule as PyTorch operators, which `torch.compile` calls without tracing into them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast import schedule
from wcl_fast.distributed import Shards
from wcl_fast.schedule import Job
from wcl_fast.tracing import constant_when_compiled
from wcl_kernels import problem
from wcl_kernels.expression import Step
from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import BySide, Findings, Inputs, Layout, Numbers, Spec, Trained, padded


class Settings(NamedTuple):
    """The operators' arguments after the tensors of `Trained` and of `Inputs`."""

    option_tensors: Sequence[Tensor]
    choices: str  # JSON: see `_choices`
    numbers: Sequence[float]  # the scale, the bias, the options and the constants; 0 for one that is a tensor
    sample_counts: Sequence[int]  # of each rank; empty on one process
    negative_counts: Sequence[int]


_ARGUMENTS = ", ".join(
    [
        *(f"Tensor? own_{name}" for name in Trained._fields),
        *(f"Tensor? {name}" for name in Inputs._fields),
        "Tensor[] option_tensors, str choices, float[] numbers, SymInt[] sample_counts, SymInt[] negative_counts",
    ]
)
_TRAINED, _TENSORS = len(Trained._fields), len(Trained._fields) + len(Inputs._fields)


@constant_when_compiled
def _choices(*values: Any) -> str:
    return json.dumps(values)


def evaluate(job: Job, trained: Trained) -> Tensor:
    scale, bias, options, constants = job.numbers
    spec = job.spec._replace(layout=tuple(job.spec.layout), steps=tuple([tuple(step) for step in job.spec.steps]))  # type: ignore[arg-type, misc]
    group = (job.samples.group_name, job.samples.rank) if job.samples else ("", 0)
    tensor_options = tuple([isinstance(value, Tensor) for value in options])
    settings = Settings(
        option_tensors=[value for value in options if isinstance(value, Tensor)],
        choices=_choices(tuple(spec), tuple(job.wanted), tensor_options, *group),
        numbers=[0.0 if isinstance(value, Tensor) else value for value in (scale, bias, *options, *constants)],
        sample_counts=list(job.samples.counts) if job.samples else [],
        negative_counts=list(job.negatives.counts) if job.negatives else [],
    )
    return forward_op(*trained, *[x if x is None else x.detach() for x in job.inputs], *settings)[0]


def _unpack(arguments: Sequence[Any]) -> tuple[Job, Trained]:
    trained, inputs = Trained(*arguments[:_TRAINED]), Inputs(*arguments[_TRAINED:_TENSORS])
    settings = Settings(*arguments[_TENSORS:])
    fields, wanted, tensor_options, group_name, rank = json.loads(settings.choices)
    spec = Spec(*fields)
    spec = spec._replace(layout=Layout(*spec.layout), steps=tuple(Step(name, tuple(of)) for name, of in spec.steps))

    scale, bias, *rest = settings.numbers
    tensors = iter(settings.option_tensors)
    options = [next(tensors) if is_tensor else value for is_tensor, value in zip(tensor_options, rest, strict=False)]
    numbers = Numbers(
        scale if trained.scale is None else trained.scale,
        bias if trained.bias is None else trained.bias,
        LOSSES[spec.loss].options(*options),
        tuple(rest[len(options) :]),
    )
    samples, negatives = (
        Shards(group_name, rank, tuple(counts)) if counts else None
        for counts in (settings.sample_counts, settings.negative_counts)
    )
    return Job(spec, inputs, numbers, Trained(*wanted), samples, negatives), trained


@torch.library.custom_op("wcl_fast::loss", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def forward_op(*arguments: Any) -> list[Tensor]:
    """The loss, the stats, the scalars, and any pulls. The operands are made again for the backward pass."""
    job = schedule.read_numbers(_unpack(arguments)[0])
    loss, _, found = schedule.forward(schedule.plan_for(job), job.inputs, job.numbers)
    return [loss, found.stats, found.scalars, *(pull for pull in found.pulls if pull is not None)]


@forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    job, trained = _unpack(arguments)
    backend, layout, inputs = schedule.backend_module(job.spec.backend), job.spec.layout, job.inputs
    double = any(x is not None and x.dtype == torch.float64 for x in inputs)

    def empty(*shape: Any) -> Tensor:
        return inputs.first.new_empty(shape, dtype=torch.float64 if double else torch.float32)

    batch, width = inputs.first.shape
    sizes = problem.side_sizes(layout, batch, None if inputs.negatives is None else inputs.negatives.shape[0])
    heights = [None if size is None else padded(size, backend.ROW_PADDING) for size in sizes]
    anchors = layout.views * layout.directions * trained.first.shape[0]
    outputs = [
        empty(anchors) if job.spec.reduction == "none" else empty(),
        empty(problem.stats_rows(LOSSES[job.spec.loss]).end, sum(height for height in heights if height is not None)),
        empty(backend.scalars_size(job.spec)),
    ]
    if schedule.pulls_early(job):
        pulled = problem.pulled_sides(layout, job.wanted, inputs.negatives is not None)
        outputs += [
            empty(1, height, backend.padded_width(width)) for height, has in zip(heights, pulled, strict=True) if has
        ]
    return outputs


@torch.library.custom_op(
    "wcl_fast::loss_backward", mutates_args=(), schema=f"(Tensor upstream, Tensor[] kept, {_ARGUMENTS}) -> Tensor[]"
)
def backward_op(upstream: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    job, trained = _unpack(arguments)
    job = schedule.read_numbers(job)
    plan, (stats, scalars, *pulls) = schedule.plan_for(job), kept
    with plan.running():
        operands, _ = plan.prepare(job.inputs, job.numbers)
    by_side = BySide(*(pulls.pop(0) if pulls and side and side.pulled else None for side in plan.sides))
    gradients = schedule.backward(
        plan, trained, job.numbers, operands, Findings(stats, scalars, by_side), upstream, job.samples
    )
    return [gradient.contiguous() for gradient in gradients if gradient is not None]


@backward_op.register_fake
def _backward_shapes(upstream: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    job, trained = _unpack(arguments)
    return [x.new_empty(x.shape) for x, wanted in zip(trained, job.wanted, strict=True) if wanted]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings, kept = Settings(*inputs[_TENSORS:])._replace(option_tensors=()), output[1:]
    ctx.wanted, ctx.kept = _unpack(inputs)[0].wanted, len(kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept, *inputs[:_TENSORS], *Settings(*inputs[_TENSORS:]).option_tensors)


def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    kept, tensors, options = saved[: ctx.kept], saved[ctx.kept :][:_TENSORS], saved[ctx.kept :][_TENSORS:]
    found = iter(backward_op(upstream[0], list(kept), *tensors, *ctx.settings._replace(option_tensors=list(options))))
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[_TRAINED:]]
    return *(next(found) if wanted else None for wanted in ctx.wanted), *others


def refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError('the fast back ends have no second derivative; use backend="reference"')


forward_op.register_autograd(_differentiate, setup_context=_keep)
backward_op.register_autograd(refuse_second_derivative)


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
_add_rows.register_autograd(refuse_second_derivative)
