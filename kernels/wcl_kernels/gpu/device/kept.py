"""Cosines that the forward sweep keeps, so that the backward one need not multiply again.

One is kept as an int16, in steps of 1/STEPS. That has no problem of range, whatever the temperature and the weights.
Rows that are not normalised keep their true cosine too, so a short row loses nothing beside a long one. Their logits
can rest on the last digits of a tiny cosine, so its steps are kept as a float16. An exact dot product is kept whole, as
two halves of its bits.

The forward sweep goes on with the rounded value. Both sweeps then see the same pair: the dlogits add up as the loss's
terms did, and a weight function decides alike.
"""

import triton
import triton.language as tl

from wcl_kernels.gpu.device.pairs import Dots, cosine_factors, load_vectors
from wcl_kernels.gpu.device.records import Scalars
from wcl_kernels.problem import Lengths

STEPS = tl.constexpr(32700.0)  # rounding the operands can take a cosine past 1, by up to a thousandth
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to a whole number, and leaves that in the lowest bits


@triton.jit
def lengths_of(operands: tl.tensor) -> Lengths:
    """Of rows that are not normalised, as float16 has rounded them."""
    rounded = operands.to(tl.float16).to(tl.float32)
    step = tl.sqrt_rn(tl.maximum(tl.sum(rounded * rounded, 1), 1e-15) * (1 / STEPS))
    return Lengths(step, tl.div_rn(1.0, step))


@triton.jit
def row_lengths(stats: tl.tensor, rows: tl.tensor, stride: int, scalars: Scalars, PAIRS: tl.constexpr) -> Lengths:
    """Unit rows all have one, which then stands for their columns' too."""
    if PAIRS.lengths_row is None:
        inverse = cosine_factors(scalars).main * STEPS
        found = Lengths(1 / inverse, inverse)
    else:
        found = Lengths(*load_vectors(stats + PAIRS.lengths_row * stride, rows, stride, 2, 1, False))
    return found


@triton.jit
def _column_lengths(first: tl.tensor, stride: int, COLUMNS: tl.constexpr, PAIRS: tl.constexpr) -> Lengths:
    return Lengths(*load_vectors(first + PAIRS.lengths_row * stride, tl.arange(0, COLUMNS), stride, 2, 0, False))


@triton.jit
def corner_of(window: tl.tuple, top: tl.tensor, left: tl.tensor) -> tl.tensor:
    """The offset of the pair of an anchor and a column of the sweep's side."""
    return tl.multiple_of(tl.cast(top - window.top, tl.int64) * window.columns + window.left + left, 16)


@triton.jit
def half_size(window: tl.tuple) -> tl.tensor:
    return tl.cast(window.rows, tl.int64) * window.columns


@triton.jit
def _places(corner: tl.tensor, window: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return corner + tl.arange(0, ROWS)[:, None] * window.columns + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def keep(
    dots: Dots, corner: tl.tensor, window: tl.tuple, rows: Lengths, columns: tl.tensor, stride: int, PAIRS: tl.constexpr
) -> Dots:
    """Store a tile, and return it as `load` will. `columns` points to the stats of its first column."""
    main = dots.main
    places = _places(corner, window, main.shape[0], main.shape[1])
    if PAIRS.exact:
        bits = main.to(tl.int32, bitcast=True)
        tl.store(places, (bits >> 16).to(tl.int16))
        tl.store(places + half_size(window), bits.to(tl.int16))
    elif PAIRS.lengths_row is None:
        shifted = main * rows.inverse + ROUNDER
        tl.store(places, shifted.to(tl.int32, bitcast=True).to(tl.int16))
        main = (shifted - ROUNDER) * rows.step
    else:
        of_columns = _column_lengths(columns, stride, main.shape[1], PAIRS)
        steps = (main * of_columns.inverse * rows.inverse).to(tl.float16)
        tl.store(places, steps.to(tl.int16, bitcast=True))
        main = steps.to(tl.float32) * rows.step * of_columns.step
    return Dots(main, dots.guide, dots.same_id, dots.columns)


@triton.jit
def load(
    corner: tl.tensor,
    window: tl.tuple,
    rows: Lengths,
    columns: tl.tensor,
    stride: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """A tile of the main encoder's dots."""
    places = _places(corner, window, BLOCK_M, BLOCK_N)
    if PAIRS.exact:
        high, low = tl.load(places).to(tl.int32), tl.load(places + half_size(window)).to(tl.int32)
        main = (high << 16 | low & 0xFFFF).to(tl.float32, bitcast=True)
    elif PAIRS.lengths_row is None:
        main = tl.load(places).to(tl.float32) * rows.step
    else:
        steps = tl.load(places).to(tl.float16, bitcast=True)
        main = steps.to(tl.float32) * rows.step * _column_lengths(columns, stride, BLOCK_N, PAIRS).step
    return main
