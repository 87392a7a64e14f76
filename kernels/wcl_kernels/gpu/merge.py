"""Two small kernels that merge the slots of a two-way sweep, which are too many to leave to the next kernel."""

import triton
import triton.language as tl

from wcl_kernels.gpu.device.accumulator import ROWS, Slots, merged, settle_norms, slot_pointers, store
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch, ceil_div
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.gpu.host.variants import norms_variant


@triton.jit(do_not_specialize=["row_count", "first_slot", "slots", "row_slots", "stair", "stair_start", "out_slot"])
def wcl_fold(
    accumulators: tl.tensor,
    scalars: tl.tensor,
    row_count: int,
    slot_height: int,
    first_slot: int,
    slots: int,
    row_slots: int,
    stair: int,
    stair_start: int,
    out_slot: int,
    VARIANT: tl.constexpr,
) -> None:
    """Merge some slots into one, which may be the first of them."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = slot_pointers(accumulators, first_slot, slot_height, 0, 0, VARIANT)
    acc = merged(first, scalars, rows, row_count, Slots(slot_height, slots, row_slots, stair, stair_start), VARIANT)
    store(slot_pointers(accumulators, out_slot, slot_height, 0, rows, VARIANT), acc, None, VARIANT)


def plan_fold(acc: Variant, anchors: int, slots: Slots, first_slot: int, out_slot: int) -> Launch:
    fixed = {"row_count": anchors, "first_slot": first_slot, "stair_start": slots.stair_start, "out_slot": out_slot}
    return Launch(wcl_fold, (ceil_div(anchors, ROWS.value),), **fixed, **slots.arguments(), VARIANT=acc, **ROW_KERNEL)


@triton.jit(do_not_specialize=["row_count", "slots", "row_slots", "stair"])
def wcl_norms(
    accumulators: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    stats_stride: int,
    row_count: int,
    slot_height: int,
    slots: int,
    row_slots: int,
    stair: int,
    VARIANT: tl.constexpr,
) -> None:
    """A triangle reads its columns' norms too, so all must be stored before it starts."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    settle_norms(
        accumulators,
        stats,
        scalars,
        stats_stride,
        rows,
        row_count,
        Slots(slot_height, slots, row_slots, stair, 0),
        True,
        VARIANT,
    )


def plan_norms(tiling: Tiling, slots: Slots) -> Launch:
    count = len(tiling.sides.first.own)
    fixed = {"stats_stride": tiling.height, "row_count": count, "VARIANT": norms_variant(tiling)}
    return Launch(wcl_norms, (ceil_div(count, ROWS.value),), **fixed, **slots.arguments(), **ROW_KERNEL)
