"""What the launchers need to know about Triton's driver and the device."""

import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.runtime import driver

# Without a GPU, launches are shaped as for an H100.
_DEFAULT_ARCH = 90
_DEFAULT_MULTIPROCESSORS = 132
_STAY = contextlib.nullcontext()


def serves(device: torch.device) -> bool:
    """Whether kernels can be launched on tensors of this device."""
    if knobs.runtime.interpret:
        return True
    try:
        return bool(driver.active.get_active_torch_device().type == device.type)
    except RuntimeError:  # Triton found no driver
        return False


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current CUDA device, which need not be that of the tensors."""
    return _STAY if device.index is None or device.index == torch.cuda.current_device() else torch.cuda.device(device)


def current_device() -> Any:
    """What Triton keeps its compiled kernels by."""
    return None if knobs.runtime.interpret else driver.active.get_current_device()


@triton.jit
def wcl_probe(x: tl.tensor) -> None:
    """It has no product, because LLVM ends the process when it meets one for a GPU that it does not know."""
    tl.store(x, 0.0)


def failure(device: torch.device) -> str:
    """Why Triton cannot serve a GPU, or an empty string if it can."""
    # The kinds of error come from Triton, the C compiler, ptxas and the loader.
    try:
        current_device()
    except Exception as error:
        return f"Triton could not start, which needs a C compiler and Python.h ({type(error).__name__}: {error})"
    try:
        with on_device(device), contextlib.redirect_stdout(None):  # Triton prints all the code that ptxas refuses
            kernel = wcl_probe.warmup(torch.float16, grid=(1,), enable_fp_fusion=True)
    except Exception as error:
        return f"Triton {triton.__version__} cannot compile for {device} ({type(error).__name__}: {error})"
    try:
        with on_device(device):
            if kernel is not None:  # the interpreter has nothing to load
                kernel[1, 1, 1]  # builds the launcher and loads the code, and launches nothing
    except Exception as error:
        return f"the driver cannot load Triton's code on {device}, and may be too old ({type(error).__name__}: {error})"
    return ""


def architecture() -> int:
    """The compute capability that launches are compiled for, such as 90."""
    return _DEFAULT_ARCH if knobs.runtime.interpret else int(driver.active.get_current_target().arch)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _DEFAULT_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
