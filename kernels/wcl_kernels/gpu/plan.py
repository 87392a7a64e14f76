"""The Triton back end's side of `wcl_kernels.backend`: a call's launches, worked out once, and their buffers."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.backend import Losses, Operands, Work
from wcl_kernels.gpu import backward, epilogue, finish, merge, passes, prepare
from wcl_kernels.gpu.device import records
from wcl_kernels.gpu.host import runtime, tiling
from wcl_kernels.gpu.host.launch import aligned
from wcl_kernels.gpu.host.products import add_to_grad_accs
from wcl_kernels.gpu.host.variants import accumulator_variant
from wcl_kernels.maths import LOSSES, Pass
from wcl_kernels.problem import BySide, Inputs, Numbers, PerInput, Regime, Request, Shapes

ROW_PADDING = tiles.ROW_PADDING
padded_width, is_early = tiles.padded_width, tiling.is_early


def scalars_size(request: Request) -> int:
    return int(records.OPTIONS.value) + len(LOSSES[request.loss].options._fields)


def plan_for(request: Request, shapes: Shapes, regime: Regime) -> "Plan":
    with runtime.on_device(shapes.device):
        return _cached_plan(request, shapes, regime, runtime.current_device(), tiles.tuning)


@functools.lru_cache(256)
def _cached_plan(request: Request, shapes: Shapes, regime: Regime, device: Any, tuning: tiles.Tuning) -> "Plan":
    return Plan(tiling.Tiling(request, shapes, regime))


class Plan:
    def __init__(self, problem: tiling.Tiling) -> None:
        self.problem, loss = problem, problem.loss
        self.floats = functools.partial(torch.empty, dtype=torch.float32, device=problem.shapes.device)
        self.float16s = functools.partial(torch.empty, dtype=torch.float16, device=problem.shapes.device)
        self.scalars_size = scalars_size(problem.request)
        self.prepare_launch = prepare.plan_prepare(problem)

        self.passes: dict[Pass, passes.PassPlan] = {}
        self.norms_launch, earlier_slots = None, 0
        if loss.first_pass:
            first = self.passes[loss.first_pass] = passes.plan_pass(problem, loss.first_pass, 0)
            if problem.triangle:
                self.norms_launch = merge.plan_norms(problem, first.slots)
            else:
                earlier_slots = first.slots.size
        last = self.passes[loss.sums] = passes.plan_pass(problem, loss.sums, earlier_slots)
        self.fields = {each: accumulator_variant(problem, each).fields for each in loss.passes}

        self.epilogue_launch = epilogue.plan_epilogue(problem, last.slots, last.second_slots)
        self.backward_plan = backward.plan_backward(problem)
        self.finish_launch = finish.plan_finish(problem, self.backward_plan.grad_acc_shapes)

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return runtime.on_device(self.problem.shapes.device)

    def new_grad_accs(self) -> BySide:
        make = torch.zeros if self.backward_plan.zeroed else torch.empty
        shapes, device = self.backward_plan.grad_acc_shapes, self.problem.shapes.device
        return BySide(*[shape and make(*shape, dtype=torch.float32, device=device) for shape in shapes])

    def prepare(self, inputs: Inputs, numbers: Numbers) -> Work:
        problem, height, halves = self.problem, self.problem.height, 1 + self.problem.exact
        main = self.float16s(height, halves * problem.width)
        guide = self.float16s(height, halves * problem.guide_width) if problem.guide_width else None
        ids = None if inputs.ids is None else self.floats(height, dtype=torch.int64)
        stats, scalars = self.floats(problem.stats_rows.end, height), self.floats(self.scalars_size)
        scale, bias, *options = aligned(numbers.scale, numbers.bias, *numbers.options)
        largest = None if problem.request.normalize else _largest_elements(inputs)
        self.prepare_launch(
            Inputs(*aligned(*inputs)), scale, bias, tuple(options), largest, main, guide, ids, stats, scalars
        )
        return Work(Operands(main, guide, ids, None), numbers, stats, scalars)

    def groups(self, work: Work) -> list["AllAnchors"]:
        return [AllAnchors(self, work)]

    def reduce(self, work: Work, losses: list[Losses]) -> Tensor:
        return losses[0].values  # the epilogue's kernel has reduced them

    def backward(self, work: Work) -> None:
        common, work.grad_accs = _sweep_tensors(work), self.new_grad_accs()
        for side, launch in self.backward_plan.on_chip:
            launch(*common, getattr(work.grad_accs, side))
        if self.backward_plan.stored:
            buffer = self.float16s(*self.backward_plan.buffer_shape)
            for block, launch in self.backward_plan.stored:
                launch(*common, buffer)
                add_to_grad_accs(block, buffer, work.operands.main, work.grad_accs)

    def finish(self, work: Work, trained: PerInput, upstream: Tensor) -> PerInput:
        wanted = self.problem.request.wanted
        gradients = PerInput(*[_contiguous_like(x) if want else None for x, want in zip(trained, wanted, strict=True)])
        partials = self.floats(finish.PARTIALS, self.finish_launch.grid[0]) if wanted.scale or wanted.bias else None
        upstream, *embeddings = aligned(upstream, trained.first, trained.second, trained.negatives)
        self.finish_launch(BySide(*embeddings), work.grad_accs, gradients, work.stats, work.scalars, upstream, partials)
        return gradients


class AllAnchors:
    def __init__(self, plan: Plan, work: Work) -> None:
        self.plan, self.work = plan, work
        self.accumulators: Tensor | None = None  # of the latest pass, until a kernel has merged them

    def forward(self, sweep_pass: Pass) -> None:
        plan, work, planned = self.plan, self.work, self.plan.passes[sweep_pass]
        common, earlier, buffer = _sweep_tensors(work), self.accumulators, None
        self.accumulators = plan.floats(planned.allocated, plan.problem.slot_height, plan.fields[sweep_pass])
        if planned.buffer_shape:
            work.grad_accs, buffer = plan.new_grad_accs(), plan.float16s(*planned.buffer_shape)
        for band in planned.bands:
            band.launch(*common, earlier, self.accumulators, buffer)
            if band.fold:
                band.fold(self.accumulators, work.scalars)
            if band.block and buffer is not None:
                add_to_grad_accs(band.block, buffer, work.operands.main, work.grad_accs)
        if plan.norms_launch and sweep_pass is plan.problem.loss.first_pass:
            plan.norms_launch(self.accumulators, work.stats, work.scalars)
            self.accumulators = None

    def epilogue(self) -> Losses:
        plan, (blocks, directions, _) = self.plan, self.plan.epilogue_launch.grid
        if plan.problem.request.reduction == "none":
            partials, out = None, plan.floats(directions * len(plan.problem.sides.first.own))
        else:
            partials, out = plan.floats(epilogue.PARTIALS, directions, blocks), plan.floats(())
        plan.epilogue_launch(self.accumulators, self.work.stats, self.work.scalars, partials, out)
        return Losses(out, 1.0)

    def backward(self) -> None:
        """The slopes were known beforehand, so the forward sweep has made the grad_accs already."""


_contiguous_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


def _sweep_tensors(work: Work) -> tuple[Any, ...]:
    """The first arguments of both loops."""
    operands = work.operands
    return operands.main, operands.guide, operands.ids, work.stats, work.scalars, work.numbers.constants


def _largest_elements(inputs: Inputs) -> Tensor:
    """Of the first input and of the others, outside masked rows. They set the gains of rows that are not normalised."""

    def by_row(x: Any, mask: Tensor | None) -> Tensor:
        sizes = torch.linalg.vector_norm(x, torch.inf, 1, dtype=torch.float32)
        return sizes if mask is None else sizes.where(mask, 0)

    others = (
        inputs.first.new_zeros(1, dtype=torch.float32) if inputs.second is None else by_row(inputs.second, inputs.mask)
    )
    if inputs.negatives is not None:
        others = torch.cat([others, by_row(inputs.negatives, None)])
    return torch.stack([by_row(inputs.first, inputs.mask).amax(), others.amax()]).clamp_min_(1e-12)
