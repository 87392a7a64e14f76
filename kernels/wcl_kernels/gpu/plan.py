"""The Triton back end's side of `wcl_kernels.backend`: a call's launches, worked out once, and their buffers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.backend import Losses, Operands, Shards, Work
from wcl_kernels.gpu import backward, epilogue, finish, merge, passes, prepare
from wcl_kernels.gpu.device import records
from wcl_kernels.gpu.host import runtime, tiling
from wcl_kernels.gpu.host.launch import Launch, aligned, ceil_div
from wcl_kernels.gpu.host.products import Block, add_to_grad_accs
from wcl_kernels.gpu.host.variants import accumulator_variant
from wcl_kernels.lengths import unit_rows
from wcl_kernels.maths import LOSSES, Pass
from wcl_kernels.problem import BySide, Inputs, Numbers, PerInput, Problem, Regime, Request, RowInfo, Shapes
from wcl_kernels.workspace import Kept

ROW_PADDING = tiles.ROW_PADDING
_KERNELS_INPUTS = Inputs._fields.index("negative_mask")  # no kernel reads this field or a later one
padded_width, is_early = tiles.padded_width, tiling.is_early


def scalars_size(request: Request) -> int:
    return int(records.OPTIONS.value) + len(LOSSES[request.loss].options._fields)


def new_cosines(request: Request, shapes: Shapes, regime: Regime) -> Tensor | None:
    if is_early(request, shapes, regime):
        return None
    return _empty_cosines(
        tiling.kept_cosines(request, shapes, regime), tiling.is_exact(request, shapes, regime), shapes
    )


def _empty_cosines(kept: Kept | None, exact: bool, shapes: Shapes) -> Tensor | None:
    return None if kept is None else torch.empty(2 if exact else 1, *kept, dtype=torch.int16, device=shapes.device)


def plan_for(request: Request, shapes: Shapes, regime: Regime) -> "Plan":
    with runtime.on_device(shapes.device):
        return _cached_plan(request, shapes, regime, runtime.current_device(), tiles.tuning)


@functools.lru_cache(256)
def _cached_plan(request: Request, shapes: Shapes, regime: Regime, device: Any, tuning: tiles.Tuning) -> "Plan":
    return Plan(tiling.Tiling(request, shapes, regime))


class GroupPlan(NamedTuple):
    """The forward pass's launches for all anchors, or for one band of them."""

    passes: dict[Pass, passes.PassPlan]
    norms: Launch | None
    epilogue: Launch
    dlogits: list[tuple[Block, Launch]]  # of a band


def _plan_group(problem: tiling.Tiling, band: int, anchors: range) -> GroupPlan:
    loss, planned, norms, earlier_slots = problem.loss, {}, None, 0
    if loss.first_pass:
        first = planned[loss.first_pass] = passes.plan_pass(problem, loss.first_pass, 0, anchors)
        if problem.triangle:
            norms = merge.plan_norms(problem, first.slots)
        else:
            earlier_slots = first.slots.size
    last = planned[loss.sums] = passes.plan_pass(problem, loss.sums, earlier_slots, anchors)
    losses = epilogue.plan_epilogue(problem, last.slots, last.second_slots, band, anchors)
    return GroupPlan(planned, norms, losses, backward.plan_band(problem, band, anchors) if problem.banded else [])


