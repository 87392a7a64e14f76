"""The lengths of embeddings, and their unit rows, in PyTorch."""

import math

import torch
from torch import Tensor


def _largest(x: Tensor) -> Tensor:
    """Dividing a row by this first keeps its squares finite."""
    return x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)


def unit_rows(x: Tensor) -> Tensor:
    """Differentiable. A row of zeros stays zero, and gets a zero gradient."""
    scaled = x / _largest(x)
    length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)
    return scaled / torch.where(length == 0, math.inf, length)


def lengths(x: Tensor) -> Tensor:
    """As a column. A row of zeros has infinite length, which gives it a zero direction and a zero gradient."""
    if x.is_cpu:  # where looking costs nothing, ordinary rows take one pass
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        shortest, longest = length.aminmax()
        if float(shortest) > 1e-12 and float(longest) < 1e12:
            return length
    largest = _largest(x)
    length = torch.linalg.vector_norm(x / largest, dim=-1, keepdim=True).mul_(largest)
    return length.masked_fill_(length == 0, math.inf)
