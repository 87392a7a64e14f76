"""The estimate for all the work of a training step.

A sweep is simulated, and takes at least as long as the tiles that it loads from memory or stores there. Other launches
and PyTorch's operators cost their bytes. A cuBLAS product costs its operations or the reading of its float16 dlogits,
whichever takes longer.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.offline.compiler import Code, Launch, compiling
from bench.offline.model import sass, trace
from bench.offline.model.chip import H100, SCHEDULERS
from bench.offline.model.launch import Kernel, estimate, without_products
from wcl_kernels.gpu.host import products
from wcl_kernels.gpu.host.launch import ceil_div

ARCH = 90
Parts = dict[str, float]  # milliseconds, by the name of a kernel


def trips_of(given: Mapping[str, Any], grid: Sequence[int]) -> list[int]:
    """How many tiles each program of a sweep with these arguments visits, in the order of the grid."""
    blocks, splits, encoders = grid
    columns, end = given["BLOCK_N"], given["end_column"]
    found = []
    for split in range(splits):
        for block in range(blocks):
            first = given["first_row"] + block * given["BLOCK_M"] if given.get("TRIANGLE") else given["first_column"]
            share = ceil_div(ceil_div(end - first, columns), splits) * columns
            start = first + split * share
            found.append(max(0, ceil_div(min(start + share, end) - start, columns)))
    return found * encoders


@functools.cache
def _kernel(code: Code, tile_flops: int) -> Kernel:
    """A streamed sweep goes round its inner loops until it has made a whole tile's products."""
    listing, warps = code.listing, code.options.num_warps
    instructions = sass.parse(listing)
    inner = [each for loop in trace.outer_and_inner(instructions)[1] for each in instructions[loop.first : loop.last]]
    clocks_per_trip = sum(each.tensor_clocks for each in inner) * warps / SCHEDULERS
    inner_trips = round(tile_flops / H100.flops_per_clock / clocks_per_trip) if inner else 0
    return Kernel(listing, warps, code.report.registers, code.report.shared_bytes, inner_trips)


def _moving_ms(size: int) -> float:
    return H100.small_launch_us / 1e3 + 1e3 * size / H100.memory_bytes


def _tile_bytes(launch: Launch) -> int:
    """Of the kept cosines and the dlogits that a sweep moves to and from memory."""
    given, variant = launch.arguments, launch.arguments["VARIANT"]
    stores_dlogits = given["block_stride"] > 0 or variant.pairs.reads_kept
    pairs = launch.grid[0] * given["BLOCK_M"] * (given["end_column"] - given["first_column"])
    return pairs * ((given["window"] is not None) + stores_dlogits) * (4 if variant.pairs.exact else 2)


def launch_ms(launch: Launch) -> float:
    if not launch.is_sweep:
        return _moving_ms(launch.tensor_bytes)
    given, code = launch.arguments, launch.code
    if launch.depth:
        flops = 2 * given["BLOCK_M"] * given["BLOCK_N"] * launch.depth * (3 if given["VARIANT"].pairs.exact else 1)
        working = _sweep_ms(_kernel(code, flops), tuple(trips_of(given, launch.grid)))
    else:
        kernel = Kernel(code.listing, code.options.num_warps, code.report.registers, code.report.shared_bytes)
        working = without_products(kernel, math.prod(launch.grid))
    return max(working, _moving_ms(_tile_bytes(launch)))


@functools.cache
def _sweep_ms(kernel: Kernel, trips: tuple[int, ...]) -> float:
    return estimate(kernel, trips).milliseconds


class _Operators(TorchDispatchMode):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or "empty" in operator.__name__):
            sizes = {id(x): x.nbytes for x in (*args, result) if isinstance(x, torch.Tensor)}
            self.parts["other"] += _moving_ms(sum(sizes.values()))
        return result


@contextlib.contextmanager
def _charging_pytorch(parts: Parts) -> Iterator[None]:
    def multiply(total: Tensor, left: Tensor, right: Tensor) -> None:
        parts["cuBLAS"] += 2e3 * left.numel() * max(right.shape[1] / H100.cublas_flops, 1 / H100.memory_bytes)

    with mock.patch.object(products, "multiply_halves", multiply), _Operators(parts):
        yield


def milliseconds(step: Callable[[], Any]) -> Parts:
    """`step` takes CPU tensors to `backend="triton"`. Nothing runs, so it must not read a result."""
    around: Parts = defaultdict(float)
    with compiling(ARCH) as launches, _charging_pytorch(around):
        step()
    sweeps: Parts = defaultdict(float)
    for launch in launches:
        if launch.is_sweep:
            sweeps[launch.name] += launch_ms(launch)
        else:
            around["other"] += launch_ms(launch)
    return {**sweeps, **around}
