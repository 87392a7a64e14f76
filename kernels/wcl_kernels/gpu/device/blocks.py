"""Device functions that the forward and the backward loop share: tiles of dot products, and their edges.

An operand row holds a float16 value for each dimension. When EXACT, the rounding errors follow as a
second half, and a product is the three largest of the four partial ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels.maths import Value


class Halves(NamedTuple):
    """A float32 tile as two float16 ones. `low` is used only when EXACT."""

    high: Value
    low: Value


class Extent(NamedTuple):
    """The pairs of a sweep, in rows from its first own row and in columns from the start of their side."""

    rows: Value
    first_column: Value
    end_column: Value
    diagonal: Value  # the column of row 0's own sample; far away if there is none
    views: Value  # 2 if neighbouring rows are one sample, and otherwise 1


@triton.jit
def split_halves(x: tl.tensor) -> Halves:
    high = x.to(tl.float16)
    return Halves(high, (x - high.to(tl.float32)).to(tl.float16))


@triton.jit
def load_halves(place: tl.tensor, width: int, EXACT: tl.constexpr) -> Halves:
    high = tl.load(place)
    return Halves(high, tl.load(place + width) if EXACT else high)


@triton.jit
def add_product(total: tl.tensor, a: Halves, b: Halves, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        # Tensor cores truncate as they accumulate, so a long sum is carried outside them.
        total += tl.dot(a.high, b.high, tl.dot(a.high, b.low, tl.dot(a.low, b.high)))
    else:
        total = tl.dot(a.high, b.high, total)
    return total


@triton.jit
def load_anchors(operand: tl.tensor, rows: tl.tensor, width: int, DEPTH: tl.constexpr, PAIRS: tl.constexpr) -> Halves:
    """The anchors' halves, to keep on chip. If streamed, pointers to their first DEPTH dimensions instead."""
    if PAIRS.turned:  # loaded as columns, or Triton 3.9 would transpose them again for every tile
        place = operand + rows.to(tl.int64)[None, :] * width + tl.arange(0, DEPTH)[:, None]
    else:
        place = operand + rows.to(tl.int64)[:, None] * (width * (1 + PAIRS.exact)) + tl.arange(0, DEPTH)[None, :]
    return Halves(place, place) if PAIRS.streamed else load_halves(place, width, PAIRS.exact)


@triton.jit
def tile_dots(
    anchors: Halves, operand: tl.tensor, left: tl.tensor, width: int, BLOCK_N: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    """The anchors' dot products with the BLOCK_N candidates from `left`, and those candidates' halves."""
    DEPTH: tl.constexpr = anchors.high.shape[0 if PAIRS.turned else 1]
    if PAIRS.streamed:
        stride = width * (1 + PAIRS.exact)
    else:
        stride: tl.constexpr = DEPTH * (1 + PAIRS.exact)  # type: ignore[no-redef]
    offsets = tl.arange(0, BLOCK_N)[:, None] * stride + tl.arange(0, DEPTH)[None, :]
    place = operand + tl.cast(left, tl.int64) * stride + offsets
    dots = tl.zeros((anchors.high.shape[0], BLOCK_N), tl.float32)
    if PAIRS.streamed:
        for depth in range(0, width, DEPTH):
            piece = load_halves(place + depth, width, PAIRS.exact)
            transposed = Halves(tl.trans(piece.high), tl.trans(piece.low))
            dots = add_product(dots, load_halves(anchors.high + depth, width, PAIRS.exact), transposed, PAIRS.exact)
        candidates = Halves(place, place)
    elif PAIRS.turned:  # the same numbers, in other threads
        candidates = load_halves(place, DEPTH, PAIRS.exact)
        dots = tl.trans(tl.dot(candidates.high, anchors.high))
    else:
        candidates = load_halves(place, DEPTH, PAIRS.exact)
        if PAIRS.exact:
            dots = tl.dot(anchors.high, tl.trans(candidates.low), tl.dot(anchors.low, tl.trans(candidates.high)))
        dots = tl.dot(anchors.high, tl.trans(candidates.high), dots)
    return dots, candidates


@triton.jit
def needs_mask(
    top: tl.tensor, left: tl.tensor, extent: Extent, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Whether a tile touches an edge or the diagonal. Only those pay for masking."""
    crosses = (left < top + extent.diagonal + BLOCK_M) & (top + extent.diagonal < left + BLOCK_N)
    return crosses | (left < extent.first_column) | (left + BLOCK_N > extent.end_column) | (top + BLOCK_M > extent.rows)


@triton.jit
def inside_extent(
    top: tl.tensor, left: tl.tensor, extent: Extent, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    rows, columns = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    other_sample = ((rows + extent.diagonal) ^ columns) >= extent.views
    return other_sample & (rows < extent.rows) & (columns >= extent.first_column) & (columns < extent.end_column)


@triton.jit
def column_range(first: tl.tensor, end: int, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's share of the columns from `first` to `end`, which the grid's second axis divides."""
    share = tl.cdiv(tl.cdiv(end - first, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    start = first + tl.program_id(1) * share
    return start, tl.minimum(start + share, end)


@triton.jit
def left_and_right(tile: tl.tensor) -> tl.tuple:
    """The two halves of a tile's columns. No number moves to another thread."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def store_dlogits(block: tl.tensor, stride: int, low_offset: tl.tensor, tile: tl.tensor, EXACT: tl.constexpr) -> None:
    """Write a tile with its corner at `block`, for cuBLAS to multiply."""
    halves = split_halves(tile)
    place = block + tl.arange(0, tile.shape[0])[:, None] * stride + tl.arange(0, tile.shape[1])[None, :]
    tl.store(place, halves.high)
    if EXACT:
        tl.store(place + low_offset, halves.low)
