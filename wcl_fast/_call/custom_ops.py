"""A back end's steps as PyTorch operators, which `torch.compile` calls without tracing into them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import backends
from wcl_fast._call.distributed import Shards, Spread
from wcl_fast._call.dynamo import constant_when_compiled
from wcl_fast.profiling import nvtx_range
from wcl_kernels import backend as steps
from wcl_kernels import problem, targets
from wcl_kernels.expression import Step
from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import BySide, Inputs, Layout, Numbers, PerInput, Request, padded

NO_FORWARD_MODE = (
    'the fast back ends have no forward-mode derivative, batched gradients or torch.func; use backend="reference"'
)


class Settings(NamedTuple):
    """The operators' arguments after the tensors of `PerInput` and of `Inputs`."""

    option_tensors: Sequence[Tensor]
    choices: str  # JSON: see `_choices`
    numbers: Sequence[float]  # the scale, the bias, the options and the constants; 0 for one that is a tensor
    sample_counts: Sequence[int]  # of each rank; empty on one process
    negative_counts: Sequence[int]
    workspace: int | None


_ARGUMENTS = ", ".join(
    [
        *(f"Tensor? own_{name}" for name in PerInput._fields),
        *(f"Tensor? {name}" for name in Inputs._fields),
        "Tensor[] option_tensors, str choices, float[] numbers, SymInt[] sample_counts, SymInt[] negative_counts",
        "SymInt? workspace",
    ]
)
_TRAINED, _TENSORS = len(PerInput._fields), len(PerInput._fields) + len(Inputs._fields)


@constant_when_compiled
def _choices(*values: Any) -> str:
    return json.dumps(values)


def evaluate(request: Request, inputs: Inputs, numbers: Numbers, trained: PerInput, spread: Spread) -> Tensor:
    (scale, bias, options, constants), (samples, negatives) = numbers, spread
    as_tuples: Any = {"layout": tuple(request.layout), "wanted": tuple(request.wanted), "workspace": None}
    plain = request._replace(**as_tuples, steps=tuple([tuple(step) for step in request.steps]))  # type: ignore[misc]
    group = (samples.group_name, samples.rank) if samples else ("", 0)
    tensor_options = tuple([isinstance(value, Tensor) for value in options])
    settings = Settings(
        option_tensors=[value for value in options if isinstance(value, Tensor)],
        choices=_choices(tuple(plain), tensor_options, *group),
        numbers=[0.0 if isinstance(value, Tensor) else value for value in (scale, bias, *options, *constants)],
        sample_counts=list(samples.counts) if samples else [],
        negative_counts=list(negatives.counts) if negatives else [],
        workspace=request.workspace,
    )
    return forward_op(*trained, *[x if x is None else x.detach() for x in inputs], *settings)[0]


def _unpack(arguments: Sequence[Any]) -> tuple[Request, Inputs, Numbers, PerInput, Spread]:
    trained, inputs = PerInput(*arguments[:_TRAINED]), Inputs(*arguments[_TRAINED:_TENSORS])
    settings = Settings(*arguments[_TENSORS:])
    fields, tensor_options, group_name, rank = json.loads(settings.choices)
    request = Request(*fields)._replace(workspace=settings.workspace)
    weight = tuple(Step(name, tuple(operands)) for name, operands in request.steps)
    request = request._replace(layout=Layout(*request.layout), wanted=PerInput(*request.wanted), steps=weight)

    scale, bias, *rest = settings.numbers
    tensors = iter(settings.option_tensors)
    options = [next(tensors) if is_tensor else value for is_tensor, value in zip(tensor_options, rest, strict=False)]
    numbers = Numbers(
        scale if trained.scale is None else trained.scale,
        bias if trained.bias is None else trained.bias,
        LOSSES[request.loss].options(*options),
        tuple(rest[len(options) :]),
    )
    samples, negatives = (
        Shards(group_name, rank, tuple(counts)) if counts else None
        for counts in (settings.sample_counts, settings.negative_counts)
    )
    return request, inputs, numbers, trained, Spread(samples, negatives)


