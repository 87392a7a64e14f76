"""A stand-in for Triton's CUDA driver, under which compiled kernels run on CPU tensors."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from tests.ptx_runner.block import Settings
from tests.ptx_runner.decode import Program
from tests.ptx_runner.execute import run_grid
from tests.ptx_runner.formats import float_bits
from tests.ptx_runner.memory import Global
from tests.ptx_runner.parse import parse
from tests.ptx_runner.races import Clocks
from tests.ptx_runner.report import Fault, Launch, Log, Reporter, Unsupported

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that a block may use
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_FLOATS = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "f32": "f32", "fp64": "f64"}


@functools.lru_cache(maxsize=64)
def _program(ptx: str, threads: int) -> Program:
    return Program(parse(ptx), threads)


def _argument_bits(name: str, kind: Any, value: Any, memory: Global) -> Iterator[int]:
    """What an argument puts in the kernel's parameters."""
    if isinstance(kind, tuple):
        for n, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            yield from _argument_bits(f"{name}[{n}]", inner_kind, inner, memory)
    elif kind.startswith("*"):
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)  # triton.reinterpret
        if value is not None and (tensor is None or tensor.device.type != "cpu"):
            raise Unsupported(f"the pointer `{name}` must be given as a CPU tensor")
        yield 0 if tensor is None else memory.address_of(name, tensor)
    elif kind in _FLOATS:
        yield float_bits(float(value), _FLOATS[kind])
    elif kind[0] in "iu" and kind[1:].isdigit():
        yield int(value) % 2**64
    elif kind != "constexpr":
        raise Unsupported(f"`{name}` has the type {kind}, which is not supported")


class _Driver:
    def __init__(self, settings: Settings, edit: Callable[[str], str] | None) -> None:
        self.settings, self.edit, self.log = settings, edit, Log()

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.settings.arch, 32)

    def get_current_device(self) -> str:
        return f"PTX runner for sm_{self.settings.arch}"  # Triton keeps its kernels and their target by device

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def launch(self, kernel: Any, grid: tuple[int, int, int], values: tuple[Any, ...]) -> None:
        metadata, started = kernel.metadata, time.perf_counter()
        if metadata.num_ctas != 1 or metadata.global_scratch_size:
            raise Unsupported(f"{kernel.name}: clusters and global scratch memory are not supported")
        if not all(0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise Fault(f"{kernel.name}: the grid {grid} is outside CUDA's limits of {_GRID_LIMITS}")
        launch = Launch(kernel.name, grid, self.edit(kernel.asm["ptx"]) if self.edit else kernel.asm["ptx"])
        self.log.launches.append(launch)
        program = _program(launch.ptx, 32 * metadata.num_warps)
        clocks = Clocks(math.prod(grid), metadata.num_warps, Reporter(launch, program.entry.statements))
        memory = Global(program.narrowest["global"], clocks)
        signature = zip(kernel.src.signature.items(), values, strict=True)
        words = [word for (name, kind), value in signature for word in _argument_bits(name, kind, value, memory)]
        arguments = dict(zip(program.entry.parameters, [*words, 0, 0], strict=True))  # and two scratch pointers
        run_grid(program, arguments, metadata.shared, memory, clocks, self.settings)
        launch.seconds = time.perf_counter() - started


def _load(kernel: Any) -> None:
    """In place of `CompiledKernel._init_handles`, which would load the binary on a GPU."""
    limit = SHARED_KIB[kernel.metadata.target.arch] * 1024
    if kernel.metadata.shared > limit:
        raise OutOfResources(kernel.metadata.shared, limit, "shared memory")
    # After the grid come the stream, the function, two kinds of metadata and two hooks.
    kernel._run = lambda x, y, z, *rest: driver.active.launch(kernel, (x, y, z), rest[6:])


@contextlib.contextmanager
def running(
    arch: int,
    *,
    check: bool = True,
    rough: bool = False,
    backwards: bool = False,
    edit: Callable[[str], str] | None = None,
    limit: int = Settings.limit,
) -> Iterator[Log]:
    """While open, every Triton launch is compiled for sm_`arch`, and its PTX is run on the CPU.

    A bad address raises `Fault` at once. With `check`, so does any other fault, as the context closes.
    `rough` gives approximate instructions errors of about their documented size, `backwards` runs the
    last block first, `edit` rewrites the PTX, and `limit` is the most instructions that one block may run.
    """
    if knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET set")
    if arch not in SHARED_KIB:
        raise ValueError(f"arch must be one of {list(SHARED_KIB)}, got {arch!r}")
    stand_in = _Driver(Settings(arch, rough, backwards, limit), edit)
    with mock.patch.object(driver, "_active", stand_in), mock.patch.object(CompiledKernel, "_init_handles", _load):
        yield stand_in.log
    if check and stand_in.log.faults:
        raise Fault("\n".join(dict.fromkeys(map(str, stand_in.log.faults))))
