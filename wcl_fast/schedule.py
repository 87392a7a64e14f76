"""A loss's forward and backward pass as lists of steps, which either fast back end carries out.

Across ranks, each works out its own anchors and the gradients of its own rows. The backward pass gathers a few
numbers per anchor, from which a rank rebuilds what every other rank's loss owes to its rows. No gradient is sent.
"""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast.distributed import Shards
from wcl_fast.profiling import nvtx_range
from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import (
    COEFFICIENT_RANGE,
    LEAST_CEILING,
    Derivatives,
    Findings,
    Inputs,
    Numbers,
    Operands,
    Request,
    Share,
    Spec,
    Trained,
)

# With 1/t between these limits, exponentials, their squares and their sums all fit in float32,
# and operands scaled by √(log₂e / t) stay clear of float16's subnormals.
BOUNDED_SCALES = (0.1, 1 / 0.035)
STEEP_FROM = 5.0

_BACKENDS = {"torch": "wcl_fast.tiled.plan", "triton": "wcl_kernels.plan"}


class Job(NamedTuple):
    """One evaluation of a loss. With shards, the reduction is "none"."""

    spec: Spec
    inputs: Inputs
    numbers: Numbers
    wanted: Trained
    samples: Shards | None
    negatives: Shards | None  # None also if each rank has its own


@functools.cache
def backend_module(name: str) -> Any:
    """Imported when first used, so that the torch back end never loads Triton."""
    return importlib.import_module(_BACKENDS[name])


def _scale(spec: Spec, numbers: Numbers) -> float | None:
    """None if the host does not know it."""
    if isinstance(numbers.scale, Tensor):
        return None
    return 1 / numbers.scale if spec.inverted and numbers.scale else numbers.scale


def pulls_early(job: Job) -> bool:
    """Under "mean" or "sum", the upstream gradient is one factor, so the pulls need not wait for it."""
    if job.spec.reduction == "none" or not any(job.wanted):
        return False
    scale, (batch, width) = _scale(job.spec, job.numbers), job.inputs.first.shape
    steep, weighted = scale is None or scale > STEEP_FROM, job.inputs.weights is not None
    return bool(backend_module(job.spec.backend).can_pull_early(job.spec, batch, width, steep, weighted))


def _is_bounded(job: Job, scale: float | None) -> bool:
    """Weights and rows that are not normalised widen the range of the sums, so those track their peaks."""
    spec, loss, (low, high) = job.spec, LOSSES[job.spec.loss], BOUNDED_SCALES
    if scale is None or not loss.exponential or not spec.normalize or spec.steps or job.inputs.weights is not None:
        return False
    steepness = loss.steepness(job.numbers.options)
    return not isinstance(steepness, Tensor) and low <= scale and scale * steepness <= high


def read_numbers(job: Job) -> Job:
    """On a CPU, the torch back end looks at a learnt number, and so can take the faster path of a known one."""
    if job.spec.backend != "torch" or not job.inputs.first.is_cpu:
        return job
    scale, bias, options, constants = job.numbers
    return job._replace(numbers=Numbers(float(scale), float(bias), type(options)(*map(float, options)), constants))


def plan_for(job: Job) -> Any:
    inputs, numbers, scale = job.inputs, job.numbers, _scale(job.spec, job.numbers)
    batch, width = inputs.first.shape

    def share(shards: Shards | None, total: int) -> Share:
        return Share(0, total, total) if shards is None else Share(shards.start, shards.size, total)

    request = Request(
        spec=job.spec,
        device=inputs.first.device,
        dtypes=tuple([getattr(x, "dtype", None) for x in (*inputs, numbers.scale, numbers.bias, *numbers.options)]),
        samples=share(job.samples, batch),
        negatives=None if inputs.negatives is None else share(job.negatives, len(inputs.negatives)),
        pooled=job.samples is None or job.negatives is not None,
        sharded=job.samples is not None,
        width=width,
        guide_width=0 if inputs.guide_first is None else inputs.guide_first.shape[1],
        bounded=_is_bounded(job, scale),
        steep=scale is None or scale > STEEP_FROM,
        wanted=job.wanted,
        early=pulls_early(job),
    )
    return backend_module(job.spec.backend).plan_for(request)


def forward(plan: Any, inputs: Inputs, numbers: Numbers) -> tuple[Tensor, Operands, Findings]:
    with plan.running():
        with nvtx_range("prepare"):
            operands, found = plan.prepare(inputs, numbers)
        loss, found = plan.score(operands, found, numbers, nvtx_range)
    return loss, operands, found


def backward(
    plan: Any,
    trained: Trained,
    numbers: Numbers,
    operands: Operands,
    found: Findings,
    upstream: Tensor,
    shards: Shards | None,
) -> Trained:
    with plan.running():
        if plan.spec.reduction == "none":
            stats, upstream = _weighed(plan, found.stats, upstream, shards)
            found = found._replace(stats=stats)
        if not plan.request.early:
            with nvtx_range(f"backward {plan.loss.sums.name}"):
                found = found._replace(pulls=plan.pull(operands, found, numbers))
        with nvtx_range("finish"):
            return plan.finish(trained, operands, found, numbers, upstream)


def _weighed(plan: Any, stats: Tensor, upstream: Tensor, shards: Shards | None) -> tuple[Tensor, Tensor]:
    """The stats of all ranks' anchors with their upstream gradients multiplied in, and the factor left over."""
    stats, views, first_row = stats.clone(), plan.layout.views, plan.stats_rows.derivatives
    by_side = upstream.reshape(len(plan.anchor_sides), views, plan.request.samples.size)
    for side, by_view in zip(plan.anchor_sides, by_side, strict=True):
        own = stats[:, side.own.start : side.own.stop]
        own[first_row:] *= by_view.T.flatten()
        if shards is not None:
            stats[:, side.whole.start : side.whole.stop] = shards.repeated(views).gather(own.T).T
    ceilings = Derivatives(*stats[first_row : plan.stats_rows.slopes]).ceiling
    unit = torch.linalg.vector_norm(ceilings, torch.inf).clamp_min_(LEAST_CEILING).div_(COEFFICIENT_RANGE)
    stats[first_row:] /= unit
    return stats, unit
