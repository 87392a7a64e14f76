"""NVTX ranges for Nsight. They are on when WCL_NVTX=1, or after `enable_nvtx()`."""

import contextlib
import os
from typing import Any

import torch

_OFF = contextlib.nullcontext()
_enabled = os.environ.get("WCL_NVTX", "0") not in ("", "0")


def enable_nvtx(enabled: bool = True) -> None:
    """Turn the ranges on or off for this process."""
    global _enabled
    _enabled = enabled


def nvtx_range(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the "wcl" domain. It does nothing when ranges are off or while `torch.compile` traces."""
    if not _enabled or torch.compiler.is_compiling():
        return _OFF
    try:
        import nvtx
    except ImportError as error:
        raise ImportError("NVTX ranges are on but the nvtx package is missing: pip install nvtx") from error
    return nvtx.annotate(name, domain="wcl")
