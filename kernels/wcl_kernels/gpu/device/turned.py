"""Sums along the rows of a *turned* tile.

Tensor cores deal a product's first factor among the warps. Ordinarily that is the block of rows, so a sum down a
column must cross all warps, for every tile. A turned tile puts the candidates first. Its column sums then stay within a
warp, and its row sums wait in each thread until the loop ends.
"""

import triton
import triton.language as tl

from wcl_kernels.gpu.device import accumulator
from wcl_kernels.gpu.device.accumulator import Accumulator

# Of a warp's 16 columns, a thread holds two, which lie 8 apart.
WARP_COLUMNS, LANES = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def empty(ROWS: tl.constexpr, WARPS: tl.constexpr, ACC: tl.constexpr) -> Accumulator:
    return accumulator.empty((ROWS, WARPS, LANES), ACC)


@triton.jit
def thread_sums(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[rows, WARPS, LANES] partial sums along the rows, each over entries that one thread holds."""
    ROUNDS: tl.constexpr = values.shape[1] // (WARP_COLUMNS * WARPS)
    return tl.sum(tl.sum(tl.reshape(values, (values.shape[0], ROUNDS, WARPS, 2, LANES)), 3), 1)


@triton.jit
def across_threads(acc: Accumulator, ACC: tl.constexpr) -> Accumulator:
    """From each thread's partial sums to each row's. A turned sweep has no maxima."""
    sums = ()
    for n in tl.static_range(len(acc.sums)):
        sums = sums + (tl.sum(tl.sum(acc.sums[n], 2), 1),)
    return Accumulator(ACC.sums(*sums), acc.row_max, tl.sum(tl.sum(acc.candidates, 2), 1))
