"""The backward loop: rebuild each pair's dlogit, ∂loss/∂logit, and add Σ_j dlogit_ij · operand_j to row i's grad_acc.

A dlogit is the sum of what the row's loss and the column's loss owe to the pair. So a program finishes its own rows,
and needs no atomics. Rows too wide to stay on chip leave no room for a grad_acc either, and the loop then stores the
dlogits for `host.products`. It loads the cosines that the forward sweep has kept, and multiplies for the others.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wcl_kernels import tiles
from wcl_kernels.gpu.device import blocks, kept, limits, pairs
from wcl_kernels.gpu.device.pairs import Constants, Dots, Source, Stats
from wcl_kernels.gpu.device.records import as_mask
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import Launch, ceil_div, kernel_name
from wcl_kernels.gpu.host.products import Block, blocks_of, buffer_shape
from wcl_kernels.gpu.host.tiling import SWEEP_SIZES, Tiling, visited_columns
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.gpu.host.variants import pairs_variant, sloped_terms
from wcl_kernels.problem import BySide, Sweep, padded
from wcl_kernels.tiles import TileConfig

_LONGEST_GRID = 2**16 - 1  # CUDA's limit on the second axis; past it, a program takes several tiles
_DEPTH = 64  # for a tile that the table keeps on chip, where the dlogits must be stored all the same


@triton.jit
def _owed(
    dots: Dots, anchor: Stats, slopes: tl.tuple, candidate: Stats, constants: Constants, VARIANT: tl.constexpr
) -> tl.tensor:
    """∂(the anchor's loss)/∂logit."""
    PAIRS: tl.constexpr = VARIANT.pairs
    dots = pairs.adjusted(dots, anchor, candidate, constants, PAIRS)
    dlogits = pairs.weighted_sum(pairs.terms_of(dots, anchor, candidate, constants, PAIRS), slopes, VARIANT)
    if PAIRS.ruled:
        rule = pairs.rule_for(dots, anchor, candidate, constants, PAIRS)
        dlogits = tl.where(rule.summed, dlogits * rule.weight, 0.0)
    return dlogits


@triton.jit
def _store_grad_acc(corner: tl.tensor, grad_acc: tl.tensor, adds: tl.tensor) -> None:
    """In two pieces, since the registers cannot hold both the grad_acc and all that it is added to."""
    ROWS: tl.constexpr = grad_acc.shape[0]
    HALF: tl.constexpr = grad_acc.shape[1] // 2
    pieces = blocks.left_and_right(grad_acc)
    for n in tl.static_range(2):
        place = corner + tl.arange(0, ROWS)[:, None] * (2 * HALF) + n * HALF + tl.arange(0, HALF)[None, :]
        tl.store(place, pieces[n] + tl.load(place, adds, 0.0))


@triton.jit(repr=kernel_name, do_not_specialize=[*SWEEP_SIZES, "adds", "band"])
def _backward(
    operands: tl.tensor,
    guides: tl.tensor,
    ids: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    weight_constants: tl.tuple,
    out: tl.tensor,
    cosines: tl.tensor,
    band_limits: tl.tensor,
    grad_accs: tl.tuple,
    stats_stride: int,
    row_start: int,
    row_count: int,
    column_start: int,
    lowest_column: int,
    column_count: int,
    diagonal: int,
    views: int,
    first_row: int,
    first_column: int,
    end_column: int,
    width: int,
    guide_width: int,
    slot_stride: tl.int64,
    block_stride: int,
    adds: int,
    window: tl.tuple,
    band: tl.tensor,
    grad_acc_heights: tl.tuple,
    VARIANT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out` is a block of dlogits if the rows are streamed, and otherwise the grad_acc, to which a launch may add.

    Only a sweep over kept cosines has `cosines`, and only one over a band has `band_limits` and `grad_accs`. A band's
    dlogits take the place of its cosines, so `out` is then the same memory.
    """
    if band_limits is not None:
        limits.rescale(grad_accs, grad_acc_heights, width, band_limits, band)
    PAIRS: tl.constexpr = VARIANT.pairs
    SLOPES: tl.constexpr = len(VARIANT.sloped_terms)
    DEPTH: tl.constexpr = PAIRS.depth
    IN_PAIRS: tl.constexpr = PAIRS.stats_in_pairs
    top = first_row + tl.program_id(0) * BLOCK_M
    own = row_start + tl.minimum(top + tl.arange(0, BLOCK_M), row_count - 1)
    source = Source(operands, guides, ids, width, guide_width, column_start)
    row_block = pairs.load_row_block(source, own, PAIRS)
    constants = pairs.load_constants(scalars, weight_constants, PAIRS)
    extent = blocks.Extent(row_count, lowest_column, column_count, diagonal, views)
    slopes = VARIANT.slopes_row * stats_stride
    row_stats = pairs.load_stats(stats, own, stats_stride, 1, False, PAIRS)
    row_slopes = pairs.load_vectors(stats + slopes, own, stats_stride, SLOPES, 1, False)
    if cosines is not None:
        lengths = kept.row_lengths(stats, own, stats_stride, constants.scalars, PAIRS)
    if not PAIRS.streamed:
        grad_acc = tl.zeros((BLOCK_M, DEPTH), tl.float32)

    SLICES: tl.constexpr = PAIRS.slices
    SLICE: tl.constexpr = BLOCK_N // SLICES
    start, stop = blocks.column_range(first_column, end_column, BLOCK_N)
    for tile_left in range(start, stop, BLOCK_N):
        main = None
        if cosines is not None:
            place = cosines + kept.corner_of(window, top, tile_left)
            columns = stats + tl.multiple_of(column_start + tile_left, BLOCK_N)
            main = kept.load(place, window, lengths, columns, stats_stride, BLOCK_M, BLOCK_N, PAIRS)
        tile, candidates = pairs.multiply(row_block, source, tile_left, main, BLOCK_N, PAIRS)
        if band_limits is not None:
            tl.debug_barrier()  # another thread may store what this one has loaded
        for n in tl.static_range(SLICES):
            left = tile_left + n * SLICE if n > 0 else tile_left
            dots = pairs.slice_of(tile, n, row_block, source, left, PAIRS)
            first, across = stats + column_start + tl.multiple_of(left, SLICE), tl.arange(0, SLICE)
            column_stats = pairs.load_stats(first, across, stats_stride, 0, IN_PAIRS, PAIRS)
            if VARIANT.column_anchors:
                column_slopes = pairs.load_vectors(first + slopes, across, stats_stride, SLOPES, 0, IN_PAIRS)
                owed = _owed(dots, column_stats, column_slopes, row_stats, constants, VARIANT)
                if VARIANT.row_anchors:
                    owed += _owed(dots, row_stats, row_slopes, column_stats, constants, VARIANT)
            else:
                owed = _owed(dots, row_stats, row_slopes, column_stats, constants, VARIANT)
            if blocks.needs_mask(top, left, extent, BLOCK_M, SLICE):
                owed = tl.where(blocks.inside_extent(top, left, extent, BLOCK_M, SLICE), owed, 0.0)

            if band_limits is not None:
                corner = out + kept.corner_of(window, top, left)
                blocks.store_dlogits(corner, window.columns, kept.half_size(window), owed, PAIRS.exact)
            elif PAIRS.streamed:
                corner = out + (top - first_row) * block_stride + tl.multiple_of(left - first_column, SLICE)
                blocks.store_dlogits(corner, block_stride, slot_stride, owed, PAIRS.exact)
            else:
                grad_acc = blocks.add_product(grad_acc, blocks.split_halves(owed), candidates, PAIRS.exact)

    if not PAIRS.streamed:
        corner = out + tl.program_id(1).to(tl.int64) * slot_stride + top.to(tl.int64) * DEPTH
        _store_grad_acc(corner, grad_acc, as_mask(adds != 0))


class BackwardPlan(NamedTuple):
    grad_acc_shapes: BySide  # [slots, padded own rows, padded width] of float32, to be summed over the slots
    on_chip: list[tuple[str, Launch]]  # with the side whose grad_acc it writes
    stored: list[tuple[Block, Launch]]
    buffer_shape: tuple[int, int, int]
    zeroed: bool  # the grad_accs must start at zero


def grad_acc_shapes(tiling: Tiling, slots: dict[str, int]) -> BySide:
    def shape(name: str, rows: int) -> tuple[int, int, int]:
        return slots.get(name, 1), tiles.padded_rows(rows), tiling.width

    return BySide(*(shape(side.name, len(side.own)) if side and side.needs_grad else None for side in tiling.sides))


def _launch(tiling: Tiling, sweep: Sweep, tile: TileConfig, grid: tuple[int, int], **placing: Any) -> Launch:
    variant = Variant(
        name=tiling.kernel_name("backward", tiling.loss.sums, sweep),
        pairs=pairs_variant(tiling, sweep, tiling.loss.sums, tile, "backward"),
        sloped_terms=sloped_terms(tiling),
        slopes_row=tiling.stats_rows.slopes,
        row_anchors=sweep.rows.anchors,  # the rows have losses
        column_anchors=sweep.columns.anchors,
    )
    fixed = tiling.sweep_arguments(sweep, tile) | {"slot_stride": 0, "block_stride": 0, "adds": 0}
    fixed |= {"window": tiling.kept_window(sweep, 0), "band": None, "grad_acc_heights": None}
    if tiling.loss.by_id and not tiling.multiplies("backward", sweep) and runtime.architecture() // 10 == 10:
        fixed["maxnreg"] = 128  # or ptxas spills a register there, to fit more programs
    keys = tiling.tile_keys("backward", tiling.loss.sums, sweep)
    return Launch(_backward, grid, keys, **fixed | placing, VARIANT=variant)


def _block_launch(tiling: Tiling, block: Block, tile: TileConfig, **placing: Any) -> Launch:
    placing |= {"first_row": block.rows.start, "first_column": block.columns.start, "end_column": block.columns.stop}
    grid = (len(block.rows) // tile.rows, min(len(block.columns) // tile.columns, _LONGEST_GRID))
    return _launch(tiling, block.sweep, tile, grid, **placing)


def plan_band(tiling: Tiling, band: int, rows: range) -> list[tuple[Block, Launch]]:
    """A launch for each sweep, which turns a band's cosines into dlogits. Only the first may rescale the grad_accs."""
    heights = tuple(tiles.padded_rows(len(side.own)) for side in tiling.sides if side and side.needs_grad)
    found: list[tuple[Block, Launch]] = []
    for sweep in (each._replace(kept=True) for each in tiling.backward_sweeps(share_blocks=True)):
        tile = tiling.tile("backward", tiling.loss.sums, sweep)
        columns = range(padded(len(sweep.column_range), tile.columns))
        block = Block(sweep, range(rows.start, padded(rows.stop, tile.rows)), columns)
        placing = {"window": tiling.kept_window(sweep, rows.start), "band": 0 if found else band}
        found.append((block, _block_launch(tiling, block, tile, **placing, grad_acc_heights=heights)))
    return found


def _plan_on_chip(tiling: Tiling, sweeps: dict[Sweep, TileConfig]) -> BackwardPlan:
    longest = max(len(sweep.column_range) for sweep in sweeps)
    slots: dict[str, int] = {}
    launches = []
    for sweep, tile in sweeps.items():
        name, row_blocks, columns = sweep.rows.name, ceil_div(len(sweep.rows.own), tile.rows), visited_columns(sweep)
        adds = name in slots
        splits = slots.setdefault(name, tiling.splits(tile, row_blocks, longest))
        # Tensor cores truncate as they accumulate, so a long sum is carried in memory from launch to launch.
        chain = tiles.tuning.chain * ceil_div(splits, tiles.tuning.splits)  # the splits share it
        for left in range(columns.start, max(columns.stop, columns.start + 1), chain):
            placing = {"first_row": 0, "first_column": left, "end_column": min(left + chain, columns.stop)}
            placing |= {"slot_stride": tiles.padded_rows(len(sweep.rows.own)) * tiling.width}
            launches.append((name, _launch(tiling, sweep, tile, (row_blocks, splits), **placing, adds=int(adds))))
            adds = True
    unreached = any(side and side.needs_grad and side.name not in slots for side in tiling.sides)
    return BackwardPlan(grad_acc_shapes(tiling, slots), launches, [], (0, 0, 0), unreached)


def _plan_stored(tiling: Tiling, depth: int) -> BackwardPlan:
    tiles_by_block: dict[Block, TileConfig] = {}
    for sweep in tiling.backward_sweeps(share_blocks=True):
        for part, rows in tiling.parts(sweep, range(len(sweep.rows.own))).items():
            tile = tiling.tile("backward", tiling.loss.sums, part)
            tile = tile if tile.depth else tile._replace(depth=depth)
            tiles_by_block |= dict.fromkeys(blocks_of(tiling, part, tile, rows), tile)
    buffer = _, most_rows, most_columns = buffer_shape(tiling, list(tiles_by_block))
    strides = {"slot_stride": most_rows * most_columns, "block_stride": most_columns}
    stored = [(block, _block_launch(tiling, block, tile, **strides)) for block, tile in tiles_by_block.items()]
    return BackwardPlan(grad_acc_shapes(tiling, {}), [], stored, buffer, True)


def plan_backward(tiling: Tiling) -> BackwardPlan:
    if tiling.early:  # the forward pass makes the grad_accs
        return BackwardPlan(grad_acc_shapes(tiling, {}), [], [], (0, 0, 0), zeroed=True)
    one_sided = tiling.backward_sweeps(share_blocks=False)
    sweeps = {sweep: tiling.tile("backward", tiling.loss.sums, sweep) for sweep in one_sided}
    depth = max((tile.depth for tile in sweeps.values()), default=0)
    # On chip, the candidates of one rectangle would need a sweep of their own, which is a second rectangle.
    shares_blocks = tiling.request.one_rectangle and any(sweep.rows is not tiling.sides.first for sweep in sweeps)
    if sweeps and not (depth or shares_blocks or tiling.request.wanted.candidate_bias):
        return _plan_on_chip(tiling, sweeps)
    return _plan_stored(tiling, depth or _DEPTH)
