"""The steps of the torch back end, under the same names as those of `wcl_kernels.plan`."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wcl_fast.rows import lengths
from wcl_fast.tiled import sweeps
from wcl_fast.tiled.finish import finish
from wcl_fast.tiled.sweeps import Group, Kept, TileSizes
from wcl_fast.tiled.tally import Tally, empty_tally
from wcl_fast.tiled.tile import COLUMNS, ROWS, Work
from wcl_kernels.maths import LN2, LOG2E, Anchor, Outcome, Peaks, Record, Value
from wcl_kernels.problem import (
    NO_PULLS,
    BySide,
    Derivatives,
    Findings,
    Given,
    Inputs,
    Numbers,
    Operands,
    Problem,
    Ranges,
    Request,
    Spec,
    Trained,
)

ROW_PADDING = 1


def padded_width(width: int) -> int:
    return width


def scalars_size(spec: Spec) -> int:
    return 1  # what the mean multiplies by


def can_pull_early(spec: Spec, batch: int, width: int, steep: bool, weighted: bool) -> bool:
    return True


def plan_for(request: Request) -> "Plan":
    return _cached_plan(request, sweeps.CPU_TILES if request.device.type == "cpu" else sweeps.DEVICE_TILES)


@functools.lru_cache(16)
def _cached_plan(request: Request, sizes: TileSizes) -> "Plan":
    if request.device.type == "cpu":
        # glibc hands free memory back once it exceeds twice the largest block freed so far, up to 32 MiB. Every tile
        # would then pay for fresh pages, which doubles the time. Freeing one such block, untouched, raises that limit.
        torch.UntypedStorage(31 * 2**20)
    return Plan(request, sizes)


def _checked(value: Value, valid: Any) -> Value:
    return value.where(valid, math.nan) if isinstance(value, Tensor) else value if valid else math.nan


class Plan(Problem):
    def __init__(self, request: Request, sizes: TileSizes) -> None:
        super().__init__(request, ROW_PADDING)
        self.sizes = sizes
        self.dtype = torch.float64 if torch.float64 in request.dtypes[: len(Inputs._fields)] else torch.float32

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Below autocast and autograd, as inside an operator. Their bookkeeping would dominate a small batch."""
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            yield

    def _checked_numbers(self, numbers: Numbers) -> tuple[Numbers, Value]:
        """With the scale itself in place of a temperature. Also returns a dot product over its cosine."""

        def plain(value: Value) -> Value:
            return value.reshape(()).to(self.dtype) if isinstance(value, Tensor) else value

        scale = _checked(plain(numbers.scale), plain(numbers.scale) > 0)
        scale = 1 / scale if self.spec.inverted else scale
        options = type(numbers.options)(*(_checked(plain(value), plain(value) >= 0) for value in numbers.options))
        # A choice among negatives compares cosines, and a gain would only round their ties apart.
        gain_squared = scale * LOG2E if self.loss.exponential else 1.0 if self.loss.sums.picks else scale
        return Numbers(scale, plain(numbers.bias), options, numbers.constants), gain_squared

    def _product_dtype(self) -> torch.dtype:
        """float64 where PyTorch is set to round float32 products by more than the precision allows."""
        backends = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(self.request.device.type)
        setting = backends.matmul.fp32_precision if backends else "ieee"
        exact = self.spec.exact or not self.spec.normalize
        return torch.float64 if setting == "bf16" or (setting == "tf32" and exact) else self.dtype

    def _work(self, operands: Operands, found: Findings, numbers: Numbers) -> Work:
        return Work(self, operands, found.stats, *self._checked_numbers(numbers), self._product_dtype())

    def _stacked(self, first: Any, second: Tensor | None, negatives: Tensor | None) -> Tensor:
        """A new tensor with an entry for each row of the operands."""
        if self.layout.views == 2 and second is not None:
            return torch.stack([first, second], 1).flatten(0, 1)
        return torch.cat([x for x in (first, second, negatives) if x is not None])

    def _by_input(self, stacked: Tensor) -> tuple[Tensor, Tensor]:
        """The entries of the first input and of the second. With only one input, it is both."""
        if self.layout.views == 2:
            return stacked[0::2], stacked[1::2]
        first, second = self.sides.first.whole, (self.sides.second or self.sides.first).whole
        return stacked[: first.stop], stacked[second.start : second.stop]

    def _operands(
        self, parts: BySide, live: Tensor | None, gain: Value, normalize: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows = self._stacked(*[x if x is None else x.to(self.dtype) for x in parts])
        if live is not None:
            rows.masked_fill_(~live[:, None], 0)
        if not normalize:
            return rows.mul_(gain), None
        length = lengths(rows)
        return rows.div_(length / gain), length

    def prepare(self, inputs: Inputs, numbers: Numbers) -> tuple[Operands, Findings]:
        _, gain_squared = self._checked_numbers(numbers)
        gain, extra = gain_squared**0.5, len(self.sides.negatives.whole) if self.sides.negatives else 0

        def for_each_row(samples: Tensor, negatives: Tensor | None = None) -> Tensor:
            negatives = samples.new_ones(extra) if negatives is None else negatives
            return self._stacked(samples, None if inputs.second is None else samples, negatives)

        def positives(matrix: Tensor) -> Tensor:
            return torch.linalg.vecdot(*self._by_input(matrix)).div_(gain_squared)

        live = None if inputs.mask is None else for_each_row(inputs.mask)
        embeddings = BySide(inputs.first, inputs.second, inputs.negatives)
        main, length = self._operands(embeddings, live, gain, self.spec.normalize)
        stats = main.new_zeros(self.stats_rows.end, self.height)
        given, positive = Given(*stats[: len(Given._fields)].unbind()), positives(main)
        guide = ids = None
        if inputs.guide_first is not None:
            guides = BySide(inputs.guide_first, inputs.guide_second, inputs.guide_negatives)
            guide, _ = self._operands(guides, live, gain, normalize=True)
            guide_positive = positives(guide)
            given.guide_positive.copy_(for_each_row(guide_positive))
            positive.masked_fill_(guide_positive.isnan(), math.nan)
        if self.has_copies:
            given.live.copy_(live) if live is not None else given.live.fill_(1)
            given.copies.copy_(given.live)
        if inputs.weights is not None:
            weights = for_each_row(inputs.weights, inputs.negative_weights)
            checked = weights.where((weights >= 0) & weights.isfinite(), math.nan)
            given.copies.copy_(checked.masked_fill_(given.live == 0, 0))
            positive.masked_fill_(self._by_input(given.copies)[0].isnan(), math.nan)
        for place in self._by_input(given.positive):
            place.copy_(positive)
        if inputs.ids is not None:  # as their ranks, which a float holds exactly
            stacked = for_each_row(inputs.ids, inputs.negative_ids)
            ids = torch.searchsorted(stacked.sort().values, stacked)
            ids = ids.to(self.dtype) if self.height <= 2**24 else ids
        return Operands(main, guide, ids, length), Findings(stats, main.new_ones(1), NO_PULLS)

    def _new_pulls(self, work: Work) -> BySide:
        def zeros(rows: int) -> Tensor:
            return work.stats.new_zeros(1, rows, self.request.width, dtype=work.product_dtype)

        return BySide(*(zeros(len(side.own)) if side and side.pulled else None for side in self.sides))

    def _as_results(self, pulls: BySide) -> BySide:
        return BySide(*(pull if pull is None else pull.to(self.dtype) for pull in pulls))

    def _store(self, work: Work, row: int, record: Record, anchors: range) -> None:
        places = work.stats[row : row + len(record), anchors.start : anchors.stop]
        for place, value in zip(places.unbind(), record, strict=True):
            if isinstance(value, Tensor):
                place.copy_(value)
            elif value:
                place.fill_(value)

    def _last_step(self, work: Work, anchors: range, tally: Tally | None) -> Outcome:
        """Stores the anchors' derivatives, and returns their losses and which of them count."""
        rows, numbers = self.stats_rows, work.numbers
        given = work.record(Given, 0, anchors)
        tally = tally or empty_tally(self.loss.sums, given.positive)
        if tally.peaks:
            self._store(work, rows.peaks, tally.peaks, anchors)
        shifted = self.loss.exponential and not self.request.bounded
        peak = work.record(Peaks, rows.peaks, anchors).main * LN2 if shifted else 0.0
        # The same way as a tile's logits, so that the rounding of the scale cancels between them.
        positive = work.logits(given.positive * work.gain_squared)
        candidates = float(self.candidates) if tally.candidates is None else tally.candidates
        outcome = self.loss.last_step(tally.sums, Anchor(positive, peak, candidates, numbers.scale, numbers.options))

        flaw = positive - positive  # NaN unless it is finite, which a last step could hide behind a `where`
        masked = given.live == 0 if self.request.has("mask") else None
        if any(self.request.wanted):
            self._store_derivatives(work, anchors, tally.sums, outcome)
            derivatives = work.stats[rows.derivatives :, anchors.start : anchors.stop]
            derivatives += flaw
            if masked is not None:
                derivatives.masked_fill_(masked, 0)
        loss = flaw.add_(outcome.loss)
        if masked is None:
            return outcome._replace(loss=loss)
        return outcome._replace(loss=loss.masked_fill_(masked, 0), counted=given.live * outcome.counted)

    def _store_derivatives(self, work: Work, anchors: range, sums: Record, outcome: Outcome) -> None:
        ceiling = by_bias = 0.0
        if self.request.wanted.bias or not self.request.early:
            parts = [slope * getattr(sums, name) for name, slope in outcome.slopes._asdict().items()]
            by_bias = sum(parts, outcome.by_positive)
        if not self.request.early:
            ceiling = sum(map(abs, (*parts, outcome.by_positive, outcome.by_scale)))
        derivatives = Derivatives(ceiling, outcome.by_positive, outcome.by_scale, by_bias)
        self._store(work, self.stats_rows.derivatives, (*derivatives, *outcome.slopes), anchors)

    def _score_group(self, work: Work, group: Group, pulls: BySide, named: Ranges) -> Outcome:
        loss, kept = self.loss, Kept()
        anchors = range(group.anchors[0].start, group.anchors[-1].stop)
        if loss.first_pass and loss.norms:
            with named(f"forward {loss.first_pass.name}"):
                tally = sweeps.tally_group(work, group, loss.first_pass, kept)
            assert tally is not None
            self._store(work, self.stats_rows.norms, loss.norms(tally.sums), anchors)
            if tally.peaks:
                self._store(work, self.stats_rows.peaks, tally.peaks, anchors)
        with named(f"forward {loss.sums.name}"):
            tally = sweeps.tally_group(work, group, loss.sums, kept)
        with named("rows"):
            outcome = self._last_step(work, anchors, tally)
        if self.request.early:
            dims = [ROWS, COLUMNS] if group.two_way else [ROWS]
            with named(f"backward {loss.sums.name}"):
                for area in reversed(group.areas):  # the latest tiles may still be in the cache
                    if area.sweep.rows.pulled or area.sweep.columns.pulled:
                        sweeps.pull_area(work, area, dims, kept.terms.pop(area, None), pulls)
        return outcome

    def score(self, operands: Operands, found: Findings, numbers: Numbers, named: Ranges) -> tuple[Tensor, Findings]:
        work = self._work(operands, found, numbers)
        pulls = self._new_pulls(work) if self.request.early else NO_PULLS
        outcomes = [self._score_group(work, group, pulls, named) for group in sweeps.forward_groups(self, self.sizes)]
        losses = torch.cat([outcome.loss for outcome in outcomes]) if outcomes else found.stats.new_empty(0)
        found = found._replace(pulls=self._as_results(pulls))
        if self.spec.reduction == "none":
            return losses.unflatten(0, (len(losses) // self.layout.views, self.layout.views)).T.flatten(), found
        if self.spec.reduction == "mean" and isinstance(outcomes[0].counted, Tensor):
            found.scalars.div_(torch.cat([outcome.counted for outcome in outcomes]).sum().clamp_min_(1))
        elif self.spec.reduction == "mean":
            found.scalars.div_(len(losses))
        return losses.sum() * found.scalars[0], found

    def pull(self, operands: Operands, found: Findings, numbers: Numbers) -> BySide:
        work = self._work(operands, found, numbers)
        pulls = self._new_pulls(work)
        for area in sweeps.backward_areas(self, self.sizes):
            dims = [dim for dim, side in ((ROWS, area.sweep.rows), (COLUMNS, area.sweep.columns)) if side.anchors]
            sweeps.pull_area(work, area, dims, None, pulls)
        return self._as_results(pulls)

    def finish(
        self, trained: Trained, operands: Operands, found: Findings, numbers: Numbers, upstream: Tensor
    ) -> Trained:
        return finish(self._work(operands, found, numbers), found.pulls, trained, upstream * found.scalars[0])
