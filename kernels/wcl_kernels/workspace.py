"""Which calls keep their cosines for the backward pass, and how many fit in the `workspace`.

With wide rows, storing a cosine and loading it again costs less than multiplying a second time.
"""

from typing import Any, NamedTuple

import torch

from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import Request, Shapes, padded, side_sizes, sides_needing_grad
from wcl_kernels.tiles import RESIDENT_WIDTHS

WIDE_FROM = RESIDENT_WIDTHS[-1] + 1  # dimensions; the kernels stream such rows on every GPU
BYTES_PER_CANDIDATE = 8 * 2**10  # by default; as int16, that holds 4096 anchors
MOST_BYTES = 2 * 2**30  # by default
MOST_COLUMNS = 2**23  # so that an offset within a tile fits in 32 bits


class Kept(NamedTuple):
    """The shape of the kept cosines: the first anchors, by the candidates of all sides in the operands' order."""

    rows: int
    columns: int


def candidate_columns(request: Request, shapes: Shapes, padding: int) -> int:
    sizes = side_sizes(request, shapes)
    in_batch = sizes.first if request.layout.symmetric else sizes.second if request.layout.in_batch else 0
    return padded(in_batch, padding) + (0 if sizes.negatives is None else padded(sizes.negatives, padding))


def workspace_bytes(request: Request, columns: int) -> Any:
    """Under `torch.compile` the sizes are symbols, and so is this."""
    return torch.sym_min(BYTES_PER_CANDIDATE * columns, MOST_BYTES) if request.workspace is None else request.workspace


def what_fits(request: Request, shapes: Shapes, padding: int, pair_bytes: int) -> Kept | None:
    """None if the call keeps nothing. A symmetric one saves more by visiting half of its pairs."""
    if shapes.width < WIDE_FROM or request.layout.symmetric or LOSSES[request.loss].first_pass:
        return None
    if shapes.sharded and not request.one_rectangle:
        return None
    if not any(sides_needing_grad(request.layout, request.wanted, shapes.negatives is not None)):
        return None
    columns = candidate_columns(request, shapes, padding)
    if not 0 < columns <= MOST_COLUMNS:
        return None
    fitting = workspace_bytes(request, columns) // (pair_bytes * columns * padding) * padding
    rows: Any = torch.sym_min(fitting, padded(shapes.samples.size, padding))
    return Kept(rows, columns) if rows > 0 else None
