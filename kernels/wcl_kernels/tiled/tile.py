"""From a tile of dot products to a loss's terms. `wcl_kernels.gpu.device.pairs` does the same in Triton."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_kernels import expression, op
from wcl_kernels.backend import Operands
from wcl_kernels.expression import WeightInputs, usable_weights
from wcl_kernels.maths import LN2, LOG2E, NO_MAX, Pair, Pass, Record, RowMax, Value
from wcl_kernels.problem import Fingerprints, Numbers, Problem, RowInfo, Sweep, Target

ROWS, COLUMNS = 1, 0  # the dimension that is summed when the rows, or the columns, are the anchors
_FROM_DOTS = {"cos", "guide_cos", "logit", "exponent"}  # fields of a `Pair` that need the dots after `e` is made
_NO_FIELDS: dict[str, Any] = dict.fromkeys(Pair._fields)


class Area(NamedTuple):
    """Where a tile lies, in rows of the operands."""

    sweep: Sweep
    rows: range
    columns: range

    def anchors(self, dim: int) -> range:
        return self.rows if dim == ROWS else self.columns


class Context(NamedTuple):
    """What every tile of a call reads."""

    problem: Problem
    operands: Operands
    stats: Tensor
    numbers: Numbers  # with the scale itself, and not a temperature
    gain_squared: Value  # a dot product is this times the cosine
    keeping: Tensor | None = None  # in a forward pass, where the first anchors' dots go
    kept: Tensor | None = None  # the same matrix, in the backward pass

    def record(self, kind: Any, row: int, rows: range, dim: int | None = None) -> Record:
        """Stats of the rows in `rows`, as vectors or shaped to broadcast along `dim`."""
        values = self.stats[row : row + len(kind._fields), rows.start : rows.stop]
        return kind(*(values if dim is None else values.unsqueeze(dim + 1)).unbind())

    def logits(self, dots: Tensor) -> Tensor:
        """The dots are base-2 logits in an exponential loss, and natural ones in the others."""
        logits, bias = dots * LN2 if self.problem.loss.exponential else dots, self.numbers.bias
        return logits if isinstance(bias, float) and bias == 0 else logits + bias


class Rule(NamedTuple):
    """How a tile's pairs count in one direction."""

    dots: Tensor  # with the pairs of no weight left out
    guide_dots: Any
    alike: Tensor | None
    weight: Tensor | None
    candidates: Tensor | None  # counted, if they differ from anchor to anchor


class Terms(NamedTuple):
    """A tile's terms in one direction, with their weights."""

    values: Record
    row_max: RowMax | None  # the tile's own, if the pass finds any
    candidates: Tensor | None  # counted, if they differ from anchor to anchor
    undirected: bool  # they serve the other direction as well


def _ones_where(compare: Callable[..., Tensor], a: Tensor, b: Value, like: Tensor) -> Tensor:
    """A comparison as numbers. On a CPU that is several times as fast as one into booleans."""
    return compare(a, b, out=torch.empty_like(like))


def _tied(cos: Tensor, positive: Tensor, is_copy: Tensor) -> Tensor:
    """A copy of the positive gets the positive's cosine."""
    return positive.where(is_copy & ~cos.isinf(), cos) if is_copy.dim() else cos


