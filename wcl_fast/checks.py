"""Argument checks. Each error names the argument, the value given and what is allowed."""

import math
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

MAX_WIDTH = 4096
MAX_ROWS = 2**24  # row indices and label ids travel through the sweeps as float32
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Scalar = float | Tensor


def choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def _real(name: str, value: object, allowed: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be {allowed}, got {type(value).__name__} {value!r}")
    return float(value)


def at_least_zero(name: str, value: object, below: float = math.inf) -> float:
    """Return `value` as a float in [0, below)."""
    number = _real(name, value, "a real number")
    if not 0 <= number < below:
        raise ValueError(f"{name} must be in [0, {below}), got {value!r}")
    return number


def above(name: str, value: object, low: float = 0, kind: str = "a real number") -> float:
    """Return `value` as a finite float greater than `low`."""
    number = _real(name, value, kind)
    if not low < number < math.inf:
        raise ValueError(f"{name} must be finite{f' and greater than {low}' if low > -math.inf else ''}, got {value!r}")
    return number


def scalar(name: str, value: Scalar, *, positive: bool = True) -> Scalar:
    """Check a number that may be learnt. A tensor's value is read only where that cannot stall a device."""
    if not isinstance(value, Tensor):
        return above(name, value, 0 if positive else -math.inf, "a real number or a 0-dim tensor")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {value.dtype}")
    if value.numel() != 1:
        raise ValueError(f"{name} must be a number or a tensor with one element, got shape {tuple(value.shape)}")
    readable = value.device.type == "cpu" and type(value) in (Tensor, torch.nn.Parameter)
    if positive and readable and not torch.compiler.is_compiling() and value.item() <= 0:
        raise ValueError(f"{name} must be greater than 0, got {value.item()}")
    return value


def embeddings(inputs: Mapping[str, Tensor]) -> None:
    """Every input is a dense floating-point matrix of a supported size, and all share a device."""
    first = next(iter(inputs))
    for name, x in inputs.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
        if x.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got layout {x.layout}")
        if x.dim() != 2:
            raise ValueError(f"{name} must be 2-D (batch, width), got shape {tuple(x.shape)}")
        if not 1 <= x.shape[1] <= MAX_WIDTH:
            raise ValueError(f"{name} must have a width from 1 to {MAX_WIDTH}, got shape {tuple(x.shape)}")
        if x.device != inputs[first].device:
            raise ValueError(f"{name} must be on the device of {first}, {inputs[first].device}, got {x.device}")


def same_size(inputs: Mapping[str, Tensor], first: str, second: str, dim: int) -> None:
    a, b = inputs[first], inputs[second]
    if a.shape[dim] != b.shape[dim]:
        raise ValueError(
            f"{first} and {second} must have the same {('number of rows', 'width')[dim]}, "
            f"got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )


def row_count(name: str, rows: int, least: int = 1) -> None:
    if not least <= rows <= MAX_ROWS // 2:
        raise ValueError(f"{name} must have from {least} to {MAX_ROWS // 2} rows, got {rows}")


def labels(value: object, x: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"labels must be a torch.Tensor, got {type(value).__name__}")
    if value.is_floating_point() or value.is_complex():
        raise TypeError(f"labels must have an integer dtype, got {value.dtype}")
    if value.shape != x.shape[:1]:
        raise ValueError(f"labels must have shape ({x.shape[0]},), one per embedding, got {tuple(value.shape)}")
    if value.device != x.device:
        raise ValueError(f"labels must be on the device of embeddings, {x.device}, got {value.device}")
