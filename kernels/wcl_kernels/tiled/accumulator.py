"""Summing a tile's terms, and merging the sums of several tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from wcl_kernels.backend import Shards
from wcl_kernels.maths import NO_MAX, Pass, Record, RowMax, returned_type
from wcl_kernels.tiled.tile import ROWS, Context, Terms

_BLOCK = 128


class Accumulator(NamedTuple):
    """Partial results of a pass, with an entry for each of some anchors."""

    sums: Record
    row_max: RowMax | None
    candidates: Tensor | None


def _largest(keys: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`keys.max(dim)`. A CPU finds a maximum much faster than its place, so it first finds the block that holds it."""
    if not keys.is_cpu or dim != ROWS or keys.shape[1] % _BLOCK:
        return keys.max(dim)
    blocks = keys.unflatten(1, (-1, _BLOCK))
    block = blocks.amax(2).argmax(1)
    key, within = blocks[torch.arange(len(keys)), block].max(1)
    return key, block * _BLOCK + within


def accumulator_of(terms: Terms, sweep_pass: Pass, dim: int) -> Accumulator:
    kind = type(terms.values)
    if sweep_pass.picks:
        key, index = _largest(terms.values.key, dim)
        return Accumulator(kind(key=key, column=terms.values.column[index]), None, None)
    return Accumulator(kind(*[value.sum(dim) for value in terms.values]), terms.row_max, terms.candidates)


def empty_accumulator(sweep_pass: Pass, like: Tensor) -> Accumulator:
    kind = returned_type(sweep_pass.terms)
    return Accumulator(kind(*[torch.zeros_like(like)] * len(kind._fields)), None, None)


def shift_between(old: RowMax, new: RowMax) -> RowMax:
    return RowMax(old.main - new.main, old.guide - new.guide)


def merged(a: Accumulator, b: Accumulator, sweep_pass: Pass, options: Record) -> Accumulator:
    kind, first, second, row_max = type(a.sums), a.sums, b.sums, None
    if sweep_pass.picks:
        better = second.key > first.key
        return Accumulator(kind(*(torch.where(better, y, x) for x, y in zip(first, second, strict=True))), None, None)
    if a.row_max and b.row_max and sweep_pass.rescale:
        row_max = RowMax(*map(torch.maximum, a.row_max, b.row_max))
        first = sweep_pass.rescale(first, shift_between(a.row_max, row_max), options)
        second = sweep_pass.rescale(second, shift_between(b.row_max, row_max), options)
    candidates = None if a.candidates is None or b.candidates is None else a.candidates + b.candidates
    return Accumulator(kind(*map(torch.add, first, second)), row_max, candidates)


def part_of(acc: Accumulator, anchors: slice) -> Accumulator:
    sums = type(acc.sums)(*(x[anchors] for x in acc.sums))
    row_max = acc.row_max and RowMax(*(x[anchors] for x in acc.row_max))
    return Accumulator(sums, row_max, None if acc.candidates is None else acc.candidates[anchors])


def merged_at_home(context: Context, acc: Accumulator | None, ranks: Shards) -> Accumulator:
    """From each rank's accumulators for all columns to those of this rank's. A rank with no rows has none."""
    problem, sweep_pass = context.problem, context.problem.loss.sums
    zeros = context.stats.new_zeros(problem.shapes.samples.total)
    sums, row_max, candidates = acc or empty_accumulator(sweep_pass, zeros)
    fields = [*sums, *(row_max or [zeros + NO_MAX] * 2), zeros if candidates is None else candidates]
    *by_sum, main, guide, counts = ranks.exchange(torch.stack(fields, 1)).unbind(2)
    sums, row_max = type(sums)(*by_sum), None
    if sweep_pass.rescale and not problem.bounded:
        row_max = RowMax(main.amax(0), guide.amax(0))
        sums = sweep_pass.rescale(sums, shift_between(RowMax(main, guide), row_max), context.numbers.options)
    candidates = counts.sum(0) if problem.counts(sweep_pass) else None
    return Accumulator(type(sums)(*(x.sum(0) for x in sums)), row_max, candidates)


def joined(groups: list[Accumulator]) -> Accumulator:
    """The accumulators of consecutive anchors, as one."""
    first = groups[0]
    if len(groups) == 1:
        return first
    sums = type(first.sums)(*map(torch.cat, zip(*(each.sums for each in groups), strict=True)))
    row_max = first.row_max and RowMax(*map(torch.cat, zip(*(each.row_max for each in groups), strict=True)))  # type: ignore[misc]
    candidates = None if first.candidates is None else torch.cat([each.candidates for each in groups])  # type: ignore[misc]
    return Accumulator(sums, row_max, candidates)
