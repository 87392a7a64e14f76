"""The functions that a `pair_weight` may call. Each works element-wise, on a pair's fields and on plain numbers.

>>> from wcl_fast import op
>>> def hard_but_not_false(pair):
...     return op.where(pair.cos > pair.positive, 0.0, op.exp(2.0 * pair.cos))
>>> query, key = torch.randn(2, 64, 32)
>>> wcl_fast.info_nce_loss(query, key, pair_weight=hard_but_not_false).shape
torch.Size([])
"""

import builtins
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wcl_fast._call.pair_weight import Symbol, apply

__all__ = ["abs", "exp", "log", "maximum", "minimum", "sigmoid", "sqrt", "where"]


def _call(operation: str, on_tensors: Callable[..., Any], on_numbers: Callable[..., Any], *values: Any) -> Any:
    if any(isinstance(value, Symbol) for value in values):
        return apply(operation, *values)
    for like in values:
        if isinstance(like, Tensor):
            return on_tensors(*[value if isinstance(value, Tensor) else like.new_full((), value) for value in values])
    return on_numbers(*values)


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _call("exp", torch.exp, math.exp, x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _call("log", torch.log, math.log, x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _call("sqrt", torch.sqrt, math.sqrt, x)


def abs(x: Any) -> Any:
    """The absolute value."""
    return _call("abs", torch.abs, builtins.abs, x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(−x))."""
    return _call("sigmoid", torch.sigmoid, lambda value: (1 + math.tanh(value / 2)) / 2, x)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values."""
    return _call("minimum", torch.minimum, min, a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values."""
    return _call("maximum", torch.maximum, max, a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the comparison `condition` holds, and otherwise `b`."""
    if isinstance(condition, Symbol):
        return apply("where", condition, a, b, conditions=1)
    if isinstance(condition, Tensor):
        return torch.where(condition, a, b)
    return a if condition else b
