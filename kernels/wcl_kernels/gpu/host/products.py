"""The grad_accs of rows too wide to stay on chip: a loop stores a block of dlogits, and cuBLAS multiplies it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.gpu.host.tiling import Tiling, visited_columns
from wcl_kernels.problem import BySide, Sweep, padded
from wcl_kernels.tiles import TileConfig


class Block(NamedTuple):
    """Pairs of a sweep, in whole tiles. Those keep cuBLAS's sizes aligned, and have zeros past the edges."""

    sweep: Sweep
    rows: range  # from the first own row
    columns: range  # from the start of their side


def blocks_of(tiling: Tiling, sweep: Sweep, tile: TileConfig, rows: range) -> list[Block]:
    """Blocks that cover the pairs of some own `rows`, or their upper triangle if the sweep is symmetric."""
    height, width, columns = tiles.tuning.strip[tiling.exact], tiles.tuning.strip[0], visited_columns(sweep)
    bottom, right = padded(rows.stop, tile.rows), padded(columns.stop, tile.columns)
    found = []
    for top in range(rows.start, bottom, height):
        # A block on the diagonal is square, as it serves only its rows.
        lefts = [top, *range(top + height, right, width)] if sweep.symmetric else range(columns.start, right, width)
        own = range(top, min(top + height, bottom))
        found += [Block(sweep, own, range(*edges)) for edges in itertools.pairwise([*lefts, right])]
    return found


def buffer_shape(tiling: Tiling, blocks: list[Block]) -> tuple[int, int, int]:
    """[halves, rows, columns] of float16 that hold any of the blocks."""
    rows = max((len(block.rows) for block in blocks), default=0)
    columns = max((len(block.columns) for block in blocks), default=0)
    return 1 + tiling.exact, rows, columns


@contextlib.contextmanager
def _mixed_products() -> Iterator[None]:
    """A user may have let cuBLAS accumulate in float16, which rules out a float32 result.

    Dispatch modes see neither the kernels nor these products, on which PyTorch 2.11's `FlopCounterMode` fails.
    """
    settings = torch.backends.cuda.matmul
    before, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, False
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        settings.allow_fp16_accumulation = before


def multiply_halves(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:  # there is no GPU, and a CPU has no mixed-precision product
        total.addmm_(left.float(), right.float())


def _add_in_chains(total: Tensor, left: Tensor, right: Tensor, chain: int) -> None:
    """Tensor cores truncate as they accumulate, so a long sum is carried in memory from product to product."""
    if len(right) <= chain:
        multiply_halves(total, left, right)
        return
    for pieces in zip(left.split(chain, 1), right.split(chain), strict=True):
        multiply_halves(total, *pieces)


def _add_product(total: Tensor, dlogits: Tensor, operand: Tensor) -> None:
    """total += dlogits @ operand, for float16 halves and a float32 total."""
    if len(dlogits) == 1:
        _add_in_chains(total, dlogits[0], operand, tiles.tuning.chain)
        return
    (high, low), (operand_high, operand_low) = dlogits, operand.chunk(2, 1)
    _add_in_chains(total, low, operand_high, tiles.tuning.chain)
    _add_in_chains(total, high, operand_low, tiles.tuning.chain)
    _add_in_chains(total, high, operand_high, tiles.tuning.exact_chain)


def add_to_grad_accs(block: Block, buffer: Tensor, operands: Tensor, grad_accs: BySide) -> None:
    """Add what a stored block gives to the grad_accs of its rows and, if the sweep is mutual, of its columns."""
    sweep, rows, columns = block
    dlogits = buffer[:, : len(rows), : len(columns)]

    def add(name: str, own: range, matrix: Tensor, others_start: int) -> None:
        total = getattr(grad_accs, name)[0, own.start : own.stop]
        _add_product(total, matrix, operands[others_start : others_start + matrix.shape[-1]])

    with _mixed_products():
        if sweep.rows.needs_grad:
            add(sweep.rows.name, rows, dlogits, sweep.columns.whole.start + columns.start)
        on_diagonal = sweep.symmetric and rows.start == columns.start
        if sweep.mutual and sweep.columns.needs_grad and not on_diagonal:
            add(sweep.columns.name, columns, dlogits.mT, sweep.rows.whole.start + rows.start)
