"""Turning a `Sweep` into the arguments that the forward and the backward kernel have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wcl_kernels import runtime, tiles
from wcl_kernels.sweep import Sweep
from wcl_kernels.tiles import Tile

# Sizes change from call to call, and must not select another compiled kernel.
SIZES = ["row_start", "row_count", "column_count", "diagonal", "shift"]
_NO_DIAGONAL = -(2**30)


def kernel_name(specialization: Any) -> str:
    return str(specialization.constants["NAME"])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def width(sweep: Sweep, operand: Tensor | None) -> int:
    return 0 if operand is None else operand.shape[1] // (2 if sweep.exact else 1)


def tile_keys(sweep: Sweep, direction: str) -> list[str]:
    widest = max(width(sweep, sweep.rows.main), width(sweep, sweep.rows.biased))
    return tiles.keys(direction, sweep.term, sweep.bounded, sweep.exact, widest, 1 + (sweep.rows.biased is not None))


def tile_for(sweep: Sweep, direction: str) -> Tile:
    return tiles.choose(runtime.architecture(), tile_keys(sweep, direction))


def splits(sweep: Sweep, tile: Tile, row_blocks: int, waves: int = 1) -> int:
    """How many programs share a row block's columns, so that a small batch still fills the chip."""
    slots = runtime.multiprocessors(sweep.rows.main.device) * max(1, 8 // tile.warps)
    return max(1, min(waves * slots // row_blocks, ceil_div(sweep.columns.count, tile.columns), 32))


def _pack(vectors: Sequence[Tensor] | None) -> Tensor | None:
    """Vectors as the rows of one matrix, padded with ones."""
    if not vectors:
        return None
    missing = tiles.padded_rows(len(vectors[0])) - len(vectors[0])
    if missing:
        padding = vectors[0].new_ones(missing)
        return torch.cat([part for vector in vectors for part in (vector, padding)]).view(len(vectors), -1)
    return torch.stack(list(vectors))


def arguments(sweep: Sweep, tile: Tile, direction: str, column_stats: bool) -> dict[str, Any]:
    rows, columns = sweep.rows, sweep.columns
    packed_rows, packed_columns = _pack(rows.stats), None
    if column_stats:
        packed_columns = packed_rows if sweep.symmetric else _pack(columns.stats)
    widths = width(sweep, rows.main), width(sweep, rows.biased)
    qualities = ("bounded" if sweep.bounded else "shifted", "exact" if sweep.exact else "fast")
    return {
        "anchors": rows.main,
        "biased_anchors": rows.biased,
        "candidates": columns.main,
        "biased_candidates": columns.biased,
        "labels": None if columns.labels is None else _pack([columns.labels]),
        "row_stats": packed_rows,
        "column_stats": packed_columns,
        "row_stats_stride": tiles.padded_rows(rows.count),
        "column_stats_stride": tiles.padded_rows(columns.count),
        "rate": sweep.rate,
        "offset": sweep.offset,
        "parameter": float(sweep.parameter),
        "row_start": rows.start,
        "row_count": rows.count,
        "column_count": columns.count,
        "diagonal": rows.start if sweep.group else _NO_DIAGONAL,
        "shift": int(sweep.group == 2),
        "width": widths[0],
        "biased_width": widths[1],
        "NAME": "_".join(("wcl", direction.replace("-", "_"), sweep.term, *qualities)),
        "STATS": len(rows.stats or columns.stats or ()),
        "SPAN": min(tile.depth or widths[0], widths[0]),
        "BIASED_SPAN": min(tile.depth or widths[1], widths[1]),
        "STREAMED": tile.depth > 0,
        "EXACT": sweep.exact,
        "BLOCK_M": tile.rows,
        "BLOCK_N": tile.columns,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
