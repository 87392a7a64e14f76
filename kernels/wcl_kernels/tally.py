"""An anchor's partial results in one pass, and how those of several programs merge.

In memory a pass has [parts, span, fields] numbers: the sums, then the peaks and the count as far as it uses them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from wcl_kernels import maths
from wcl_kernels.launch import ROW_KERNEL, Launch, ceil_div
from wcl_kernels.maths import Nothing, Pass, Peaks, Record, Value, returned_type
from wcl_kernels.problem import Problem
from wcl_kernels.records import as_mask, load_options, store_fields
from wcl_kernels.translate import Variant, for_triton

NO_PEAK = tl.constexpr(maths.NO_PEAK)
ROWS = tl.constexpr(256)  # anchors in a block of a kernel that merges them


class Tally(NamedTuple):
    sums: Record
    peaks: Peaks
    candidates: Value


class Parts(NamedTuple):
    """Where the tallies of one side's anchors lie."""

    span: Value
    size: Value  # the number of parts
    of_rows: Value  # so many are sums along the rows, and any others are a triangle's sums down the columns
    stair: Value  # each of the latter starts this many anchors after the one before
    stair_start: Value


@dataclass(frozen=True, repr=False)
class TallyVariant(Variant):
    sums: Any
    options: Any
    rescale: Any  # None if the pass finds no peaks
    guide_peak: bool
    counts: bool
    picks: bool
    empty: float  # the sums over no pair
    fields: int


def tally_variant(problem: Problem, sweep_pass: Pass) -> TallyVariant:
    loss, sums = problem.loss, returned_type(sweep_pass.terms)
    peaks = sweep_pass.rescale is not None and not problem.request.bounded
    guide_peak = peaks and sweep_pass.guide_peak
    counts = loss.counts and problem.uneven and sweep_pass is loss.sums
    return TallyVariant(
        sums=sums,
        options=loss.options if sweep_pass.reads_options else Nothing,
        rescale=for_triton(sweep_pass.rescale) if peaks else None,
        guide_peak=guide_peak,
        counts=counts,
        picks=sweep_pass.picks,
        empty=maths.NO_PEAK if sweep_pass.picks else 0.0,
        fields=len(sums._fields) + (len(Peaks._fields) + 1 if counts else peaks + guide_peak),
    )


@triton.jit
def tally_place(
    tallies: tl.tensor, part: tl.tensor, span: int, first: tl.tensor, anchors: tl.tensor, TALLY: tl.constexpr
) -> tl.tensor:
    """Pointers to the tallies of some anchors, counted from `first`. Constant offsets cost no arithmetic."""
    return tallies + (tl.cast(part, tl.int64) * span + first) * TALLY.fields + anchors * TALLY.fields


@triton.jit
def empty_tally(SHAPE: tl.constexpr, TALLY: tl.constexpr) -> Tally:
    sums = ()
    for _ in tl.static_range(len(TALLY.sums._fields)):
        sums = sums + (tl.full(SHAPE, TALLY.empty, tl.float32),)
    no_peak = tl.full(SHAPE, NO_PEAK, tl.float32)
    return Tally(TALLY.sums(*sums), Peaks(no_peak, no_peak), tl.zeros(SHAPE, tl.float32))


@triton.jit
def load_tally(place: tl.tensor, written: tl.tensor, TALLY: tl.constexpr) -> Tally:
    """An empty tally stands in where none has been `written`."""
    SUMS: tl.constexpr = len(TALLY.sums._fields)
    empty = empty_tally(place.shape, TALLY)
    sums = ()
    for n in tl.static_range(SUMS):
        sums = sums + (tl.load(place + n, written, TALLY.empty),)
    peak, guide_peak, candidates = empty.peaks.main, empty.peaks.guide, empty.candidates
    if TALLY.rescale is not None:
        peak = tl.load(place + SUMS, written, NO_PEAK)
    if TALLY.guide_peak:
        guide_peak = tl.load(place + SUMS + 1, written, NO_PEAK)
    if TALLY.counts:
        candidates = tl.load(place + SUMS + 2, written, 0.0)
    return Tally(TALLY.sums(*sums), Peaks(peak, guide_peak), candidates)


