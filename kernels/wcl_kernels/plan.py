"""The Triton back end: a call's launches and buffers, worked out once, and the steps that run them."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from wcl_kernels import backward, finish, forward, prepare, records, rows, runtime, tiles
from wcl_kernels.launch import aligned
from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import NO_PULLS, BySide, Findings, Inputs, Numbers, Operands, Ranges, Request, Spec, Trained
from wcl_kernels.products import StoredBlock, add_pulls
from wcl_kernels.shapes import Shapes, is_exact

ROW_PADDING = tiles.ROW_PADDING
padded_width = tiles.padded_width


def scalars_size(spec: Spec) -> int:
    return int(records.OPTIONS.value) + len(LOSSES[spec.loss].options._fields)


def can_pull_early(spec: Spec, batch: int, width: int, steep: bool, weighted: bool) -> bool:
    """Whether the forward sweep can store the coefficients, which saves wide rows one of four products.

    Their largest is not known yet, so they get a fixed scale. That is too coarse for exact precision, and
    a weight could pass it.
    """
    if LOSSES[spec.loss].fixed_slopes is None or weighted or width <= tiles.RESIDENT_WIDTHS[-1]:
        return False
    return not is_exact(spec, batch, width, steep)


def plan_for(request: Request) -> "Plan":
    with runtime.on_device(request.device):
        return _cached_plan(request, runtime.current_device(), tiles.tuning)


@functools.lru_cache(256)
def _cached_plan(request: Request, device: Any, tuning: tiles.Tuning) -> "Plan":
    return Plan(request)


class Plan(Shapes):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.device, loss = request.device, self.loss
        self.prepare_launch = prepare.plan_prepare(self)
        self.first_pass = self.norms_launch = None
        self.stored: list[StoredBlock] = []

        if request.early:
            self.last_pass, self.stored, buffer = forward.plan_stored_pass(self)
            self.backward = backward.BackwardPlan(backward.pull_shapes(self, {}), [], [], buffer, zeroed=True)
        else:
            triangle = forward.takes_triangle(self)
            if loss.first_pass:
                self.first_pass = forward.plan_pass(self, loss.first_pass, triangle, None)
                self.norms_launch = rows.plan_norms(self, self.first_pass.parts) if triangle else None
            self.last_pass = forward.plan_pass(self, loss.sums, triangle, None if triangle else self.first_pass)
            self.backward = backward.plan_backward(self)

        self.rows_launch = rows.plan_rows(self, self.last_pass.parts, self.last_pass.second_parts, request.early)
        self.finish_launch = finish.plan_finish(self, self.backward.pull_shapes)
        self.scalars_size = scalars_size(self.spec)

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return runtime.on_device(self.device)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _new_pulls(self) -> BySide:
        make = torch.zeros if self.backward.zeroed else torch.empty
        shapes = self.backward.pull_shapes
        return BySide(*[shape and make(shape, dtype=torch.float32, device=self.device) for shape in shapes])

    def prepare(self, inputs: Inputs, numbers: Numbers) -> tuple[Operands, Findings]:
        halves = 1 + self.exact
        main = self._empty(self.height, halves * self.width, dtype=torch.float16)
        guide = self._empty(self.height, halves * self.guide_width, dtype=torch.float16) if self.guide_width else None
        ids = None if inputs.ids is None else self._empty(self.height, dtype=torch.int64)
        stats, scalars = self._empty(self.stats_rows.end, self.height), self._empty(self.scalars_size)
        self.prepare_launch(
            Inputs(*map(aligned, inputs)),
            aligned(numbers.scale),
            aligned(numbers.bias),
            tuple(map(aligned, numbers.options)),
            None if self.spec.normalize else _largest_elements(inputs),
            *(main, guide, ids, stats, scalars),
        )
        return Operands(main, guide, ids, None), Findings(stats, scalars, NO_PULLS)

    def score(self, operands: Operands, found: Findings, numbers: Numbers, named: Ranges) -> tuple[Tensor, Findings]:
        common = _sweep_tensors(operands, found, numbers)
        earlier = None
        if self.first_pass:
            earlier = self._empty(*self.first_pass.shape)
            with named(f"forward {self.loss.passes[0].name}"):
                _sweep(self.first_pass, common, found, None, earlier)
                if self.norms_launch:
                    self.norms_launch(earlier, found.stats, found.scalars)
                    earlier = None

        tallies = self._empty(*self.last_pass.shape)
        with named(f"forward {self.loss.sums.name}"):
            _sweep(self.last_pass, common, found, earlier, tallies)
            if self.stored:
                found = found._replace(pulls=self._new_pulls())
                buffer = self._empty(*self.backward.buffer_shape, dtype=torch.float16)
                for block, launch in self.stored:
                    launch(*common, None, tallies, buffer)
                    add_pulls(block, buffer, operands.main, found.pulls)

        with named("rows"):
            blocks, directions, _ = self.rows_launch.grid
            if self.spec.reduction == "none":
                partials, out = None, self._empty(directions * len(self.sides.first.own))
            else:
                partials, out = self._empty(rows.PARTIALS, directions, blocks), self._empty()
            self.rows_launch(tallies, found.stats, found.scalars, partials, out)
        return out, found

    def pull(self, operands: Operands, found: Findings, numbers: Numbers) -> BySide:
        common, pulls = _sweep_tensors(operands, found, numbers), self._new_pulls()
        for side, launch in self.backward.on_chip:
            launch(*common, getattr(pulls, side))
        if self.backward.stored:
            buffer = self._empty(*self.backward.buffer_shape, dtype=torch.float16)
            for block, launch in self.backward.stored:
                launch(*common, buffer)
                add_pulls(block, buffer, operands.main, pulls)
        return pulls

    def finish(
        self, trained: Trained, operands: Operands, found: Findings, numbers: Numbers, upstream: Tensor
    ) -> Trained:
        wanted = self.request.wanted
        gradients = Trained(*[x.new_empty(x.shape) if want else None for x, want in zip(trained, wanted, strict=True)])
        partials = self._empty(finish.PARTIALS, self.finish_launch.grid[0]) if wanted.scale or wanted.bias else None
        embeddings = BySide(aligned(trained.first), aligned(trained.second), aligned(trained.negatives))
        self.finish_launch(embeddings, found.pulls, gradients, found.stats, found.scalars, aligned(upstream), partials)
        return gradients


def _sweep_tensors(operands: Operands, found: Findings, numbers: Numbers) -> tuple[Any, ...]:
    """The first arguments of both loops."""
    return operands.main, operands.guide, operands.ids, found.stats, found.scalars, numbers.constants


def _sweep(
    plan: forward.PassPlan, common: tuple[Any, ...], found: Findings, earlier: Tensor | None, tallies: Tensor
) -> None:
    for band in plan.bands:
        band.sweep(*common, earlier, tallies, None)
        if band.fold:
            band.fold(tallies, found.scalars)


def _largest_elements(inputs: Inputs) -> Tensor:
    """Of the first input and of the others, outside masked rows. They set the gains of rows that are not normalised."""

    def by_row(x: Any, mask: Tensor | None) -> Tensor:
        sizes = torch.linalg.vector_norm(x, torch.inf, 1, dtype=torch.float32)
        return sizes if mask is None else sizes.where(mask, 0)

    others = by_row(inputs.second, inputs.mask)
    if inputs.negatives is not None:
        others = torch.cat([others, by_row(inputs.negatives, None)])
    return torch.stack([by_row(inputs.first, inputs.mask).amax(), others.amax()]).clamp_min_(1e-12)
