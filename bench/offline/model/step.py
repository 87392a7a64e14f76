"""The estimate for all the work of a training step.

A sweep is simulated. Other launches and PyTorch's operators cost their bytes. A cuBLAS product costs its operations or
the reading of its float16 dlogits, whichever takes longer.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.offline.compiler import Code, Launch, compiling
from bench.offline.model import sass, trace
from bench.offline.model.chip import H100, SCHEDULERS
from bench.offline.model.launch import Kernel, estimate
from wcl_kernels.gpu.host import products
from wcl_kernels.gpu.host.launch import ceil_div

ARCH = 90
Parts = dict[str, float]  # milliseconds, by the name of a kernel


def trips_of(launch: Launch) -> list[int]:
    """How many tiles each program of a sweep visits, in the order of the grid."""
    given, (blocks, splits, encoders) = launch.arguments, launch.grid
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


def launch_ms(launch: Launch) -> float:
    if not launch.is_sweep:
        return _moving_ms(launch.tensor_bytes)
    given = launch.arguments
    pairs = given["VARIANT"].pairs
    width = (given["width"] + (given["guide_width"] if pairs.guide_depth else 0)) * (3 if pairs.exact else 1)
    return _sweep_ms(_kernel(launch.code, 2 * given["BLOCK_M"] * given["BLOCK_N"] * width), tuple(trips_of(launch)))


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
