"""The keywords that every loss takes, and what their "auto" values resolve to."""

import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from wcl_fast import checks
from wcl_fast.tracing import constant_when_compiled

OLDEST_CAPABILITY = (8, 0)
OLDEST_TRITON = "3.6"

_served_gpus: set[torch.device] = set()  # known to run the kernels, and not asked again


class Common(TypedDict, total=False):
    """Keywords shared by every loss function and module."""

    reduction: Literal["mean", "sum", "none"]
    backend: Literal["auto", "triton", "torch", "reference"]
    precision: Literal["auto", "fast", "exact"]
    gather_distributed: bool
    process_group: Any
    even_batches: bool


DEFAULTS: dict[str, Any] = {
    "reduction": "mean",
    "backend": "auto",
    "precision": "auto",
    "gather_distributed": False,
    "process_group": None,
    "even_batches": False,
}


def complete(common: Mapping[str, Any]) -> dict[str, Any]:
    """Check the common keywords and fill in their defaults."""
    if not common:
        return dict(DEFAULTS)
    for name in common:
        if name not in DEFAULTS:
            raise TypeError(f"unknown option {name}={common[name]!r}; the common options are {', '.join(DEFAULTS)}")
    options = {**DEFAULTS, **common}
    checks.choice("reduction", options["reduction"], ("mean", "sum", "none"))
    checks.choice("backend", options["backend"], ("auto", "triton", "torch", "reference"))
    checks.choice("precision", options["precision"], ("auto", "fast", "exact"))
    checks.flag("gather_distributed", options["gather_distributed"])
    checks.flag("even_batches", options["even_batches"])
    if options["process_group"] is not None and not options["gather_distributed"]:
        raise ValueError("process_group needs gather_distributed=True, got gather_distributed=False")
    return options


def _triton_obstacle(device: torch.device) -> str:
    """Why the kernels cannot run on `device`, or an empty string if they can."""
    if device.type == "cuda":
        if torch.version.hip:
            return "the kernels are written for NVIDIA GPUs"
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_CAPABILITY:
            return f"the kernels need compute capability 8.0 or newer, and {device} has {major}.{minor}"
    try:
        version = importlib.import_module("triton").__version__
        if torch.torch_version.TorchVersion(version) < OLDEST_TRITON:
            return f"the kernels need Triton {OLDEST_TRITON} or newer, and {version} is installed"
        importlib.import_module("wcl_kernels.plan")
        from wcl_kernels import runtime
    except Exception as error:  # a broken install can raise anything
        return f"Triton is missing or broken ({type(error).__name__}: {error})"
    if device.type == "cuda":
        return runtime.failure(device)
    if not runtime.serves(device):
        return f"the kernels need CUDA tensors (or TRITON_INTERPRET=1), got tensors on {device}"
    return ""


@functools.cache
def _automatic_backend(device: torch.device) -> str:
    if device.type != "cuda":
        return "torch"
    obstacle = _triton_obstacle(device)
    if obstacle:
        warnings.warn(f"wcl_fast is using its slower torch back end: {obstacle}", stacklevel=2)
    return "torch" if obstacle else "triton"


@constant_when_compiled
def resolve_backend(backend: str, device: torch.device, double: bool) -> str:
    if backend == "auto":
        return "torch" if double else _automatic_backend(device)
    if backend == "triton":
        if double:
            raise TypeError("backend='triton' takes float16, bfloat16 or float32, got float64; use backend='torch'")
        if device not in _served_gpus and (obstacle := _triton_obstacle(device)):
            raise ValueError(f"backend='triton' cannot run: {obstacle}; use backend='auto' or 'torch'")
        if device.type == "cuda":
            _served_gpus.add(device)
    return backend


@constant_when_compiled
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_exact(precision: str, inputs: Sequence[Tensor]) -> bool:
    if precision != "auto":
        return precision == "exact"
    if all(x.element_size() == 2 for x in inputs):
        return False
    device = inputs[0].device.type
    return not ((device != "meta" and torch.is_autocast_enabled(device)) or _allows_tf32())