@triton.jit
def store_tally(place: tl.tensor, tally: Tally, wanted: tl.tensor, TALLY: tl.constexpr) -> None:
    SUMS: tl.constexpr = len(TALLY.sums._fields)
    store_fields(place, 1, tally.sums, wanted)
    if TALLY.rescale is not None:
        tl.store(place + SUMS, tally.peaks.main, wanted)
    if TALLY.guide_peak:
        tl.store(place + SUMS + 1, tally.peaks.guide, wanted)
    if TALLY.counts:
        tl.store(place + SUMS + 2, tally.candidates, wanted)


@triton.jit
def raised(tally: Tally, peaks: Peaks, options: tl.tuple, TALLY: tl.constexpr) -> Tally:
    """The same tally in units of its own peaks or of `peaks`, whichever are higher."""
    higher = Peaks(tl.maximum(tally.peaks.main, peaks.main), tl.maximum(tally.peaks.guide, peaks.guide))
    shift = Peaks(tally.peaks.main - higher.main, tally.peaks.guide - higher.guide)
    return Tally(TALLY.rescale(tally.sums, shift, options), higher, tally.candidates)


@triton.jit
def added(tally: Tally, sums: tl.tuple, candidates: tl.tensor, TALLY: tl.constexpr) -> Tally:
    """With `sums` that are in the tally's units."""
    totals = ()
    for n in tl.static_range(len(sums)):
        if TALLY.picks:
            totals = totals + (tl.where(sums.key > tally.sums.key, sums[n], tally.sums[n]),)
        else:
            totals = totals + (tally.sums[n] + sums[n],)
    return Tally(TALLY.sums(*totals), tally.peaks, tally.candidates + candidates)


@triton.jit
def merged(
    tallies: tl.tensor, scalars: tl.tensor, rows: tl.tensor, row_count: int, parts: Parts, TALLY: tl.constexpr
) -> Tally:
    """All parts for some rows, in a fixed order."""
    options = load_options(scalars, TALLY)
    tally = empty_tally(rows.shape, TALLY)
    for part in tl.range(parts.size, loop_unroll_factor=4):
        start = parts.stair_start + (part - parts.of_rows + 1) * parts.stair
        written = (rows < row_count) & (as_mask(part < parts.of_rows) | (rows >= start))
        other = load_tally(tally_place(tallies, part, parts.span, 0, rows, TALLY), written, TALLY)
        if TALLY.rescale is not None:
            tally = raised(tally, other.peaks, options, TALLY)
            other = raised(other, tally.peaks, options, TALLY)
        tally = added(tally, other.sums, other.candidates, TALLY)
    return tally


@triton.jit(do_not_specialize=["row_count", "first_part", "parts", "row_parts", "stair", "stair_start", "out_part"])
def wcl_fold(
    tallies: tl.tensor,
    scalars: tl.tensor,
    row_count: int,
    span: int,
    first_part: int,
    parts: int,
    row_parts: int,
    stair: int,
    stair_start: int,
    out_part: int,
    VARIANT: tl.constexpr,
) -> None:
    """Merge some parts into one, which may be the first of them."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tally_place(tallies, first_part, span, 0, 0, VARIANT)
    tally = merged(first, scalars, rows, row_count, Parts(span, parts, row_parts, stair, stair_start), VARIANT)
    store_tally(tally_place(tallies, out_part, span, 0, rows, VARIANT), tally, None, VARIANT)


def plan_fold(tally: TallyVariant, anchors: int, parts: Parts, first_part: int, out_part: int) -> Launch:
    return Launch(
        wcl_fold,
        (ceil_div(anchors, ROWS.value),),
        row_count=anchors,
        span=parts.span,
        first_part=first_part,
        parts=parts.size,
        row_parts=parts.of_rows,
        stair=parts.stair,
        stair_start=parts.stair_start,
        out_part=out_part,
        VARIANT=tally,
        **ROW_KERNEL,
    )
