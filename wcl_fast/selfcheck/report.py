"""What `check` found, and how it is printed."""

import os
import platform
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

WIDTH = 100
LOOSE = 0.05  # a limit above this would let a serious fault through


@dataclass(frozen=True)
class Comparison:
    quantity: str
    error: float  # relative
    table_limit: float
    allowance: float = 0.0  # what the formula's conditioning adds

    @property
    def limit(self) -> float:
        return self.table_limit + self.allowance

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class CallReport:
    """Of one call of one of our losses."""

    call: str
    device: torch.device
    backend: str
    precision: str
    kernels: tuple[str, ...]
    comparisons: tuple[Comparison, ...]  # none if the loss is not finite in float64

    @property
    def ok(self) -> bool:
        return bool(self.comparisons) and all(each.ok for each in self.comparisons)

    def __str__(self) -> str:
        simulated = ", in Triton's interpreter" if self.backend == "triton" and _interpreted() else ""
        lines = [_wrapped(self.call, "    "), f"Back end: {self.backend}{simulated}. Precision: {self.precision}."]
        lines += (
            ["Kernels:", *(f"    {name}" for name in self.kernels)] if self.kernels else ["Kernels: PyTorch's own."]
        )
        if self.comparisons:
            rows = [
                [each.quantity, f"{each.error:.1e}", f"{each.limit:.1e}", "ok" if each.ok else "FAILED"]
                for each in self.comparisons
            ]
            lines += ["", markdown(["Against float64", "Error", "Limit", "Result"], rows)]
        return "\n".join([*lines, *(f"\n{_wrapped(remark)}" for remark in self._remarks())])

    def _remarks(self) -> Iterable[str]:
        if not self.comparisons:
            yield (
                "Nothing could be compared, because the loss is not finite in float64 either. Look for a NaN or an "
                "infinity in the inputs, a negative weight or a temperature that is not positive, and check again."
            )
            return
        if any(each.allowance > each.table_limit for each in self.comparisons):
            yield "Some limits are wider than usual: on these inputs the formula magnifies rounding, or it jumps."
        if self.ok and any(each.limit > LOOSE for each in self.comparisons):
            hint = ' precision="exact" narrows them.' if self.precision == "fast" else ""
            yield f"Limits above {LOOSE} prove little, so check another batch too.{hint}"
        if not self.ok:
            yield f"Do not train with this call as it is. {self._remedy()} Please put this report into a bug report."

    def _remedy(self) -> str:
        if self.backend != "triton" or not self.comparisons[-1].ok:
            return 'Pass backend="reference" if the dense formula fits in memory, or try another device or PyTorch.'
        tiles = "Unset WCL_TILES and check again. " if os.environ.get("WCL_TILES") else ""
        exact = ' precision="exact" runs other kernels, which may pass.' if self.precision == "fast" else ""
        return f'{tiles}Pass backend="torch", which needs no Triton and keeps memory linear.{exact}'


@dataclass(frozen=True, repr=False)
class Report:
    calls: tuple[CallReport, ...]
    finite: bool = True  # False if the function returned one number, and that is an infinity or NaN

    @property
    def ok(self) -> bool:
        return self.finite and all(call.ok for call in self.calls)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "The check passed." if self.ok else "The check FAILED."
        verdict += "" if self.finite else " The loss that the function returned is not finite."
        return "\n\n".join([surroundings(call.device for call in self.calls), *map(str, self.calls), verdict])


def _interpreted() -> bool:
    return bool(sys.modules["triton"].knobs.runtime.interpret)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        return f"{found.name} (sm_{found.major}{found.minor}, {found.total_memory / 2**30:.0f} GiB)"
    if device.type != "cpu":
        return str(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']} CPU (threads: {torch.get_num_threads()})"


def surroundings(devices: Iterable[torch.device]) -> str:
    """The devices and the versions. Triton is named only if something has loaded it."""
    names = {"wcl_fast": "wcl-fast", "torch": "PyTorch", "triton": "Triton"}
    versions = [
        f"{name} {sys.modules[module].__version__}" for module, name in names.items() if sys.modules.get(module)
    ]
    versions += [f"Python {platform.python_version()}", platform.system()]
    lines = [f"Device: {', '.join(dict.fromkeys(map(device_name, devices)))}", f"Versions: {', '.join(versions)}"]
    return "\n".join(lines + ([f"WCL_TILES: {path}"] if (path := os.environ.get("WCL_TILES")) else []))


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table with aligned columns, so that it also reads well in a terminal."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
