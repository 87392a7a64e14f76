"""The torch back end: sweeps as plain PyTorch operations on square tiles, on any device.

Products use `out=` or work in place, which autocast leaves alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from wcl_fast.engine.rows import lengths, unit_rows
from wcl_fast.engine.tiled_terms import COEFFICIENTS, SUMS, Tile
from wcl_kernels.sweep import Side, Sweep, merge_parts, no_result

# A CPU wants tiles that stay in its cache, and an accelerator wants few launches. Both must be even.
CPU_TILE = 512
DEVICE_TILE = 2048


def is_exact(asked: bool, anchors: int, width: int, scale: float | Tensor) -> bool:
    return asked


def _tile_size(x: Tensor) -> int:
    return CPU_TILE if x.is_cpu else DEVICE_TILE


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _product_dtype(sweep: Sweep) -> torch.dtype:
    """float64 where PyTorch is set to round float32 products by more than the precision allows."""
    x = sweep.rows.main
    setting = "ieee"
    if x.is_cuda or x.is_cpu:
        setting = (torch.backends.cuda if x.is_cuda else torch.backends.mkldnn).matmul.fp32_precision  # type: ignore
    return torch.float64 if setting == "bf16" or (setting == "tf32" and sweep.exact) else x.dtype


def prepare(
    x1: Tensor, x2: Tensor | None, alternate: bool, gain: float, scale: float, exact: bool
) -> tuple[Sequence[Tensor], Tensor]:
    """The operands, and `scale` times each anchor's cosine to its row of `x2`, or to itself without one."""
    units = [unit_rows(_widened(x).contiguous()) for x in (x1, x2) if x is not None]
    positive = (units[0] * units[-1]).sum(1).mul_(scale)
    if alternate:
        return [torch.stack(units, 1).flatten(0, 1).mul_(gain)], torch.stack([positive, positive], 1).flatten()
    return [unit.mul_(gain) for unit in units], positive


def _block(operands: Tensor, side: Side, span: slice, dtype: torch.dtype) -> Tensor:
    return operands[side.start + span.start : side.start + span.stop].to(dtype)


def _tile(sweep: Sweep, rows: slice, columns: slice, dtype: torch.dtype) -> Tile:
    def dots(left: Tensor, right: Tensor) -> Tensor:
        a, b = _block(left, sweep.rows, rows, dtype), _block(right, sweep.columns, columns, dtype)
        return torch.mm(a, b.T, out=a.new_empty(len(a), len(b))).to(left.dtype)

    main, biased = dots(sweep.rows.main, sweep.columns.main), None
    if sweep.rows.biased is not None and sweep.columns.biased is not None:
        biased = dots(sweep.rows.biased, sweep.columns.biased)
    top, bottom, excluded = sweep.rows.start + rows.start, sweep.rows.start + rows.stop, None
    if sweep.group and top < columns.stop and columns.start < bottom:
        row_groups = torch.arange(top, bottom, device=main.device) // sweep.group
        excluded = row_groups[:, None] == torch.arange(columns.start, columns.stop, device=main.device) // sweep.group
    tile = Tile(sweep, main, biased, excluded, columns.start)
    if sweep.rows.labels is not None and sweep.columns.labels is not None:
        tile.alike = sweep.rows.labels[top:bottom, None] == sweep.columns.labels[columns]
    return tile


def reduce(sweep: Sweep) -> list[Tensor]:
    """[outputs, count] results for the rows, and for the columns if they have stats."""
    outputs, merge = sweep.outputs()
    x, dtype, sums = sweep.rows.main, _product_dtype(sweep), SUMS[sweep.term]
    sides = [side for side in (sweep.rows, sweep.columns) if side.stats is not None]
    results = [no_result(outputs, merge, side.count, like=x, dtype=x.dtype) for side in sides]
    both_ways = sweep.symmetric or len(sides) == 2

    def add(tile: Tile, side: int, span: slice, dim: int) -> None:
        stats = [stat[span].unsqueeze(dim) for stat in sides[side].stats or ()]
        so_far, part = results[side][:, span], torch.stack(sums(tile, stats, dim))
        if merge == "add":
            so_far += part
        else:
            so_far.copy_(merge_parts(torch.stack([so_far, part], 1), merge))

    for rows, columns in sweep.blocks(_tile_size(x)):
        tile = _tile(sweep, rows, columns, dtype)
        tile.fill_excluded(sweep.fill)
        add(tile, 0, rows, 1)
        if both_ways and not (sweep.symmetric and rows == columns):
            tile.first_candidate = rows.start
            add(tile, -1, columns, 0)
    return results


def pull(sweep: Sweep, both_sides: bool) -> list[Tensor]:
    """Σ_j coefficient_ij · operand_j as [1, count, width] for the rows, and for the columns if asked."""
    x, dtype, coefficients = sweep.rows.main, _product_dtype(sweep), COEFFICIENTS[sweep.term]
    sides = (sweep.rows, sweep.columns) if both_sides else (sweep.rows,)
    totals = [x.new_zeros(side.count, x.shape[1], dtype=dtype) for side in sides]
    for rows, columns in sweep.blocks(_tile_size(x)):
        tile = _tile(sweep, rows, columns, dtype)
        terms = [
            coefficients(tile, [stat[span].unsqueeze(dim) for stat in side.stats])
            for side, span, dim in ((sweep.rows, rows, 1), (sweep.columns, columns, 0))
            if side.stats is not None
        ]
        block = terms[0] if len(terms) == 1 else terms[0].add_(terms[1])
        block = (block if tile.excluded is None else block.masked_fill_(tile.excluded, 0)).to(dtype)
        totals[0][rows].addmm_(block, _block(sweep.columns.main, sweep.columns, columns, dtype))
        if both_sides or (sweep.symmetric and rows != columns):
            totals[-1][columns].addmm_(block.T, _block(x, sweep.rows, rows, dtype))
    return [total.to(x.dtype)[None] for total in totals]


def finish(
    x: Tensor, partner: Tensor | None, pull: Tensor, unit: Tensor, gain: float, positive: Tensor, scale: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Add the positive's pull and go back through the normalisation. Also returns the pull along each row."""
    scaled, length, peak = lengths(_widened(x).contiguous())
    direction = scaled.div_(length)
    total = pull[0] * (unit / gain)
    if partner is not None:
        total.addcmul_(unit_rows(_widened(partner).contiguous()), positive[:, None])
    along = (total * direction).sum(1)
    gradient = total.addcmul_(direction, along[:, None], value=-1).mul_(scale / length).div_(peak)
    return gradient.to(x.dtype).contiguous(), along
