"""The operations that a loss's maths may use, for PyTorch tensors. `gpu.device.op` has the same for Triton.

None of them changes its arguments, and all but `step` and `number` pass a NaN on.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_kernels.maths import Value


def _also_for_numbers(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An option or the scale is a plain number here, where Triton has a tensor."""
    return lambda x, *others: function(x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64), *others)


abs = _also_for_numbers(torch.abs)
exp = _also_for_numbers(torch.exp)
exp2 = _also_for_numbers(torch.exp2)
log = _also_for_numbers(torch.log)
log1p = _also_for_numbers(torch.log1p)  # of a finite number
power = _also_for_numbers(torch.pow)  # to a finite exponent
sigmoid = _also_for_numbers(torch.sigmoid)
sqrt = _also_for_numbers(torch.sqrt)
clamp = _also_for_numbers(torch.clamp)
minimum = _also_for_numbers(torch.clamp_max)
where = torch.where


@_also_for_numbers
def flushed_exp2(x: Tensor) -> Tensor:
    """2^x to within 2⁻⁶⁰. A smaller result may be 0, because CPUs crawl on subnormal numbers."""
    return exp2_above(x, -60.0)


def exp2_above(x: Tensor, least: float) -> Tensor:
    """For the torch back end alone: 2^x, or 0 where x is below `least`, or below 8 times that in float64."""
    return torch.threshold(x, least if x.dtype == torch.float32 else 8 * least, -math.inf).exp2_()


@_also_for_numbers
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)  # the default threshold leaves a step of 2e-9 in float64


def maximum(x: Value, least: Value) -> Value:
    if isinstance(x, Tensor):
        return x.clamp_min(least)
    return least.clamp_min(x) if isinstance(least, Tensor) else max(x, least)


def number(condition: Tensor, like: Tensor) -> Tensor:
    """1 where the condition holds, and otherwise 0."""
    return condition.view(torch.uint8).to(like.dtype)


@_also_for_numbers
def step(x: Tensor) -> Tensor:
    """1 where `x` is positive, and otherwise 0."""
    return torch.gt(x, 0, out=torch.empty_like(x))


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a·b + c."""
    return torch.addcmul(c, a, b)


def divide_views(a: Tensor, b: Tensor) -> Tensor:
    """a/b over a tile of pairs, for b between 2⁻⁶³ and 2⁶³. A loss that uses it must have two views."""
    return a / b
