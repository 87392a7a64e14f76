"""The torch back end's side of `wcl_kernels.backend`."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wcl_kernels import workspace
from wcl_kernels.backend import Losses, Shards, Work
from wcl_kernels.instruments import disturbance
from wcl_kernels.maths import LOG2E, Pass, Value
from wcl_kernels.problem import BySide, Inputs, Numbers, PerInput, Problem, Regime, Request, Shapes
from wcl_kernels.tiled import sweeps
from wcl_kernels.tiled.accumulator import Accumulator, merged_at_home, part_of
from wcl_kernels.tiled.epilogue import epilogue, store
from wcl_kernels.tiled.finish import finish
from wcl_kernels.tiled.precision import products_for
from wcl_kernels.tiled.prepare import prepare
from wcl_kernels.tiled.tile import COLUMNS, ROWS, Context

ROW_PADDING = 1


def padded_width(width: int) -> int:
    return width


def scalars_size(request: Request) -> int:
    return 1  # what the mean multiplies by


def is_early(request: Request, shapes: Shapes, regime: Regime) -> bool:
    return request.allows_early


def new_cosines(request: Request, shapes: Shapes, regime: Regime) -> Tensor | None:
    """An early call keeps its tiles instead, and only until their group is done."""
    kept = None if request.allows_early else workspace.what_fits(request, shapes, 1, shapes.float_dtype.itemsize)
    return None if kept is None else torch.empty(*kept, dtype=shapes.float_dtype, device=shapes.device)


def plan_for(request: Request, shapes: Shapes, regime: Regime) -> "Plan":
    return _cached_plan(
        request, shapes, regime, sweeps.CPU_TILES if shapes.device.type == "cpu" else sweeps.DEVICE_TILES
    )


@functools.lru_cache(16)
def _cached_plan(request: Request, shapes: Shapes, regime: Regime, sizes: sweeps.TileSizes) -> "Plan":
    if shapes.device.type == "cpu":
        # glibc hands free memory back once it exceeds twice the largest block freed so far, up to 32 MiB. Every tile
        # would then pay for fresh pages, which doubles the time. Freeing one such block, untouched, raises that limit.
        torch.UntypedStorage(31 * 2**20)
    return Plan(Problem(request, shapes, regime, ROW_PADDING, request.allows_early), regime, sizes)


def _checked(value: Value, valid: Any) -> Value:
    return value.where(valid, math.nan) if isinstance(value, Tensor) else value if valid else math.nan


class Plan:
    def __init__(self, problem: Problem, regime: Regime, sizes: sweeps.TileSizes) -> None:
        self.problem, self.sizes, self.dtype = problem, sizes, problem.shapes.float_dtype
        self.allowance = sweeps.allowance(problem)
        self.new_cosines = functools.partial(new_cosines, problem.request, problem.shapes, regime)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Below autocast and autograd, as inside an operator. Their bookkeeping would dominate a small batch."""
        products = products_for(self.problem.shapes.device, self.problem.request.exact)
        with products, torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            yield

    def _checked_numbers(self, numbers: Numbers) -> tuple[Numbers, Value]:
        """With the scale itself in place of a temperature. Also returns a dot product over its cosine."""

        def plain(value: Value) -> Value:
            return value.reshape(()).to(self.dtype) if isinstance(value, Tensor) else value

        loss, scale = self.problem.loss, _checked(plain(numbers.scale), plain(numbers.scale) > 0)
        scale = 1 / scale if self.problem.request.inverted else scale
        options = type(numbers.options)(*(_checked(plain(value), plain(value) >= 0) for value in numbers.options))
        # A choice among negatives compares cosines, and a gain would only round their ties apart.
        gain_squared = scale * LOG2E if loss.exponential else 1.0 if loss.sums.picks else scale
        return Numbers(scale, plain(numbers.bias), options, numbers.constants), gain_squared

    def _context(self, work: Work) -> Context:
        return Context(self.problem, work.operands, work.stats, *self._checked_numbers(work.numbers))

    def _new_grad_accs(self, work: Work) -> BySide:
        heights = [len(side.own) if side and side.needs_grad else None for side in self.problem.sides]
        return BySide(*(n if n is None else work.stats.new_zeros(1, n, self.problem.shapes.width) for n in heights))

    def prepare(self, inputs: Inputs, numbers: Numbers) -> Work:
        operands, stats = prepare(self.problem, inputs, *self._checked_numbers(numbers))
        if disturb := disturbance.get():
            guide = None if operands.guide is None else disturb.operands(operands.guide)
            operands = operands._replace(main=disturb.operands(operands.main), guide=guide)
        return Work(operands, numbers, stats, scalars=stats.new_ones(1))

    def groups(self, work: Work) -> Iterator["Strip"]:
        work.cosines = self.new_cosines()
        context = self._context(work)._replace(keeping=work.cosines)
        if self.problem.early:
            work.grad_accs = self._new_grad_accs(work)
        for cover in sweeps.covers(self.problem, self.sizes):
            yield Strip(context, cover, work.grad_accs, sweeps.Kept(self.allowance))

    def reduce(self, work: Work, losses: list[Losses]) -> Tensor:
        values = torch.cat([each.values for each in losses]) if losses else work.stats.new_empty(0)
        reduction, views = self.problem.request.reduction, self.problem.layout.views
        if reduction == "none":
            return values.unflatten(0, (len(values) // views, views)).T.flatten()
        if reduction == "mean" and isinstance(losses[0].counted, Tensor):
            work.scalars.div_(torch.cat([each.counted for each in losses]).sum().clamp_min_(1))
        elif reduction == "mean":
            work.scalars.div_(len(values))
        return values.sum() * work.scalars[0]

    def backward(self, work: Work) -> None:
        context = self._context(work)._replace(kept=work.cosines)
        work.grad_accs = self._new_grad_accs(work)
        for area in sweeps.backward_areas(self.problem, self.sizes):
            dims = [dim for dim, side in ((ROWS, area.sweep.rows), (COLUMNS, area.sweep.columns)) if side.anchors]
            sweeps.backward_area(context, area, dims, None, work.grad_accs, work.bias_acc)

    def anchor_operands(self, work: Work, first: Tensor) -> Tensor:
        return work.operands.main[: len(first)]

    def dlogit_unit(self, work: Work) -> Tensor:
        return work.scalars[0]

    grad_acc_unit = dlogit_unit

    def finish(self, work: Work, trained: PerInput, upstream: Tensor) -> PerInput:
        return finish(self._context(work), work.grad_accs, trained, upstream * work.scalars[0])


class Strip:
    """Some anchors, or all of them where square tiles serve their columns too."""

    def __init__(self, context: Context, cover: sweeps.Cover, grad_accs: BySide, kept: sweeps.Kept) -> None:
        self.context, self.cover, self.grad_accs, self.kept = context, cover, grad_accs, kept
        self.anchors = range(cover.anchors[0].start, cover.anchors[-1].stop)
        self.accs: dict[range, Accumulator | None] = {}  # of the anchors whose losses this rank works out

    def forward(self, sweep_pass: Pass) -> None:
        loss, rows = self.context.problem.loss, self.context.problem.stats_rows
        acc = self.accs[self.anchors] = sweeps.accumulate(self.context, self.cover, sweep_pass, self.kept)
        if acc and acc.row_max:
            store(self.context, rows.row_max, acc.row_max, self.anchors)
        if acc and loss.norms and sweep_pass is loss.first_pass:
            store(self.context, rows.norms, loss.norms(acc.sums), self.anchors)

    def merge_columns(self, ranks: Shards) -> None:
        problem, acc = self.context.problem, self.accs.pop(self.anchors)
        rows, home = problem.sides.first.own, problem.sides.second.home
        self.accs[rows] = acc and part_of(acc, slice(len(rows)))
        merged = self.accs[home] = merged_at_home(self.context, acc and part_of(acc, slice(len(rows), None)), ranks)
        if merged.row_max:
            store(self.context, problem.stats_rows.row_max, merged.row_max, home)

    def epilogue(self) -> Losses:
        found = [epilogue(self.context, anchors, acc) for anchors, acc in self.accs.items()]
        if disturb := disturbance.get():
            slopes = self.context.stats[self.context.problem.stats_rows.slopes :]
            slopes[:1, self.anchors.start : self.anchors.stop] *= disturb.first_slope
        # Columns are shared only in a call that reduces nothing, so nobody asks which of them count.
        return found[0] if len(found) == 1 else Losses(torch.cat([each.values for each in found]), 1.0)

    def backward(self) -> None:
        dims = [ROWS, COLUMNS] if self.cover.two_way else [ROWS]
        for area in reversed(self.cover.areas):  # the latest tiles may still be in the cache
            if area.sweep.rows.needs_grad or area.sweep.columns.needs_grad:
                sweeps.backward_area(self.context, area, dims, self.kept.terms.pop(area, None), self.grad_accs)
