"""Compiling, for any NVIDIA target and without a GPU, the launches that real calls make.

Triton's own launcher binds the arguments, so each kernel is specialised as it would be for a user.
Nothing runs, and outputs hold garbage. Call the losses on CPU tensors, with TRITON_INTERPRET unset.
"""

import contextlib
import io
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction

from bench.offline import sass


class Chip(NamedTuple):
    shared_kib: int  # the most that a block may use; only a real launch would check it
    flops: int  # dense float16 operations per clock per multiprocessor, on the data-centre or workstation part


CHIPS = {80: Chip(163, 2048), 86: Chip(99, 1024), 89: Chip(99, 1024), 90: Chip(227, 4096)}
CHIPS |= {100: Chip(227, 8192), 120: Chip(99, 1024)}
ISSUE_PER_CLOCK, MUFU_PER_CLOCK, TENSOR_MEMORY_COLUMNS = 128, 16, 512


@dataclass(frozen=True)
class Kernel:
    """What the compiler reports. The last three figures are per pair of the whole matrix, and 0 outside sweeps."""

    name: str
    arch: int
    shape: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_columns: int
    warnings: tuple[str, ...]
    tensor_cores: bool
    atomics: bool  # other than the one on an integer that elects the last block of a kernel which is no sweep
    instructions: float
    mufu: float
    flops: float

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= CHIPS[self.arch].shared_kib * 1024 and self.tensor_columns <= TENSOR_MEMORY_COLUMNS

    @property
    def floor(self) -> float:
        """An estimate: multiprocessor clocks per pair if issue, MUFU and tensor cores overlapped perfectly."""
        return max(self.instructions / ISSUE_PER_CLOCK, self.mufu / MUFU_PER_CLOCK, self.flops / CHIPS[self.arch].flops)


class _Driver:
    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"stand-in for sm_{self.arch}"  # Triton keeps its kernels and their target by device

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_stream(self, device: object = None) -> int:
        return 0


def _disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([knobs.nvidia.nvdisasm.path, "-c", path], check=True, capture_output=True).stdout.decode()


def _describe(compiled: Any, log: str, listing: str, arguments: dict[str, Any], arch: int) -> Kernel:
    warps = compiled.metadata.num_warps
    shape, instructions, mufu, flops = "", 0.0, 0.0, 0.0
    tensor_cores = bool(re.search(r"mma\.|mma_async", compiled.asm["ptx"]))
    if "BLOCK_M" in arguments:
        rows, columns, pairs = arguments["BLOCK_M"], arguments["BLOCK_N"], arguments["VARIANT"].pairs
        span, streamed, pulls = pairs.depth, pairs.streamed, "backward" in compiled.name and not pairs.streamed
        shape = f"{rows}x{columns}{f'x{span}' if streamed else ''} w{warps} s{compiled.metadata.num_stages}"
        counts = sass.per_tile(listing, arguments["width"] // span) if listing else Counter()
        visited = 0.5 if arguments.get("TRIANGLE") else 1
        per_pair = visited * 32 * warps / (rows * columns)
        instructions, mufu = counts.total() * per_pair, counts["MUFU"] * per_pair
        widths = arguments["width"] * (2 if pulls else 1) + arguments["guide_width"]
        flops = visited * 2 * widths * (3 if pairs.exact else 1)
        tensor_cores = bool(counts) if listing else tensor_cores
    atomics = re.findall(r"\b(?:atom|red)\.\S+", compiled.asm["ptx"])
    return Kernel(
        name=compiled.name,
        arch=arch,
        shape=shape,
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spill_bytes=max(map(int, re.findall(r"(\d+) bytes spill", log))),
        shared_bytes=compiled.metadata.shared,
        tensor_columns=getattr(compiled.metadata, "tmem_size", 0) or 0,
        warnings=tuple(line for line in log.splitlines() if re.search(r"warning|\(C\d+\)|Performance", line)),
        tensor_cores=tensor_cores,
        atomics=len(atomics) > (0 if shape else 1) or any("f32" in each or "f16" in each for each in atomics),
        instructions=instructions,
        mufu=mufu,
        flops=flops,
    )


class Launch(NamedTuple):
    key: str  # the same for launches of the same compiled kernel
    kernel: Kernel


_described: dict[tuple[str, Any], Kernel] = {}


def _reports(compiled: Any, log: str, counts: bool) -> tuple[str, str]:
    """ptxas's log, and the disassembly for `counts`. Triton's cache keeps neither, so they are added to its entry."""
    cache = get_cache_manager(compiled.hash)
    if log:
        cache.put(log, "ptxas.log", binary=False)
    if not (log_path := cache.get_file("ptxas.log")):
        raise RuntimeError(f"the audit's cache has no report for {compiled.name}; delete {knobs.cache.dir}")
    if not counts:
        return Path(log_path).read_text(), ""
    listing_path = cache.get_file("listing.sass") or cache.put(_disassemble(compiled.asm["cubin"]), "listing.sass")
    return Path(log_path).read_text(), Path(listing_path).read_text()


@contextlib.contextmanager
def compiling(arch: int, counts: bool = True) -> Iterator[list[Launch]]:
    """While open, every Triton launch is compiled for `arch` instead of run, and is added to the list.

    Without `counts` its instructions are not counted, which saves a third of the time.
    """
    if knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET set")
    if arch not in CHIPS:
        raise ValueError(f"arch must be one of {list(CHIPS)}, got {arch!r}")
    launches: list[Launch] = []
    run = JITFunction.run

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        """Like the interpreter, it returns no kernel that a later launch could call directly."""
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = run(function, *args, grid=grid, warmup=True, **keywords)
        key = (compiled.hash, (keywords.get("width"), keywords.get("guide_width"), counts))
        if key not in _described:
            reports = _reports(compiled, log.getvalue(), counts and "BLOCK_M" in keywords)
            _described[key] = _describe(compiled, *reports, keywords, arch)
        launches.append(Launch(compiled.hash, _described[key]))

    with (
        mock.patch.object(driver, "_active", _Driver(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
        knobs.nvidia.scope(),
        knobs.cache.scope(),
    ):
        knobs.nvidia.dump_ptxas_log = True
        knobs.cache.dir = str(Path(knobs.cache.dir, "wcl-audit"))
        yield launches
