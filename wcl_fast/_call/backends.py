"""Choosing a back end for a device, and finding its plan for a call."""

import functools
import importlib
import warnings

import torch
from torch import Tensor

from wcl_fast._call.distributed import Shards, Spread
from wcl_fast._call.dynamo import constant_when_compiled
from wcl_kernels.backend import Backend, Plan
from wcl_kernels.problem import Inputs, Numbers, Request, Shapes, Share, regime_of
from wcl_kernels.tiled import plan as tiled

OLDEST_CAPABILITY = (8, 0)
OLDEST_TRITON = "3.6"
KERNELS_WIDTH = 4096  # the first and the last kernel hold whole rows in registers

_TOO_WIDE = f"the kernels take embeddings up to {KERNELS_WIDTH} wide"
_served_gpus: set[torch.device] = set()  # known to run the kernels, and not asked again


@functools.cache
def backend_named(name: str) -> Backend:
    if name == "torch":
        return tiled
    from wcl_kernels.gpu import plan as gpu  # only now, so that the torch back end never loads Triton

    return gpu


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
        backend_named("triton")
        from wcl_kernels.gpu.host import runtime
    except Exception as error:  # a broken install can raise anything
        return f"Triton is missing or broken ({type(error).__name__}: {error})"
    if device.type == "cuda":
        return runtime.failure(device)
    if not runtime.serves(device):
        return f"the kernels need CUDA tensors (or TRITON_INTERPRET=1), got tensors on {device}"
    return ""


@functools.cache
def _automatic_backend(device: torch.device, too_wide: bool) -> str:
    if device.type != "cuda":
        return "torch"
    obstacle = _TOO_WIDE if too_wide else _triton_obstacle(device)
    if obstacle:
        warnings.warn(f"wcl_fast is using its slower torch back end: {obstacle}", stacklevel=2)
    return "torch" if obstacle else "triton"


@constant_when_compiled
def resolve_backend(backend: str, device: torch.device, double: bool, too_wide: bool = False) -> str:
    if backend == "auto":
        return "torch" if double else _automatic_backend(device, too_wide)
    if backend == "triton":
        if double:
            raise TypeError("backend='triton' takes float16, bfloat16 or float32, got float64; use backend='torch'")
        if too_wide:
            raise ValueError(f"backend='triton' cannot run: {_TOO_WIDE}; use backend='auto' or 'torch'")
        if device not in _served_gpus and (obstacle := _triton_obstacle(device)):
            raise ValueError(f"backend='triton' cannot run: {obstacle}; use backend='auto' or 'torch'")
        if device.type == "cuda":
            _served_gpus.add(device)
    return backend


def shapes_of(inputs: Inputs, spread: Spread) -> Shapes:
    """`inputs` hold the rows of all ranks, or with one rectangle only this rank's anchors."""

    def share(shards: Shards | None, x: Tensor) -> Share:
        return Share(0, x.shape[0], x.shape[0]) if shards is None else Share(shards.start, shards.size, shards.total)

    return Shapes(
        device=inputs.first.device,
        dtypes=Inputs(*[x if x is None else x.dtype for x in inputs]),  # type: ignore[arg-type]
        samples=share(spread.samples, inputs.first),
        negatives=None if inputs.negatives is None else share(spread.negatives, inputs.negatives),
        pooled=spread.samples is None or spread.negatives is not None,
        ranks=1 if spread.samples is None else len(spread.samples.counts),
        width=inputs.first.shape[1],
        guide_width=0 if inputs.guide_first is None else inputs.guide_first.shape[1],
        values=0 if inputs.values is None else inputs.values.shape[1],
    )


def plan_for(request: Request, shapes: Shapes, numbers: Numbers) -> tuple[Plan, Numbers]:
    """On a CPU, the torch back end looks at a learnt number, and so can take the faster path of a known one."""
    if request.backend == "torch" and shapes.device.type == "cpu":
        scale, bias, options, constants = numbers
        numbers = Numbers(_read(scale), _read(bias), type(options)(*map(_read, options)), constants)
    return backend_named(request.backend).plan_for(request, shapes, regime_of(request, shapes, numbers)), numbers


def _read(number: Tensor | float) -> float:
    return number.item() if isinstance(number, Tensor) else number
