"""An anchor's partial results in one pass, and how those of several programs merge.

In memory a pass has [slots, anchors, fields] numbers: the sums, then any maxima and count. Each program that shares
an anchor's candidates has a *slot* of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels import maths
from wcl_kernels.gpu.device.records import as_mask, load_options, store_fields
from wcl_kernels.maths import Record, RowMax, Value

NO_MAX = tl.constexpr(maths.NO_MAX)
ROWS = tl.constexpr(256)  # anchors in a block of a kernel that merges them


class Accumulator(NamedTuple):
    sums: Record
    row_max: RowMax
    candidates: Value


class Slots(NamedTuple):
    """Where the accumulators of one side's anchors lie."""

    height: Value  # anchors in a slot
    size: Value  # the number of slots
    of_rows: Value  # so many are sums along the rows, and any others are a triangle's sums down the columns
    stair: Value  # each of the latter starts this many anchors after the one before
    stair_start: Value

    def arguments(self) -> dict[str, int]:
        """As a kernel takes them. Triton would specialise on the numbers in a tuple."""
        return {"slot_height": self.height, "slots": self.size, "row_slots": self.of_rows, "stair": self.stair}


@triton.jit
def slot_pointers(
    accumulators: tl.tensor, slot: tl.tensor, slot_height: int, first: tl.tensor, anchors: tl.tensor, ACC: tl.constexpr
) -> tl.tensor:
    """Pointers to the accumulators of some anchors, counted from `first`. Constant offsets cost no arithmetic."""
    return accumulators + (tl.cast(slot, tl.int64) * slot_height + first) * ACC.fields + anchors * ACC.fields


@triton.jit
def empty(SHAPE: tl.constexpr, ACC: tl.constexpr) -> Accumulator:
    sums = ()
    for _ in tl.static_range(len(ACC.sums._fields)):
        sums = sums + (tl.full(SHAPE, ACC.empty, tl.float32),)
    no_max = tl.full(SHAPE, NO_MAX, tl.float32)
    return Accumulator(ACC.sums(*sums), RowMax(no_max, no_max), tl.zeros(SHAPE, tl.float32))


@triton.jit
def load(place: tl.tensor, written: tl.tensor, ACC: tl.constexpr) -> Accumulator:
    """An empty one stands in where none has been `written`."""
    SUMS: tl.constexpr = len(ACC.sums._fields)
    nothing = empty(place.shape, ACC)
    sums = ()
    for n in tl.static_range(SUMS):
        sums = sums + (tl.load(place + n, written, ACC.empty),)
    row_max, guide_max, candidates = nothing.row_max.main, nothing.row_max.guide, nothing.candidates
    if ACC.rescale is not None:
        row_max = tl.load(place + SUMS, written, NO_MAX)
    if ACC.guide_max:
        guide_max = tl.load(place + SUMS + 1, written, NO_MAX)
    if ACC.counts:
        candidates = tl.load(place + SUMS + 2, written, 0.0)
    return Accumulator(ACC.sums(*sums), RowMax(row_max, guide_max), candidates)


@triton.jit
def store(place: tl.tensor, acc: Accumulator, wanted: tl.tensor, ACC: tl.constexpr) -> None:
    SUMS: tl.constexpr = len(ACC.sums._fields)
    store_fields(place, 1, acc.sums, wanted)
    if ACC.rescale is not None:
        tl.store(place + SUMS, acc.row_max.main, wanted)
    if ACC.guide_max:
        tl.store(place + SUMS + 1, acc.row_max.guide, wanted)
    if ACC.counts:
        tl.store(place + SUMS + 2, acc.candidates, wanted)


@triton.jit
def raised(acc: Accumulator, row_max: RowMax, options: tl.tuple, ACC: tl.constexpr) -> Accumulator:
    """The same sums, relative to their own maxima or to `row_max`, whichever are higher."""
    higher = RowMax(tl.maximum(acc.row_max.main, row_max.main), tl.maximum(acc.row_max.guide, row_max.guide))
    shift = RowMax(acc.row_max.main - higher.main, acc.row_max.guide - higher.guide)
    return Accumulator(ACC.rescale(acc.sums, shift, options), higher, acc.candidates)


@triton.jit
def added(acc: Accumulator, sums: tl.tuple, candidates: tl.tensor, ACC: tl.constexpr) -> Accumulator:
    """With `sums` that are relative to the accumulator's maxima."""
    totals = ()
    for n in tl.static_range(len(sums)):
        if ACC.picks:
            totals = totals + (tl.where(sums.key > acc.sums.key, sums[n], acc.sums[n]),)
        else:
            totals = totals + (acc.sums[n] + sums[n],)
    return Accumulator(ACC.sums(*totals), acc.row_max, acc.candidates + candidates)


@triton.jit
def merged(
    accumulators: tl.tensor, scalars: tl.tensor, rows: tl.tensor, row_count: int, slots: Slots, ACC: tl.constexpr
) -> Accumulator:
    """All slots for some rows, in a fixed order."""
    options = load_options(scalars, ACC)
    acc = empty(rows.shape, ACC)
    for slot in tl.range(slots.size, loop_unroll_factor=4):
        start = slots.stair_start + (slot - slots.of_rows + 1) * slots.stair
        written = (rows < row_count) & (as_mask(slot < slots.of_rows) | (rows >= start))
        other = load(slot_pointers(accumulators, slot, slots.height, 0, rows, ACC), written, ACC)
        if ACC.rescale is not None:
            acc = raised(acc, other.row_max, options, ACC)
            other = raised(other, acc.row_max, options, ACC)
        acc = added(acc, other.sums, other.candidates, ACC)
    return acc


@triton.jit
def settle_norms(
    accumulators: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    stride: int,
    rows: tl.tensor,
    row_count: int,
    slots: Slots,
    stores: tl.tensor,
    NORMS: tl.constexpr,
) -> tl.tuple:
    """The maxima and the norms of some anchors, from the first pass. A program that `stores` writes them as stats."""
    ACC: tl.constexpr = NORMS.acc
    acc = merged(accumulators, scalars, rows, row_count, slots, ACC)
    norms = NORMS.norms(acc.sums)
    inside = stores & (rows < row_count)
    store_fields(stats + NORMS.norms_row * stride + rows, stride, norms, inside)
    if ACC.rescale is not None:
        store_fields(stats + NORMS.row_max_row * stride + rows, stride, acc.row_max, inside)
    return acc.row_max, norms
