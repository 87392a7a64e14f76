"""Summing a tile's terms, and merging the sums of several tiles. `wcl_kernels.tally` does the same in Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from wcl_fast.tiled.tile import Terms
from wcl_kernels.maths import Pass, Peaks, Record, returned_type


class Tally(NamedTuple):
    """Partial results of a pass, with an entry for each of some anchors."""

    sums: Record
    peaks: Peaks | None
    candidates: Tensor | None


def tally_of(terms: Terms, sweep_pass: Pass, dim: int) -> Tally:
    kind = type(terms.values)
    if sweep_pass.picks:
        key, index = terms.values.key.max(dim)
        return Tally(kind(key=key, column=terms.values.column[index]), None, None)
    return Tally(kind(*[value.sum(dim) for value in terms.values]), terms.peaks, terms.candidates)


def empty_tally(sweep_pass: Pass, like: Tensor) -> Tally:
    kind = returned_type(sweep_pass.terms)
    return Tally(kind(*[torch.zeros_like(like)] * len(kind._fields)), None, None)


def shift_between(old: Peaks, new: Peaks) -> Peaks:
    return Peaks(old.main - new.main, old.guide - new.guide)


def merged(a: Tally, b: Tally, sweep_pass: Pass, options: Record) -> Tally:
    kind, first, second, peaks = type(a.sums), a.sums, b.sums, None
    if sweep_pass.picks:
        better = second.key > first.key
        return Tally(kind(*(torch.where(better, y, x) for x, y in zip(first, second, strict=True))), None, None)
    if a.peaks and b.peaks and sweep_pass.rescale:
        peaks = Peaks(*map(torch.maximum, a.peaks, b.peaks))
        first = sweep_pass.rescale(first, shift_between(a.peaks, peaks), options)
        second = sweep_pass.rescale(second, shift_between(b.peaks, peaks), options)
    candidates = None if a.candidates is None or b.candidates is None else a.candidates + b.candidates
    return Tally(kind(*map(torch.add, first, second)), peaks, candidates)


def joined(parts: list[Tally]) -> Tally:
    """The tallies of consecutive anchors, as one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    sums = type(first.sums)(*map(torch.cat, zip(*(part.sums for part in parts), strict=True)))
    peaks = first.peaks and Peaks(*map(torch.cat, zip(*(part.peaks for part in parts), strict=True)))  # type: ignore[misc]
    candidates = None if first.candidates is None else torch.cat([part.candidates for part in parts])  # type: ignore[misc]
    return Tally(sums, peaks, candidates)