@torch.library.custom_op("wcl_fast::loss", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def forward_op(*arguments: Any) -> list[Tensor]:
    """The loss, the stats, the scalars, and any grad_accs or kept cosines. The operands are made again later."""
    request, inputs, numbers, _, spread = _unpack(arguments)
    plan, numbers = backends.plan_for(request, backends.shapes_of(inputs, spread), numbers)
    loss, work = steps.forward(plan, inputs, numbers, spread, nvtx_range)
    return [loss, work.stats, work.scalars, *(x for x in (*work.grad_accs, work.cosines) if x is not None)]


@forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    request, inputs, numbers, trained, spread = _unpack(arguments)
    chosen, layout, shapes = backends.backend_named(request.backend), request.layout, backends.shapes_of(inputs, spread)

    def empty(*shape: Any) -> Tensor:
        return inputs.first.new_empty(shape, dtype=shapes.float_dtype)

    sizes, regime = problem.side_sizes(request, shapes), problem.regime_of(request, shapes, numbers)
    heights = [None if size is None else padded(size, chosen.ROW_PADDING) for size in sizes]
    anchors = layout.views * layout.directions * trained.first.shape[0]
    outputs = [
        empty(anchors) if request.reduction == "none" else empty(),
        empty(problem.stats_rows(request, shapes).end, sum(height for height in heights if height is not None)),
        empty(chosen.scalars_size(request)),
    ]
    if chosen.is_early(request, shapes, regime):
        needed = problem.sides_needing_grad(layout, request.wanted, inputs.negatives is not None)
        outputs += [
            empty(1, n, chosen.padded_width(shapes.width)) for n, has in zip(heights, needed, strict=True) if has
        ]
    cosines = chosen.new_cosines(request, shapes, regime)
    return outputs if cosines is None else [*outputs, cosines]


@torch.library.custom_op(
    "wcl_fast::loss_backward", mutates_args=(), schema=f"(Tensor upstream, Tensor[] kept, {_ARGUMENTS}) -> Tensor[]"
)
def backward_op(upstream: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    request, inputs, numbers, trained, spread = _unpack(arguments)
    plan, numbers = backends.plan_for(request, backends.shapes_of(inputs, spread), numbers)
    with plan.running():
        work = plan.prepare(inputs, numbers)
    work.stats, work.scalars, *made = kept
    if plan.problem.early:
        work.grad_accs = BySide(*(made.pop(0) if side and side.needs_grad else None for side in plan.problem.sides))
    elif made:
        (work.cosines,) = made
    gradients = steps.backward(plan, work, trained, upstream, spread, nvtx_range)
    return [gradient.contiguous() for gradient in gradients if gradient is not None]


@backward_op.register_fake
def _backward_shapes(upstream: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    request, _, _, trained, _ = _unpack(arguments)
    return [x.new_empty(x.shape) for x, wanted in zip(trained, request.wanted, strict=True) if wanted]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings, kept = Settings(*inputs[_TENSORS:])._replace(option_tensors=()), output[1:]
    ctx.wanted, ctx.kept = _unpack(inputs)[0].wanted, len(kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept, *inputs[:_TENSORS], *Settings(*inputs[_TENSORS:]).option_tensors)


def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    refuse_batched(upstream[0])
    saved = ctx.saved_tensors
    kept, tensors, options = saved[: ctx.kept], saved[ctx.kept :][:_TENSORS], saved[ctx.kept :][_TENSORS:]
    found = iter(backward_op(upstream[0], list(kept), *tensors, *ctx.settings._replace(option_tensors=list(options))))
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[_TRAINED:]]
    return *(next(found) if wanted else None for wanted in ctx.wanted), *others


def is_batched(upstream: Tensor) -> bool:
    """`is_grads_batched` hides a dimension in the upstream gradient, which the back ends would not see."""
    return torch._C._functorch.is_legacy_batchedtensor(upstream) or torch._C._functorch.is_batchedtensor(upstream)


def refuse_batched(upstream: Tensor) -> None:
    if is_batched(upstream):
        raise RuntimeError(NO_FORWARD_MODE)


def refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError('the fast back ends have no second derivative; use backend="reference"')


forward_op.register_autograd(_differentiate, setup_context=_keep)
backward_op.register_autograd(refuse_second_derivative)


@torch.library.custom_op("wcl_fast::take_rows", mutates_args=())
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with a gradient that is summed in a fixed order, compiled or not."""
    return x.index_select(0, index)


@torch.library.custom_op("wcl_fast::sum_rows", mutates_args=())
def sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """The sum of the `rows` that have each `index` up to `count`, in a fixed order."""
    return targets.add_rows(rows.new_zeros(count, rows.shape[1]), index, rows)


def _keep_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


take_rows.register_fake(lambda x, index: x.new_empty(index.shape[0], x.shape[1]))
sum_rows.register_fake(lambda rows, index, count: rows.new_empty(count, rows.shape[1]))
take_rows.register_autograd(
    lambda ctx, grad: (sum_rows(grad, *ctx.saved_tensors, ctx.count), None), setup_context=_keep_index
)
sum_rows.register_autograd(
    lambda ctx, grad: (take_rows(grad, *ctx.saved_tensors), None, None), setup_context=_keep_index
)
