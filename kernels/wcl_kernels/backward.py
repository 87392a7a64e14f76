"""The backward loop: rebuild each pair's coefficient ∂loss/∂logit, and pull the rows along the columns.

A coefficient is the sum of what the row's loss and the column's loss owe to the pair. So a program finishes its own
rows' pull, and needs no atomics. Rows too wide to stay on chip leave no room for the pull either, and the loop then
stores the coefficients for `products`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from wcl_kernels import tiles
from wcl_kernels.blocks import (
    Extent,
    add_product,
    column_range,
    inside_extent,
    left_and_right,
    needs_mask,
    split_halves,
    store_coefficients,
)
from wcl_kernels.launch import Launch, ceil_div, kernel_name
from wcl_kernels.pairs import (
    Constants,
    Dots,
    PairsVariant,
    Stats,
    hold_rows,
    load_constants,
    load_stats,
    load_vectors,
    multiply,
    pairs_variant,
    rule_for,
    slice_of,
    sloped_terms,
    terms_of,
    weighted_sum,
)
from wcl_kernels.problem import BySide, Given, Sweep
from wcl_kernels.products import StoredBlock, blocks_of, buffer_shape
from wcl_kernels.records import as_mask
from wcl_kernels.shapes import SWEEP_SIZES, Shapes, visited_columns
from wcl_kernels.tiles import Tile
from wcl_kernels.translate import Variant


@dataclass(frozen=True, repr=False)
class BackwardVariant(Variant):
    name: str
    pairs: PairsVariant
    sloped_terms: tuple[int, ...]
    slopes_row: int
    row_anchors: bool  # the rows have losses
    column_anchors: bool


@triton.jit
def _owed(
    dots: Dots, anchor: Stats, slopes: tl.tuple, candidate: Given, constants: Constants, VARIANT: tl.constexpr
) -> tl.tensor:
    """∂(the anchor's loss)/∂logit."""
    PAIRS: tl.constexpr = VARIANT.pairs
    coefficients = weighted_sum(terms_of(dots, anchor, constants, PAIRS), slopes, VARIANT)
    if PAIRS.ruled:
        rule = rule_for(dots, anchor.given, candidate, constants, PAIRS)
        coefficients = tl.where(rule.summed, coefficients * rule.weight, 0.0)
    return coefficients


@triton.jit
def _store_pull(corner: tl.tensor, pull: tl.tensor, adds: tl.tensor) -> None:
    """In two halves, since the registers cannot hold both the pull and all that it is added to."""
    ROWS: tl.constexpr = pull.shape[0]
    HALF: tl.constexpr = pull.shape[1] // 2
    halves = left_and_right(pull)
    for n in tl.static_range(2):
        place = corner + tl.arange(0, ROWS)[:, None] * (2 * HALF) + n * HALF + tl.arange(0, HALF)[None, :]
        tl.store(place, halves[n] + tl.load(place, adds, 0.0))


@triton.jit(repr=kernel_name, do_not_specialize=[*SWEEP_SIZES, "adds"])
def _backward(
    operands: tl.tensor,
    guides: tl.tensor,
    ids: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    weight_constants: tl.tuple,
    out: tl.tensor,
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
    part_stride: tl.int64,
    block_stride: int,
    adds: int,
    VARIANT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out` is a block of coefficients if the rows are streamed, and otherwise the pull, to which a launch may add."""
    PAIRS: tl.constexpr = VARIANT.pairs
    SLOPES: tl.constexpr = len(VARIANT.sloped_terms)
    DEPTH: tl.constexpr = PAIRS.depth
    IN_PAIRS: tl.constexpr = BLOCK_N == 128 and not PAIRS.streamed
    top = first_row + tl.program_id(0) * BLOCK_M
    sources = row_start + tl.minimum(top + tl.arange(0, BLOCK_M), row_count - 1)
    held = hold_rows(operands, guides, ids, sources, width, guide_width, PAIRS)
    constants = load_constants(scalars, weight_constants, PAIRS)
    extent = Extent(row_count, lowest_column, column_count, diagonal, views)
    slopes = VARIANT.slopes_row * stats_stride
    row_stats = load_stats(stats, sources, stats_stride, 1, False, PAIRS)
    row_slopes = load_vectors(stats + slopes, sources, stats_stride, SLOPES, 1, False)
    if not PAIRS.streamed:
        pull = tl.zeros((BLOCK_M, DEPTH), tl.float32)

    SLICES: tl.constexpr = PAIRS.slices
    SLICE: tl.constexpr = BLOCK_N // SLICES
    start, stop = column_range(first_column, end_column, BLOCK_N)
    for tile_left in range(start, stop, BLOCK_N):
        tile, candidates = multiply(
            held, operands, guides, ids, column_start, tile_left, width, guide_width, BLOCK_N, PAIRS
        )
        for n in tl.static_range(SLICES):
            left = tile_left + n * SLICE if n > 0 else tile_left
            dots = slice_of(tile, n, held, ids, column_start, left, PAIRS)
            first, across = stats + column_start + tl.multiple_of(left, SLICE), tl.arange(0, SLICE)
            column_stats = load_stats(first, across, stats_stride, 0, IN_PAIRS, PAIRS)
            if VARIANT.column_anchors:
                column_slopes = load_vectors(first + slopes, across, stats_stride, SLOPES, 0, IN_PAIRS)
                owed = _owed(dots, column_stats, column_slopes, row_stats.given, constants, VARIANT)
                if VARIANT.row_anchors:
                    owed += _owed(dots, row_stats, row_slopes, column_stats.given, constants, VARIANT)
            else:
                owed = _owed(dots, row_stats, row_slopes, column_stats.given, constants, VARIANT)
            if needs_mask(top, left, extent, BLOCK_M, SLICE):
                owed = tl.where(inside_extent(top, left, extent, BLOCK_M, SLICE), owed, 0.0)

            if PAIRS.streamed:
                corner = out + (top - first_row) * block_stride + tl.multiple_of(left - first_column, SLICE)
                store_coefficients(corner, block_stride, part_stride, owed, PAIRS.exact)
            else:
                pull = add_product(pull, split_halves(owed), candidates, PAIRS.exact)

    if not PAIRS.streamed:
        corner = out + tl.program_id(1).to(tl.int64) * part_stride + top.to(tl.int64) * DEPTH
        _store_pull(corner, pull, as_mask(adds != 0))


class OnChip(NamedTuple):
    side: str  # whose pull it writes
    launch: Launch


class BackwardPlan(NamedTuple):
    pull_shapes: BySide  # [parts, padded own rows, padded width] of float32, to be summed over the parts
    on_chip: list[OnChip]
    stored: list[StoredBlock]
    buffer_shape: tuple[int, int, int]
    zeroed: bool  # the pulls must start at zero


def pull_shapes(shapes: Shapes, parts: dict[str, int]) -> BySide:
    def shape(name: str, rows: int) -> tuple[int, int, int]:
        return parts.get(name, 1), tiles.padded_rows(rows), shapes.width

    return BySide(*(shape(side.name, len(side.own)) if side and side.pulled else None for side in shapes.sides))


def _launch(shapes: Shapes, sweep: Sweep, tile: Tile, grid: tuple[int, int], **placing: Any) -> Launch:
    variant = BackwardVariant(
        name=shapes.kernel_name("backward", shapes.loss.sums, sweep),
        pairs=pairs_variant(shapes, sweep, shapes.loss.sums, tile),
        sloped_terms=sloped_terms(shapes),
        slopes_row=shapes.stats_rows.slopes,
        row_anchors=sweep.rows.anchors,
        column_anchors=sweep.columns.anchors,
    )
    return Launch(_backward, grid, **shapes.sweep_arguments(sweep, tile), **placing, VARIANT=variant)


def _plan_on_chip(shapes: Shapes, sweeps: dict[Sweep, Tile]) -> BackwardPlan:
    longest = max(len(sweep.span) for sweep in sweeps)
    parts: dict[str, int] = {}
    launches = []
    for sweep, tile in sweeps.items():
        name, blocks, columns = sweep.rows.name, ceil_div(len(sweep.rows.own), tile.rows), visited_columns(sweep)
        adds = name in parts
        splits = parts.setdefault(name, shapes.splits(tile, blocks, longest))
        # Tensor cores truncate as they accumulate, so a long sum is carried in memory from launch to launch.
        for left in range(columns.start, max(columns.stop, columns.start + 1), tiles.tuning.chain):
            placing = {"first_row": 0, "first_column": left, "end_column": min(left + tiles.tuning.chain, columns.stop)}
            placing |= {"part_stride": tiles.padded_rows(len(sweep.rows.own)) * shapes.width, "block_stride": 0}
            launches.append(OnChip(name, _launch(shapes, sweep, tile, (blocks, splits), **placing, adds=int(adds))))
            adds = True
    unreached = any(side and side.pulled and side.name not in parts for side in shapes.sides)
    return BackwardPlan(pull_shapes(shapes, parts), launches, [], (0, 0, 0), unreached)


def _plan_stored(shapes: Shapes, sweeps: dict[Sweep, Tile]) -> BackwardPlan:
    blocks = [block for sweep, tile in sweeps.items() for block in blocks_of(shapes, sweep, tile)]
    buffer = _, most_rows, most_columns = buffer_shape(shapes, blocks)
    stored = []
    for block in blocks:
        tile = sweeps[block.sweep]
        placing = {"first_row": block.rows.start, "first_column": block.columns.start, "end_column": block.columns.stop}
        placing |= {"part_stride": most_rows * most_columns, "block_stride": most_columns, "adds": 0}
        grid = (len(block.rows) // tile.rows, len(block.columns) // tile.columns)
        stored.append(StoredBlock(block, _launch(shapes, block.sweep, tile, grid, **placing)))
    return BackwardPlan(pull_shapes(shapes, {}), [], stored, buffer, True)


def plan_backward(shapes: Shapes) -> BackwardPlan:
    def tiled(share_blocks: bool) -> dict[Sweep, Tile]:
        return {
            sweep: shapes.tile("backward", shapes.loss.sums, sweep) for sweep in shapes.backward_sweeps(share_blocks)
        }

    sweeps = tiled(share_blocks=False)
    if sweeps and not any(tile.depth for tile in sweeps.values()):
        return _plan_on_chip(shapes, sweeps)
    depth = max((tile.depth for tile in sweeps.values()), default=0)
    return _plan_stored(shapes, {sweep: tile._replace(depth=depth) for sweep, tile in tiled(share_blocks=True).items()})
