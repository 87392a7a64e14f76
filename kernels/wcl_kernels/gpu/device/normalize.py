"""Device functions that take rows of embeddings to unit length, and a gradient back through that."""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels.maths import Value


class Directions(NamedTuple):
    """Rows in float32. A row of zeros stays zero, and gets no gradient."""

    unit: Value
    # Two factors whose product is 1/length: either alone may leave float32.
    inverse: Value
    shrink: Value


@triton.jit
def load_rows(x: tl.tensor, rows: tl.tensor, live: tl.tensor, width: int, BLOCK_D: tl.constexpr) -> tl.tensor:
    """A row that is not `live` is not read, and counts as zeros."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * width + dims, live[:, None] & (dims < width), 0.0).to(tl.float32)


@triton.jit
def store_rows(x: tl.tensor, rows: tl.tensor, inside: tl.tensor, width: int, values: tl.tensor) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(x + rows.to(tl.int64)[:, None] * width + dims, values, inside[:, None] & (dims < width))


@triton.jit
def directions(values: tl.tensor, NORMALIZE: tl.constexpr) -> Directions:
    if NORMALIZE:
        # Dividing by the largest element first keeps the squares finite. The upper limit keeps its
        # reciprocal a normal number, which a GPU's fast division needs.
        shrink = 1.0 / tl.minimum(tl.maximum(tl.max(tl.abs(values), 1), 1e-30), 1e37)
        values *= shrink[:, None]
        squares = tl.sum(values * values, 1)
        inverse = tl.div_rn((squares != 0).to(tl.float32), tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))
        values *= inverse[:, None]
    else:
        shrink = tl.full((values.shape[0],), 1.0, tl.float32)
        inverse = shrink
    return Directions(values, inverse, shrink)


@triton.jit
def through_normalisation(gradient: tl.tensor, rows: Directions, factor: tl.tensor) -> tl.tensor:
    """From the gradient of the unit rows to `factor` times that of the rows as they were given."""
    tangent = gradient - rows.unit * tl.sum(gradient * rows.unit, 1)[:, None]
    return tangent * (rows.inverse * factor)[:, None] * rows.shrink[:, None]


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")