class Plan:
    def __init__(self, problem: tiling.Tiling) -> None:
        self.problem = problem
        self.floats = functools.partial(torch.empty, dtype=torch.float32, device=problem.shapes.device)
        self.float16s = functools.partial(torch.empty, dtype=torch.float16, device=problem.shapes.device)
        self.finished = problem.request.wanted._replace(candidate_bias=False)  # the gradients that `finish` writes
        self.scalars_size = scalars_size(problem.request)
        self.fields = {each: accumulator_variant(problem, each).fields for each in problem.loss.passes}

        self.prepare_launch = prepare.plan_prepare(problem)
        self.group_plans = [_plan_group(problem, *each) for each in enumerate(problem.bands())]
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
        largest = None if problem.request.normalize else _largest_elements(problem, inputs)
        self.prepare_launch(
            Inputs(*aligned(*inputs[:_KERNELS_INPUTS])),
            scale,
            bias,
            tuple(options),
            largest,
            main,
            guide,
            ids,
            stats,
            scalars,
        )
        return Work(Operands(main, guide, ids, None), numbers, stats, scalars)

    def groups(self, work: Work) -> Iterator["Group"]:
        problem = self.problem
        shared = Shared(*self._new_results(), _empty_cosines(problem.kept, problem.exact, problem.shapes))
        if problem.banded:
            shared = shared._replace(band_limits=self.floats(len(self.group_plans)))
        else:
            work.cosines = shared.cosines
        if problem.early:
            work.grad_accs = self.new_grad_accs()
        return (Group(self, planned, work, shared) for planned in self.group_plans)

    def _new_results(self) -> tuple[Tensor, Tensor | None]:
        anchors, directions = len(self.problem.sides.first.own), self.problem.layout.directions
        if self.problem.request.reduction == "none":
            return self.floats(directions * anchors), None
        partials = self.floats(epilogue.PARTIALS, directions, ceil_div(anchors, epilogue.ROWS.value))
        return self.floats(()) if anchors else self.floats(()).zero_(), partials

    def reduce(self, work: Work, losses: list[Losses]) -> Tensor:
        return losses[-1].values  # the epilogue's kernel has reduced them

    def backward(self, work: Work) -> None:
        planned, common, work.grad_accs = self.backward_plan, _sweep_tensors(work), self.new_grad_accs()
        for side, launch in planned.on_chip:
            launch(*common, getattr(work.grad_accs, side), None, None, None)
        if planned.stored:
            buffer = self.float16s(*planned.buffer_shape)
            for block, launch in planned.stored:
                launch(*common, buffer, work.cosines if block.sweep.kept else None, None, None)
                add_to_grad_accs(block, buffer, work.operands.main, work.grad_accs)
                if work.bias_acc is not None:
                    total = work.bias_acc[block.columns.start : block.columns.stop, 0]
                    total += buffer[:, : len(block.rows), : len(total)].sum((0, 1), dtype=torch.float32)

    def anchor_operands(self, work: Work, first: Tensor) -> Tensor:
        live = RowInfo(*work.stats[: len(RowInfo._fields), : len(first), None]).live
        rows = first.float().where(live != 0, 0)
        return (unit_rows(rows) if self.problem.request.normalize else rows) / _scalars(work).first_factor

    def dlogit_unit(self, work: Work) -> Tensor:
        return work.scalars[records.FACTOR.value]

    def grad_acc_unit(self, work: Work) -> Tensor:
        return self.dlogit_unit(work) * _scalars(work).first_factor

    def finish(self, work: Work, trained: PerInput, upstream: Tensor) -> PerInput:
        wanted = self.finished
        gradients = PerInput(*[_contiguous_like(x) if want else None for x, want in zip(trained, wanted, strict=True)])
        partials = self.floats(finish.PARTIALS, self.finish_launch.grid[0]) if wanted.scale or wanted.bias else None
        upstream, *embeddings = aligned(upstream, trained.first, trained.second, trained.negatives)
        self.finish_launch(BySide(*embeddings), work.grad_accs, gradients, work.stats, work.scalars, upstream, partials)
        return gradients


class Shared(NamedTuple):
    """The buffers that all groups of a call use."""

    out: Tensor
    partials: Tensor | None  # of the reduction
    cosines: Tensor | None
    band_limits: Tensor | None = None  # see `device.limits`


