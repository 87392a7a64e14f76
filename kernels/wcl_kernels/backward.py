"""The backward loop: rebuild each pair's coefficient ∂loss/∂logit, and pull the anchors along the candidates.

A coefficient is the sum of what the row's loss and the column's loss owe to the pair. So a program
finishes its own rows' gradient, and needs no atomics.

Rows too wide to stay on chip leave no room for that sum either. The loop then stores blocks of
coefficients of a fixed size, and cuBLAS multiplies each block with the operands on both its sides.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wcl_kernels import launch, runtime, terms, tiles
from wcl_kernels.blocks import (
    add_product,
    column_range,
    kept_pairs,
    load_anchors,
    load_scalars,
    load_stats,
    load_stats_in_pairs,
    needs_mask,
    split_halves,
    tile_dots,
)
from wcl_kernels.sweep import Sweep
from wcl_kernels.tiles import Tile


@triton.jit(repr=launch.kernel_name, do_not_specialize=[*launch.SIZES, "first_row", "first_column", "last_column"])
def _backward(
    anchors: tl.tensor,
    biased_anchors: tl.tensor,
    candidates: tl.tensor,
    biased_candidates: tl.tensor,
    labels: tl.tensor,
    row_stats: tl.tensor,
    column_stats: tl.tensor,
    out: tl.tensor,
    rate: tl.tensor,
    offset: tl.tensor,
    parameter: float,
    row_stats_stride: int,
    column_stats_stride: int,
    part_stride: tl.int64,
    out_stride: int,
    row_start: int,
    row_count: int,
    column_count: int,
    diagonal: int,
    shift: int,
    first_row: int,
    first_column: int,
    last_column: int,
    width: int,
    biased_width: int,
    NAME: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    STATS: tl.constexpr,
    SPAN: tl.constexpr,
    BIASED_SPAN: tl.constexpr,
    STREAMED: tl.constexpr,
    EXACT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    BOUNDED: tl.constexpr = rate is None
    top = first_row + tl.program_id(0) * BLOCK_M
    rows = top + tl.arange(0, BLOCK_M)
    sources = row_start + tl.minimum(rows, row_count - 1)
    main = load_anchors(anchors, sources, width, SPAN, STREAMED, EXACT)
    if biased_anchors is not None:
        biased = load_anchors(biased_anchors, sources, biased_width, BIASED_SPAN, STREAMED, EXACT)
    if labels is not None:
        row_labels = tl.load(labels + sources)
    if row_stats is not None:
        own_stats = load_stats(row_stats, row_stats_stride, rows, STATS, 1)
    k = load_scalars(rate, offset, parameter)
    extent = (row_count, column_count, diagonal, shift)
    if not STREAMED:
        pull = tl.zeros((BLOCK_M, SPAN), tl.float32)

    start, stop = column_range(first_column, last_column, BLOCK_N)
    for left in range(start, stop, BLOCK_N):
        columns = tl.multiple_of(left, BLOCK_N) + tl.arange(0, BLOCK_N)
        dots, parts = tile_dots(main, candidates, left, width, BLOCK_N, STREAMED, EXACT)
        biased_dots, alike = dots, dots
        if biased_anchors is not None:
            biased_dots = tile_dots(biased, biased_candidates, left, biased_width, BLOCK_N, STREAMED, EXACT)[0]
        if labels is not None:
            alike = row_labels[:, None] == tl.load(labels + columns)[None, :]
        pair = (dots, biased_dots, alike, columns[None, :])
        if column_stats is None:
            own, common = COEFFICIENTS(pair, own_stats, k, BOUNDED)
        else:
            if BLOCK_N == 128 and not STREAMED:
                other_stats = load_stats_in_pairs(column_stats, column_stats_stride, columns, STATS)
            else:
                other_stats = load_stats(column_stats, column_stats_stride, columns, STATS, 0)
            own, common = COEFFICIENTS(pair, other_stats, k, BOUNDED)
            if row_stats is not None:
                own = own + COEFFICIENTS(pair, own_stats, k, BOUNDED)[0]
        tile = own * common
        if needs_mask(top, left, extent, BLOCK_M, BLOCK_N):
            tile = tl.where(kept_pairs(top, left, extent, BLOCK_M, BLOCK_N), tile, 0.0)

        halves = split_halves(tile)
        if STREAMED:
            corner = out + (top - first_row) * out_stride + tl.multiple_of(left - first_column, BLOCK_N)
            place = corner + tl.arange(0, BLOCK_M)[:, None] * out_stride + tl.arange(0, BLOCK_N)[None, :]
            tl.store(place, halves[0])
            if EXACT:
                tl.store(place + part_stride, halves[1])
        else:
            pull = add_product(pull, halves, parts, EXACT)

    if not STREAMED:
        corner = out + tl.program_id(1).to(tl.int64) * part_stride + top.to(tl.int64) * SPAN
        tl.store(corner + tl.arange(0, BLOCK_M)[:, None] * SPAN + tl.arange(0, SPAN)[None, :], pull)


class _Launcher:
    def __init__(self, sweep: Sweep, tile: Tile) -> None:
        self.sweep, self.tile = sweep, tile
        self.arguments = launch.arguments(sweep, tile, "backward", sweep.columns.stats is not None)

    def __call__(self, out: Tensor, rows: slice, columns: slice, splits: int) -> None:
        _backward[launch.ceil_div(rows.stop - rows.start, self.tile.rows), splits](
            **self.arguments,
            out=out,
            part_stride=out.stride(0),
            out_stride=out.stride(1),
            first_row=rows.start,
            first_column=columns.start,
            last_column=columns.stop,
            COEFFICIENTS=terms.COEFFICIENTS[self.sweep.term],
        )


def _pull_on_chip(sweep: Sweep, tile: Tile) -> Tensor:
    count, operand = sweep.rows.count, sweep.rows.main
    splits = launch.splits(sweep, tile, launch.ceil_div(count, tile.rows))
    shape, run = (splits, tiles.padded_rows(count), launch.width(sweep, operand)), _Launcher(sweep, tile)

    def chain(left: int) -> Tensor:
        out = operand.new_empty(shape, dtype=torch.float32)
        run(out, slice(0, count), slice(left, min(left + tiles.tuning.chain, sweep.columns.count)), splits)
        return out[:, :count]

    total = chain(0)
    for left in range(tiles.tuning.chain, sweep.columns.count, tiles.tuning.chain):
        total += chain(left)
    return total


def _add_product(total: Tensor, block: Tensor, operand: Tensor) -> None:
    """total += block @ operand, for float16 parts and a float32 total."""
    parts = operand.chunk(len(block), 1)
    for left, right in ((0, 0),) if len(block) == 1 else ((1, 0), (0, 1), (0, 0)):
        if total.is_cuda:
            torch.addmm(total, block[left], parts[right], out_dtype=torch.float32, out=total)
        else:  # the interpreter: a CPU has no mixed-precision product
            total.addmm_(block[left].float(), parts[right].float())


def _pull_by_blocks(sweep: Sweep, tile: Tile, both_sides: bool) -> list[Tensor]:
    operand, size = sweep.rows.main, tiles.tuning.strip[sweep.exact]
    sides = (sweep.rows, sweep.columns)
    spans = [tiles.padded_rows(side.count) for side in sides]
    totals = [
        operand.new_zeros(span, launch.width(sweep, operand), dtype=torch.float32) for span in spans[: 1 + both_sides]
    ]
    buffer = operand.new_empty(1 + sweep.exact, min(size, spans[0]), min(size, spans[1]))
    run = _Launcher(sweep, tile)
    for rows, columns in sweep.blocks(size):
        row_tiles = launch.ceil_div(rows.stop - rows.start, tile.rows)
        column_tiles = launch.ceil_div(columns.stop - columns.start, tile.columns)
        run(buffer, rows, columns, column_tiles)
        # Whole tiles keep cuBLAS's sizes aligned. Their coefficients past the last row or column are zero.
        block = buffer[:, : row_tiles * tile.rows, : column_tiles * tile.columns]
        down = slice(rows.start, rows.start + block.shape[1])
        across = slice(columns.start, columns.start + block.shape[2])
        _add_product(totals[0][down], block, sweep.columns.main[across])
        if both_sides or (sweep.symmetric and rows != columns):
            _add_product(totals[-1][across], block.mT, operand[down])
    return [total[None, : side.count] for total, side in zip(totals, sides, strict=False)]


def pull(sweep: Sweep, both_sides: bool) -> list[Tensor]:
    """Σ_j coefficient_ij · operand_j for the rows, as float32 [parts, count, padded width] to sum over parts.

    With `both_sides`, which needs the rows to start at 0, the same for the columns follows.
    """
    operand = sweep.rows.main
    if sweep.rows.count == 0:
        return [operand.new_empty(1, 0, launch.width(sweep, operand), dtype=torch.float32)]
    with runtime.on_device(operand.device):
        tile = launch.tile_for(sweep, "backward")
        if tile.depth:
            return _pull_by_blocks(sweep, tile, both_sides)
        return [_pull_on_chip(each, tile) for each in (sweep, sweep.transposed())[: 1 + both_sides]]
