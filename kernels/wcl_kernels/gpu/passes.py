"""The launches of one forward pass, and the slots into which they sum.

A two-way sweep gives CLIP both directions at once, and lets a symmetric sweep visit only its upper triangle. Its
column sums need no atomics: each row block of a launch writes a slot of its own. A large batch takes several
launches, for *bands* of row blocks, and each band's slots are *folded* into one. So memory stays linear.
"""

from typing import NamedTuple

from wcl_kernels.gpu import forward, merge
from wcl_kernels.gpu.device.accumulator import Slots
from wcl_kernels.gpu.host.launch import Launch, ceil_div
from wcl_kernels.gpu.host.products import Block, blocks_of, buffer_shape
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.gpu.host.variants import accumulator_variant
from wcl_kernels.maths import Pass


class Band(NamedTuple):
    launch: Launch  # of the loop in `forward`
    fold: Launch | None = None
    block: Block | None = None  # whose dlogits the sweep stores, in an `early` problem


class PassPlan(NamedTuple):
    bands: list[Band]
    allocated: int  # slots
    slots: Slots  # of the first side's anchors
    second_slots: int = 0  # those of the second side's, which follow them
    buffer_shape: tuple[int, int, int] | None = None  # for stored dlogits


def plan_pass(tiling: Tiling, sweep_pass: Pass, earlier_slots: int) -> PassPlan:
    """Each launch first merges the `earlier_slots` of the pass before, for its own rows."""
    if tiling.early:
        return _storing(tiling, sweep_pass)
    if tiling.triangle or (tiling.layout.directions == 2 and not tiling.shapes.sharded):
        return _two_way(tiling, sweep_pass)
    return _one_way(tiling, sweep_pass, earlier_slots)


def _one_way(tiling: Tiling, sweep_pass: Pass, earlier_slots: int) -> PassPlan:
    """A launch for each sweep, and a slot for each split of its columns."""
    bands, allocated, first_side = [], 0, 0
    for sweep in tiling.forward_sweeps():
        tile = tiling.tile("forward", sweep_pass, sweep)
        blocks = ceil_div(len(sweep.rows.own), tile.rows)
        splits = tiling.splits(tile, blocks, len(sweep.column_range))
        placing = {"first_slot": allocated, "earlier_slots": earlier_slots}
        bands.append(Band(forward.launch(tiling, sweep, sweep_pass, "forward", (blocks, splits), **placing)))
        allocated += splits
        first_side += splits if sweep.rows is tiling.sides.first else 0
    return PassPlan(bands, allocated, Slots(tiling.slot_height, first_side, first_side, 0, 0), allocated - first_side)


def _two_way(tiling: Tiling, sweep_pass: Pass) -> PassPlan:
    """The slots are the row sums of each split, then any folded column sums, then those of a band's row blocks."""
    (sweep,), height, triangle = tiling.sweeps, tiling.slot_height, tiling.triangle
    tile = tiling.tile("two-way", sweep_pass, sweep)
    blocks = ceil_div(len(sweep.rows.own), tile.rows)
    band = ceil_div(blocks, ceil_div(blocks, tiling.band_limit))
    # A triangle's programs differ in length, so it takes several waves of them to even out.
    splits = tiling.splits(tile, band, len(sweep.column_range), waves=8 if triangle else 1)
    folds, stair = band < blocks, tile.rows if triangle else 0
    folded_slot, band_slot = splits, splits + folds

    bands = []
    for first in range(0, blocks, band):
        size, top, fold = min(band, blocks - first), first * tile.rows, None
        if folds:
            folded = int(first > 0)  # the earlier bands' slot joins in
            slots = Slots(height, folded + size, folded, stair, top if triangle else 0)
            acc = accumulator_variant(tiling, sweep_pass)
            fold = merge.plan_fold(acc, len(sweep.column_range), slots, band_slot - folded, folded_slot)
        placing = {"first_row": top, "first_column_slot": band_slot}
        bands.append(Band(forward.launch(tiling, sweep, sweep_pass, "two-way", (size, splits), **placing), fold))

    column_slots = 1 if folds else band
    if triangle:  # the columns are the same anchors as the rows
        return PassPlan(bands, band_slot + band, Slots(height, splits + column_slots, splits, 0 if folds else stair, 0))
    return PassPlan(bands, band_slot + band, Slots(height, splits, splits, 0, 0), column_slots)


def _storing(tiling: Tiling, sweep_pass: Pass) -> PassPlan:
    """The only pass of a loss with fixed slopes, as blocks that also store their dlogits in a buffer."""
    (sweep,) = tiling.sweeps
    tile = tiling.tile("forward", sweep_pass, sweep)
    blocks = blocks_of(tiling, sweep, tile)
    buffer = _, most_rows, most_columns = buffer_shape(tiling, blocks)
    splits = tiling.splits(tile, most_rows // tile.rows, most_columns, waves=8)
    bands = []
    for block in blocks:
        placing = {"first_row": block.rows.start, "first_column": block.columns.start, "end_column": block.columns.stop}
        placing |= {"first_slot": block.columns.start // most_columns * splits, "block_stride": most_columns}
        grid = (len(block.rows) // tile.rows, splits)
        bands.append(Band(forward.launch(tiling, sweep, sweep_pass, "forward", grid, **placing), block=block))
    slots = ceil_div(len(sweep.column_range), most_columns) * splits
    return PassPlan(bands, slots, Slots(tiling.slot_height, slots, slots, 0, 0), buffer_shape=buffer)
