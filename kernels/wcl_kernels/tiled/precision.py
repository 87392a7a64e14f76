"""Float32 products in full precision, whatever PyTorch is set to."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_LIBRARIES: dict[str, Any] = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
_lock = threading.RLock()  # the setting belongs to the whole process, so threads that change it take turns


def float32_precision(device_type: str) -> str:
    """How PyTorch is set to multiply float32 matrices there, such as "ieee", "tf32" or "bf16"."""
    return _LIBRARIES[device_type].matmul.fp32_precision if device_type in _LIBRARIES else "ieee"


@contextlib.contextmanager
def products_for(device: torch.device, exact: bool) -> Iterator[None]:
    """Forbid the rounding that a precision does not allow. Only "fast" allows TF32, and neither allows bfloat16."""
    settings = _LIBRARIES[device.type].matmul if device.type in _LIBRARIES else None
    with _lock:
        before = float32_precision(device.type)
        if settings and (before == "bf16" or (before == "tf32" and exact)):
            settings.fp32_precision = "ieee"
            try:
                yield
            finally:
                settings.fp32_precision = "none"  # it may have been inherited from PyTorch's general setting
                if settings.fp32_precision != before:
                    settings.fp32_precision = before
            return
    yield
