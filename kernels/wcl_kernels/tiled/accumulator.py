"""Summing a tile's terms, and merging the sums of several tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from wcl_kernels.maths import Pass, Record, RowMax, returned_type
from wcl_kernels.tiled.tile import Terms


class Accumulator(NamedTuple):
    """Partial results of a pass, with an entry for each of some anchors."""

    sums: Record
    row_max: RowMax | None
    candidates: Tensor | None


def accumulator_of(terms: Terms, sweep_pass: Pass, dim: int) -> Accumulator:
    kind = type(terms.values)
    if sweep_pass.picks:
        key, index = terms.values.key.max(dim)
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


def joined(groups: list[Accumulator]) -> Accumulator:
    """The accumulators of consecutive anchors, as one."""
    first = groups[0]
    if len(groups) == 1:
        return first
    sums = type(first.sums)(*map(torch.cat, zip(*(each.sums for each in groups), strict=True)))
    row_max = first.row_max and RowMax(*map(torch.cat, zip(*(each.row_max for each in groups), strict=True)))  # type: ignore[misc]
    candidates = None if first.candidates is None else torch.cat([each.candidates for each in groups])  # type: ignore[misc]
    return Accumulator(sums, row_max, candidates)