class Tile:
    def __init__(self, context: Context, area: Area) -> None:
        self.context, self.area = context, area
        self.dots = self._main_dots()
        self.guide_dots = None if context.operands.guide is None else self._multiply(context.operands.guide, area.rows)
        self.powers: dict[str, Tensor] = {}  # bounded ones, which are the same in every pass and direction
        self.same_id = None
        if area.sweep.ids and (ids := context.operands.ids) is not None:
            rows, columns = ids[area.rows.start : area.rows.stop, None], ids[area.columns.start : area.columns.stop]
            self.same_id = _ones_where(torch.eq, rows, columns, self.dots)
            self._fill_diagonal(self.same_id, 0)
        if context.problem.layout.targeted:
            self._leave_out_targets()

    @property
    def size(self) -> int:
        held = [self.dots, self.guide_dots, self.same_id, *self.powers.values()]
        return self.dots.nbytes * len({id(x) for x in held if x is not None})

    def _multiply(self, matrix: Tensor, rows: range) -> Tensor:
        columns = self.area.columns
        return torch.mm(matrix[rows.start : rows.stop], matrix[columns.start : columns.stop].T)

    def _part_of(self, kept: Tensor) -> Tensor:
        """It may end before the tile's last row, or before its first."""
        _, rows, columns = self.area
        left = columns.start - self.context.problem.sweeps[0].columns.whole.start
        return kept[rows.start : rows.stop, left : left + len(columns)]

    def _main_dots(self) -> Tensor:
        context, rows = self.context, self.area.rows
        if context.kept is not None and len(kept := self._part_of(context.kept)):
            return torch.cat([kept, self._multiply(context.operands.main, rows[len(kept) :])])
        dots = self._multiply(context.operands.main, rows)
        if context.keeping is not None:
            place = self._part_of(context.keeping)
            place.copy_(dots[: len(place)])
        return dots

    def _leave_out_targets(self) -> None:
        """The other logits get their bias. The rows are always the anchors."""
        context, (sweep, rows, columns) = self.context, self.area
        target = context.record(Target, context.problem.stats_rows.values, rows, ROWS)
        if context.problem.shapes.dtypes.candidate_bias is not None:
            candidate = context.record(Target, context.problem.stats_rows.values, columns, COLUMNS)
            self.dots.add_(candidate.bias, alpha=LOG2E)
        place = target.place.long() - (columns.start - sweep.columns.whole.start)
        nearest = place.clamp(0, len(columns) - 1)
        for dots in (self.dots, self.guide_dots):
            if dots is not None:
                dots.scatter_(ROWS, nearest, dots.gather(ROWS, nearest).masked_fill_(place == nearest, -math.inf))

    def _fill_diagonal(self, tile: Tensor, value: float) -> None:
        sweep, rows, columns = self.area
        top, left = (
            rows.start - sweep.rows.whole.start + sweep.rows.first_sample,
            columns.start - sweep.columns.whole.start,
        )
        if not (sweep.matched and top < left + len(columns) and left < top + len(rows)):
            return
        views = self.context.problem.layout.views
        by_sample = tile.view(len(rows) // views, views, len(columns) // views, views)
        by_sample.diagonal((top - left) // views, 0, 2).fill_(value)

    def leave_out_own_samples(self, sweep_pass: Pass) -> None:
        """Give the diagonal, and the pairs with one id unless they are positives, the cosine at which terms are 0."""
        skipped = None if self.same_id is None or self.context.problem.loss.by_id else self.same_id.bool()
        for dots in (self.dots, self.guide_dots):
            if dots is not None and not any(dots is power for power in self.powers.values()):
                self._fill_diagonal(dots, sweep_pass.ignored_at)
                if skipped is not None:
                    dots.masked_fill_(skipped, sweep_pass.ignored_at)

    def _cosines(self, dots: Tensor) -> Tensor:
        gain_squared = self.context.gain_squared
        return dots if isinstance(gain_squared, float) and gain_squared == 1 else dots * (1 / gain_squared)

    def _bounded_power(self, name: str, dots: Tensor, spare: bool) -> Tensor:
        if name not in self.powers:
            self.powers[name] = dots.exp2_() if spare else dots.exp2()
        return self.powers[name]

    def _is_copy(self, dim: int, guide: bool = False) -> Tensor:
        """Which candidates have the numbers of their anchor's positive. It is one False if none has."""
        context, row = self.context, self.context.problem.stats_rows.fingerprints
        wanted = context.record(Fingerprints, row, self.area.anchors(dim), dim)
        found = context.record(Fingerprints, row, self.area.anchors(1 - dim), 1 - dim)
        own, positive = (found.guide_own, wanted.guide_positive) if guide else (found.own, wanted.positive)
        if own.is_cpu and not torch.isin(own, positive).any():  # most tiles hold no copy, and looking costs nothing
            return own.new_zeros((), dtype=torch.bool)
        return own == positive

    def _weight_inputs(self, anchor: RowInfo, dim: int) -> WeightInputs:
        ties, cos, guide_cos = self.context.problem.ties, self._cosines(self.dots), None
        if ties.main:
            cos = _tied(cos, anchor.positive, self._is_copy(dim))
        if self.guide_dots is not None:
            guide_cos = self._cosines(self.guide_dots)
            if ties.guide:
                guide_cos = _tied(guide_cos, anchor.guide_positive, self._is_copy(dim, guide=True))
        return WeightInputs(cos, anchor.positive, guide_cos, anchor.guide_positive)

    def _own_weight(self, dim: int, counts: Tensor) -> Tensor:
        """The user's function, times `counts`."""
        context, anchors, rows = self.context, self.area.anchors(dim), self.context.problem.stats_rows
        anchor = context.record(RowInfo, 0, anchors, dim)
        values = context.stats[rows.values : rows.row_max, anchors.start : anchors.stop].unsqueeze(dim + 1).unbind()
        constants = [self.dots.new_full((), value) for value in context.numbers.constants]
        inputs = self._weight_inputs(anchor, dim)
        weight = expression.evaluate(context.problem.request.steps, inputs, values, constants).to(self.dots.dtype)
        weighed = (counts != 0) & (anchor.live != 0) if context.problem.has_copies else counts != 0
        return usable_weights(weight * counts, weighed)

    def _counts(self, sweep_pass: Pass, dim: int) -> Tensor:
        """How often each pair counts."""
        problem = self.context.problem
        counts = _ones_where(torch.ne, self.dots, sweep_pass.ignored_at, self.dots)
        if not problem.has_copies:
            return counts
        candidate = self.context.record(RowInfo, 0, self.area.anchors(1 - dim), 1 - dim)
        if problem.loss.by_id and self.same_id is not None:  # a positive counts once
            return counts.mul_(candidate.live.where(self.same_id.bool(), candidate.copies))
        return counts.mul_(candidate.copies)

    def _rule(self, sweep_pass: Pass, dim: int) -> Rule:
        problem, dots, guide_dots = self.context.problem, self.dots, self.guide_dots
        weighted = problem.has_copies or bool(problem.request.steps)
        counted = problem.counts(sweep_pass)
        if not (weighted or counted):
            return Rule(dots, guide_dots, self.same_id, None, None)
        weight = counts = self._counts(sweep_pass, dim)
        candidates = counts.sum(dim) if counted else None
        if not weighted:
            return Rule(dots, guide_dots, self.same_id, None, candidates)
        if problem.request.steps:
            weight = self._own_weight(dim, counts)
        weightless = weight == 0
        if guide_dots is not None and not problem.request.steps:
            guide_dots = guide_dots.masked_fill(weightless, sweep_pass.ignored_at)
        alike = self.same_id.masked_fill(weightless, 0) if problem.loss.by_id and self.same_id is not None else None
        return Rule(dots.masked_fill(weightless, sweep_pass.ignored_at), guide_dots, alike, weight, candidates)

    def _bounded_powers(self, rule: Rule, reads: frozenset[str]) -> dict[str, Tensor]:
        problem, fields = self.context.problem, {"exponent": rule.dots}
        spare = rule.weight is None and not problem.uneven and not problem.loss.reads & _FROM_DOTS
        for name, dots in (("e", rule.dots), ("guide_e", rule.guide_dots)):
            if name in reads:
                fields[name] = self._bounded_power(name, dots, spare) if rule.weight is None else dots.exp2()
        return fields

    def _shifted_powers(self, rule: Rule, reads: frozenset[str], row_max: RowMax, dim: int) -> dict[str, Tensor]:
        fields = {}
        if reads & {"e", "exponent"}:
            fields["exponent"] = rule.dots - row_max.main.unsqueeze(dim)
            # If the maximum is a positive's, or has a tiny weight, pairs far below it can make up the whole loss.
            deep = self.context.problem.loss.by_id or rule.weight is not None
            fields["e"] = op.exp2_above(fields["exponent"], -126.0 if deep else -60.0)
        if "guide_e" in reads:
            fields["guide_e"] = op.flushed_exp2(rule.guide_dots - row_max.guide.unsqueeze(dim))
        return fields

    def _plain_fields(self, rule: Rule, reads: frozenset[str], dim: int) -> dict[str, Any]:
        context, problem, anchors = self.context, self.context.problem, self.area.anchors(dim)
        fields: dict[str, Any] = {"options": context.numbers.options, "alike": rule.alike}
        if "cos" in reads:
            fields["cos"] = self._cosines(rule.dots)
        if "is_copy" in reads:
            fields["is_copy"] = self._is_copy(dim)
        if "guide_cos" in reads:
            fields["guide_cos"] = self._cosines(rule.guide_dots)
        if "logit" in reads:
            fields["logit"] = context.logits(rule.dots)
        if "positive" in reads:
            fields["positive"] = context.record(RowInfo, 0, anchors, dim).positive
        if "norms" in reads:
            fields["norms"] = context.record(problem.loss.norms_type, problem.stats_rows.norms, anchors, dim)
        if "column" in reads:
            rows = self.area.anchors(1 - dim)
            first = rows.start - self.area.sweep.columns.whole.start
            fields["column"] = torch.arange(first, first + len(rows), dtype=rule.dots.dtype, device=rule.dots.device)
        return fields

    def terms(self, sweep_pass: Pass, dim: int, finds_max: bool) -> Terms:
        """Each field of a `Pair` costs a pass over the tile, so only those that the terms read are made."""
        problem, reads, rule = self.context.problem, sweep_pass.reads, self._rule(sweep_pass, dim)
        shifted = problem.loss.exponential and not problem.bounded
        fields, own_max = _NO_FIELDS | self._plain_fields(rule, reads, dim), None
        if shifted:
            if finds_max and sweep_pass.rescale:
                # Under a weight function, a heavy pair can make up the sum from far below the largest logit.
                sizes = (
                    rule.weight.log2().add_(rule.dots)
                    if rule.weight is not None and problem.request.steps
                    else rule.dots
                )
                main = sizes.amax(dim).clamp_min_(NO_MAX)
                guide = rule.guide_dots.amax(dim).clamp_min_(NO_MAX) if "guide_e" in problem.loss.reads else main
                own_max = RowMax(main, guide)
            row_max = own_max or self.context.record(RowMax, problem.stats_rows.row_max, self.area.anchors(dim))
            fields |= self._shifted_powers(rule, reads, row_max, dim)
        elif problem.loss.exponential:
            fields |= self._bounded_powers(rule, reads)

        values = sweep_pass.terms(Pair(**fields))
        if rule.weight is not None and not sweep_pass.picks:
            values = type(values)(*(value * rule.weight for value in values))
        ruled = rule.weight is not None or rule.candidates is not None
        directed = shifted or ruled or reads & {"positive", "norms", "column"}
        return Terms(values, own_max, rule.candidates, undirected=not directed)
