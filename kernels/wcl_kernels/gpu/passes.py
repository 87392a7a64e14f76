"""The launches of one forward pass, and the slots into which they sum.

A two-way sweep gives CLIP both directions at once, and lets a symmetric sweep visit only its upper triangle. Its
column sums need no atomics: each row block of a launch writes a slot of its own. A large batch takes several
launches, for *bands* of row blocks, and each band's slots are *folded* into one. So memory stays linear.
"""

from typing import NamedTuple

from wcl_kernels import tiles
from wcl_kernels.gpu import forward, merge
from wcl_kernels.gpu.device.accumulator import Slots
from wcl_kernels.gpu.host.launch import Launch, ceil_div
from wcl_kernels.gpu.host.products import Block, blocks_of, buffer_shape
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.gpu.host.variants import accumulator_variant
from wcl_kernels.maths import Pass
from wcl_kernels.problem import Sweep
from wcl_kernels.tiles import TileConfig


class Band(NamedTuple):
    """One launch of a sweep, and what must follow it."""

    launch: Launch  # of the loop in `forward`
    fold: Launch | None = None
    block: Block | None = None  # whose dlogits the sweep stores, in a problem that `stores_dlogits`
    kept: bool = False  # the sweep stores its cosines


class PassPlan(NamedTuple):
    bands: list[Band]
    allocated: int  # slots
    slots: Slots  # of the first side's anchors
    second_slots: int = 0  # those of the second side's, which follow them
    buffer_shape: tuple[int, int, int] | None = None  # for stored dlogits
    folded_slot: int = 0  # which holds this rank's sums for all columns, in a problem that `shares_columns`


def plan_pass(tiling: Tiling, sweep_pass: Pass, earlier_slots: int, anchors: range) -> PassPlan:
    """For some of each side's own `anchors`. A launch first merges the `earlier_slots` of the pass before."""
    if tiling.stores_dlogits:
        return _storing(tiling, sweep_pass)
    if tiling.triangle or (tiling.layout.directions == 2 and tiling.mutual):
        return _two_way(tiling, sweep_pass, anchors)
    return _one_way(tiling, sweep_pass, earlier_slots, anchors)


class _Rows(NamedTuple):
    """The row blocks of one launch."""

    sweep: Sweep
    tile: TileConfig
    top: int
    blocks: int


def _in_launches(tiling: Tiling, direction: str, sweep_pass: Pass, sweep: Sweep, anchors: range) -> list[_Rows]:
    """Anchors whose cosines are kept have launches of their own. Even no anchors get one, which does nothing."""
    found = []
    for part, rows in tiling.parts(sweep, anchors).items():
        tile = tiling.tile(direction, sweep_pass, part)
        blocks = band = ceil_div(len(rows), tile.rows)
        if direction == "two-way" and blocks:
            band = ceil_div(blocks, ceil_div(blocks, tiling.band_limit))
        firsts = range(0, blocks, band) if blocks else [0]
        found += [_Rows(part, tile, rows.start + first * tile.rows, min(band, blocks - first)) for first in firsts]
    return found


def _splits(tiling: Tiling, launches: list[_Rows]) -> int:
    # A triangle's programs differ in length, so it takes several waves of them to even out.
    columns, waves = len(launches[0].sweep.column_range), 8 if tiling.triangle else 1
    return tiling.common_splits([(each.tile, each.blocks) for each in launches], columns, waves)


def _one_way(tiling: Tiling, sweep_pass: Pass, earlier_slots: int, anchors: range) -> PassPlan:
    """A slot for each split of each sweep's columns."""
    bands, allocated, first_side = [], 0, 0
    for sweep in tiling.forward_sweeps():
        launches = _in_launches(tiling, "forward", sweep_pass, sweep, anchors)
        splits = _splits(tiling, launches)
        for each in launches:
            placing = {"first_row": each.top, "first_slot": allocated, "earlier_slots": earlier_slots}
            launch = forward.launch(tiling, each.sweep, sweep_pass, "forward", (each.blocks, splits), **placing)
            bands.append(Band(launch, kept=each.sweep.kept))
        allocated += splits
        first_side += splits if sweep.rows is tiling.sides.first else 0
    return PassPlan(bands, allocated, Slots(tiling.slot_height, first_side, first_side, 0, 0), allocated - first_side)


def _two_way(tiling: Tiling, sweep_pass: Pass, anchors: range) -> PassPlan:
    """The slots are the row sums of each split, then any folded column sums, then those of a band's row blocks."""
    (sweep,), height, triangle = tiling.sweeps, tiling.slot_height, tiling.triangle
    launches = _in_launches(tiling, "two-way", sweep_pass, sweep, anchors)
    splits, band = _splits(tiling, launches), max(each.blocks for each in launches)
    folds, stair = len(launches) > 1 or tiling.shares_columns, launches[0].tile.rows if triangle else 0
    folded_slot, band_slot = splits, splits + folds

    bands = []
    for each in launches:
        fold = None
        if folds:
            folded = int(each.top > 0)  # the earlier bands' slot joins in
            slots = Slots(height, folded + each.blocks, folded, stair, each.top if triangle else 0)
            acc = accumulator_variant(tiling, sweep_pass)
            fold = merge.plan_fold(acc, len(sweep.column_range), slots, band_slot - folded, folded_slot)
        placing = {"first_row": each.top, "first_column_slot": band_slot}
        launch = forward.launch(tiling, each.sweep, sweep_pass, "two-way", (each.blocks, splits), **placing)
        bands.append(Band(launch, fold, kept=each.sweep.kept))

    column_slots = 1 if folds else band
    if triangle:  # the columns are the same anchors as the rows
        return PassPlan(bands, band_slot + band, Slots(height, splits + column_slots, splits, 0 if folds else stair, 0))
    if tiling.shares_columns:  # the row sums and every rank's column sums move to slots that hold only the home rows
        height, column_slots = tiles.padded_rows(len(sweep.rows.own)), tiling.shapes.ranks
    return PassPlan(bands, band_slot + band, Slots(height, splits, splits, 0, 0), column_slots, folded_slot=folded_slot)


def _storing(tiling: Tiling, sweep_pass: Pass) -> PassPlan:
    """The only pass of a loss with fixed slopes, as blocks that also store their dlogits in a buffer."""
    (sweep,) = tiling.sweeps
    tile = tiling.tile("forward", sweep_pass, sweep)
    blocks = blocks_of(tiling, sweep, tile, range(len(sweep.rows.own)))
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
