"""The operations that a loss's maths may use, for PyTorch tensors. `triton_op` has the same for Triton.

All of them pass a NaN on.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_kernels.maths import Value

abs = torch.abs
exp = torch.exp
exp2 = torch.exp2
log = torch.log
log1p = torch.log1p
power = torch.pow
sigmoid = torch.sigmoid
sqrt = torch.sqrt
where = torch.where


def flushed_exp2(x: Tensor, least: float = -60.0) -> Tensor:
    """2^x for pairs, or 0 where that is too small to count in a sum, because CPUs crawl on subnormal numbers."""
    return torch.threshold(x, least if x.dtype == torch.float32 else 8 * least, -math.inf).exp2_()


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)  # the default threshold leaves a step of 2e-9 in float64


def maximum(x: Value, least: Value) -> Value:
    return x.clamp_min(least) if isinstance(x, Tensor) else max(x, least)


def minimum(x: Tensor, most: Value) -> Tensor:
    return x.clamp_max(most)


def clamp(x: Tensor, least: float, most: float) -> Tensor:
    return x.clamp(least, most)


def number(condition: Tensor, like: Tensor) -> Tensor:
    """1 where the condition holds, and otherwise 0."""
    return condition.view(torch.uint8).to(like.dtype)


def sign(x: Tensor) -> Tensor:
    """1 where `x` is positive, and 0 where it is 0."""
    return x.sign()


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a·b + c."""
    return torch.addcmul(c, a, b)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """a/b over the pairs of a loss of two views, for b between 2⁻⁶³ and 2⁶³. It uses `b` up."""
    return torch.div(a, b, out=b)
