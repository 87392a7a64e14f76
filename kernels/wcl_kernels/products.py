"""The pulls of rows too wide to stay on chip: a loop stores a block of coefficients, and cuBLAS multiplies it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.launch import Launch
from wcl_kernels.problem import BySide, Sweep, padded
from wcl_kernels.shapes import Shapes, visited_columns
from wcl_kernels.tiles import Tile


class Block(NamedTuple):
    """Pairs of a sweep, in whole tiles. Those keep cuBLAS's sizes aligned, and have zeros past the edges."""

    sweep: Sweep
    rows: range  # from the first own row
    columns: range  # from the start of their side


class StoredBlock(NamedTuple):
    block: Block
    launch: Launch  # stores its coefficients


def blocks_of(shapes: Shapes, sweep: Sweep, tile: Tile) -> list[Block]:
    """Square blocks that cover the pairs, or their upper triangle if the sweep is symmetric."""
    size, columns = tiles.tuning.strip[shapes.exact], visited_columns(sweep)
    bottom, right = padded(len(sweep.rows.own), tile.rows), padded(columns.stop, tile.columns)
    return [
        Block(sweep, range(top, min(top + size, bottom)), range(left, min(left + size, right)))
        for top in range(0, bottom, size)
        for left in range(top if sweep.symmetric else columns.start, right, size)
    ]


def buffer_shape(shapes: Shapes, blocks: list[Block]) -> tuple[int, int, int]:
    """[parts, rows, columns] of float16 that hold any of the blocks."""
    rows = max((len(block.rows) for block in blocks), default=0)
    columns = max((len(block.columns) for block in blocks), default=0)
    return 1 + shapes.exact, rows, columns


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


def _add_product(total: Tensor, coefficients: Tensor, operand: Tensor) -> None:
    """total += coefficients @ operand, for float16 parts and a float32 total."""
    factors = [(coefficients[0], operand)]
    if len(coefficients) == 2:
        (high, low), (operand_high, operand_low) = coefficients, operand.chunk(2, 1)
        factors = [(low, operand_high), (high, operand_low), (high, operand_high)]
    for left, right in factors:
        multiply_halves(total, left, right)


def add_pulls(block: Block, buffer: Tensor, operands: Tensor, pulls: BySide) -> None:
    """Add what a stored block gives to the pulls of its rows and, if the sweep is mutual, of its columns."""
    sweep, rows, columns = block
    coefficients = buffer[:, : len(rows), : len(columns)]

    def add(name: str, own: range, matrix: Tensor, others_start: int) -> None:
        total = getattr(pulls, name)[0, own.start : own.stop]
        _add_product(total, matrix, operands[others_start : others_start + matrix.shape[-1]])

    with _mixed_products():
        if sweep.rows.pulled:
            add(sweep.rows.name, rows, coefficients, sweep.columns.whole.start + columns.start)
        on_diagonal = sweep.symmetric and rows.start == columns.start
        if sweep.mutual and sweep.columns.pulled and not on_diagonal:
            add(sweep.columns.name, columns, coefficients.mT, sweep.rows.whole.start + rows.start)
