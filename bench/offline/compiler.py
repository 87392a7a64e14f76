"""Compiling, for any NVIDIA target and without a GPU, the launches that real calls make.

Triton's own launcher binds the arguments, so each kernel is specialised as it would be for a user.
Nothing runs, and outputs hold garbage. Call the losses on CPU tensors, with TRITON_INTERPRET unset.

A kernel is compiled from its intermediate form (Triton IR) without names or line numbers. So variants that come to
the same code compile once, and an edit of the source compiles only the kernels that it changes.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that a block may use, for each target
TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Report:
    """What the compiler says of a kernel."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_columns: int
    warnings: tuple[str, ...]
    tensor_cores: bool
    atomics: tuple[str, ...]  # the PTX instructions


class Options(NamedTuple):
    num_warps: int
    num_stages: int
    maxnreg: int | None
    enable_fp_fusion: bool


@dataclass(frozen=True)
class Code:
    """All that the machine code depends on, besides Triton's version."""

    ir: str
    arch: int
    options: Options

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((triton.__version__, self.arch, tuple(self.options), self.ir)).encode()).hexdigest()

    @functools.cached_property
    def report(self) -> Report:
        fields = json.loads(self._file("report.json").read_text())
        return Report(**fields | {name: tuple(fields[name]) for name in ("warnings", "atomics")})

    @property
    def listing(self) -> str:
        """The disassembly."""
        return cached_text(self.digest, "listing.sass", lambda: disassemble(self._file("kernel.cubin").read_bytes()))

    def _file(self, name: str) -> Path:
        cache = get_cache_manager(self.digest)
        if not cache.has_file("report.json"):
            cubin, report = self._compile()
            cache.put(cubin, "kernel.cubin")
            cache.put(json.dumps(dataclasses.asdict(report)), "report.json", binary=False)
        return Path(cache.get_file(name))

    def _compile(self) -> tuple[bytes, Report]:
        with (
            tempfile.TemporaryDirectory() as folder,
            knobs.cache.scope(),
            knobs.nvidia.scope(),
            knobs.compilation.scope(),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            knobs.cache.dir, knobs.nvidia.dump_ptxas_log, knobs.compilation.disable_line_info = folder, True, True
            source = Path(folder, "kernel.ttir")
            source.write_text(self.ir)
            compiled = triton.compile(str(source), GPUTarget("cuda", self.arch, 32), self.options._asdict())
        log, ptx = output.getvalue(), compiled.asm["ptx"]
        return compiled.asm["cubin"], Report(
            registers=int(re.findall(r"Used (\d+) registers", log)[0]),
            spill_bytes=max(map(int, re.findall(r"(\d+) bytes spill", log))),
            shared_bytes=compiled.metadata.shared,
            tensor_columns=getattr(compiled.metadata, "tmem_size", 0) or 0,
            warnings=tuple(line for line in log.splitlines() if re.search(r"warning|\(C\d+\)|Performance", line)),
            tensor_cores=bool(re.search(r"mma\.|mma_async", ptx)),
            atomics=tuple(re.findall(r"\b(?:atom|red)\.\S+", ptx)),
        )


def multiplied_depth(arguments: Mapping[str, Any]) -> int:
    """Over both encoders, and with an exact product counted once."""
    pairs = arguments["VARIANT"].pairs
    return (0 if pairs.reads_kept else arguments["width"]) + (arguments["guide_width"] if pairs.guide_depth else 0)


class Launch(NamedTuple):
    """A launch that did not run. Its kernel is compiled when something first asks for `code.report`."""

    name: str
    code: Code
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # those that a plan fixes, by name
    tensor_bytes: int  # of the tensors that it is given

    @property
    def is_sweep(self) -> bool:
        return "BLOCK_M" in self.arguments

    @property
    def depth(self) -> int:
        """The dimensions that a sweep multiplies for each pair. It is 0 for one that only reads kept cosines."""
        return multiplied_depth(self.arguments)


def cached_text(digest: str, name: str, make: Callable[[], str]) -> str:
    """The result of `make`, kept in Triton's cache on the disk."""
    cache = get_cache_manager(digest)
    return Path(cache.get_file(name) or cache.put(make(), name, binary=False)).read_text()


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [knobs.nvidia.nvdisasm.path, "-c", "-hex", path]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class StandInDriver:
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


def _lower(source: ASTSource, options: Options) -> str:
    """The kernel as Triton IR. None of ours asks what its target is, so this serves all of them."""
    target, context, stages = GPUTarget("cuda", 90, 32), ir.context(), {}  # type: ignore[var-annotated]
    backend = make_backend(target)
    parsed = backend.parse_options(options._asdict())
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, parsed, source.language)
    module = source.make_ir(
        target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
    )
    return re.sub(r"(tt\.func public) @\w+", r"\1 @kernel", stages["ttir"](module, {}).str_nodebug())


class _Lowered(NamedTuple):
    name: str
    ir: str
    options: Options


_lowered: dict[tuple[Any, str], _Lowered] = {}  # by kernel and specialisation


def _lower_only(
    function: Any, key: str, signature: Any, device: Any, constants: Any, parsed: Any, attributes: Any, warmup: bool
) -> _Lowered:
    """Stands in for the method with which Triton compiles a kernel that it has specialised."""
    if (function, key) not in _lowered:
        source = ASTSource(function, signature, constants, attributes)
        options = Options(*(getattr(parsed, name) for name in Options._fields))
        digest = hashlib.sha256(f"{triton.__version__} {source.hash()}".encode()).hexdigest()
        text = cached_text(digest, "kernel.ttir", lambda: _lower(source, options))
        variant = next((value for value in constants.values() if hasattr(value, "cache_key")), None)
        _lowered[function, key] = _Lowered(getattr(variant, "name", function.__name__), text, options)
    return _lowered[function, key]


_code = functools.cache(Code)


@contextlib.contextmanager
def compiling(arch: int) -> Iterator[list[Launch]]:
    """While open, every Triton launch is added to the list for `arch`, and does not run."""
    if knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET set")
    if arch not in SHARED_KIB:
        raise ValueError(f"arch must be one of {list(SHARED_KIB)}, got {arch!r}")
    launches: list[Launch] = []
    run = JITFunction.run

    def record(function: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        """Like the interpreter, it returns no kernel that a later launch could call directly."""
        lowered = run(function, *arguments, grid=grid, warmup=True, **keywords)
        tensor_bytes = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        launches.append(Launch(lowered.name, _code(lowered.ir, arch, lowered.options), grid, keywords, tensor_bytes))

    with (
        mock.patch.object(driver, "_active", StandInDriver(arch)),
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(JITFunction, "_do_compile", _lower_only),
    ):
        yield launches
