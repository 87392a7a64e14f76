"""Differentiable helpers that take O(rows) or O(rows · width) work."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def lengths(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factor the rows as `scaled · peak`, so that no square overflows. Returns scaled, its length, and peak.

    A row of zeros has infinite length, which gives it a zero direction and a zero gradient.
    """
    peak = x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)
    scaled = x / peak
    length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)
    return scaled, torch.where(length == 0, math.inf, length), peak


def unit_rows(x: Tensor) -> Tensor:
    scaled, length, _ = lengths(x)
    return scaled / length


def log1p_exp(x: Tensor) -> Tensor:
    """softplus, without the 2e-9 step that its default threshold leaves in float64."""
    return F.softplus(x, threshold=40)


def by_view(values: Tensor) -> Tensor:
    """Rearrange one value per anchor from the engine's order, which alternates views, to [2, rows]."""
    return values.reshape(-1).unflatten(0, (-1, 2)).T if values.numel() else values.reshape(2, 0)