class Group:
    def __init__(self, plan: Plan, planned: GroupPlan, work: Work, shared: Shared) -> None:
        self.plan, self.planned, self.work, self.shared = plan, planned, work, shared
        self.accumulators: Any = None  # of the latest pass, until a kernel has merged them

    def forward(self, sweep_pass: Pass) -> None:
        plan, work, planned = self.plan, self.work, self.planned.passes[sweep_pass]
        common, earlier = _sweep_tensors(work), self.accumulators
        self.accumulators = plan.floats(planned.allocated, plan.problem.slot_height, plan.fields[sweep_pass])
        buffer = plan.float16s(*planned.buffer_shape) if planned.buffer_shape else None
        for band in planned.bands:
            band.launch(*common, earlier, self.accumulators, buffer, self.shared.cosines if band.kept else None)
            if band.fold:
                band.fold(self.accumulators, work.scalars)
            if band.block and buffer is not None:
                add_to_grad_accs(band.block, buffer, work.operands.main, work.grad_accs)
        if self.planned.norms and sweep_pass is plan.problem.loss.first_pass:
            self.planned.norms(self.accumulators, work.stats, work.scalars)
            self.accumulators = None

    def merge_columns(self, ranks: Shards) -> None:
        """Each rank's sums become a slot, which the epilogue merges like any other."""
        samples, planned = self.plan.problem.shapes.samples, self.planned.passes[self.plan.problem.loss.sums]
        of_rows = self.accumulators[: planned.slots.size, : samples.size]
        of_columns = ranks.exchange(self.accumulators[planned.folded_slot, : samples.total])
        self.accumulators = F.pad(torch.cat([of_rows, of_columns]), (0, 0, 0, planned.slots.height - samples.size))

    def epilogue(self) -> Losses:
        work, shared = self.work, self.shared
        self.planned.epilogue(
            self.accumulators, work.stats, work.scalars, shared.partials, shared.out, shared.band_limits
        )
        return Losses(shared.out, 1.0)

    def backward(self) -> None:
        """Where the slopes were known beforehand, the forward sweep has done this already, and nothing is planned."""
        work, cosines = self.work, self.shared.cosines
        for block, launch in self.planned.dlogits:
            assert cosines is not None
            dlogits, grad_accs = cosines.view(torch.float16), tuple(x for x in work.grad_accs if x is not None)
            launch(*_sweep_tensors(work), dlogits, cosines, self.shared.band_limits, grad_accs)
            add_to_grad_accs(block, dlogits[:, :, launch.fixed["window"].left :], work.operands.main, work.grad_accs)


_contiguous_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


def _scalars(work: Work) -> records.Scalars:
    return records.Scalars(*work.scalars[records.SCALARS.value : records.OPTIONS.value])


def _sweep_tensors(work: Work) -> tuple[Any, ...]:
    """The first arguments of both loops."""
    operands = work.operands
    return operands.main, operands.guide, operands.ids, work.stats, work.scalars, work.numbers.constants


def _largest_elements(problem: Problem, inputs: Inputs) -> Tensor:
    """Of the first input, the others and any teacher, outside masked rows. They set the gains of their operands."""

    def by_row(x: Any, mask: Tensor | None) -> Tensor:
        if x is None or not len(x):
            return inputs.first.new_zeros(1, dtype=torch.float32)
        sizes = torch.linalg.vector_norm(x, torch.inf, 1, dtype=torch.float32)
        return sizes if mask is None else sizes.where(mask, 0)

    first = by_row(inputs.first, None if inputs.mask is None else inputs.mask[problem.first_samples])
    others = by_row(inputs.second, inputs.mask)
    if inputs.negatives is not None:
        others = torch.cat([others, by_row(inputs.negatives, None)])
    largest = [first.amax(), others.amax()]
    if problem.loss.has_teacher:
        largest.append(torch.cat([by_row(inputs.guide_first, None), by_row(inputs.guide_negatives, None)]).amax())
    return torch.stack(largest).clamp_min_(1e-12)
