"""The two-view losses in the style of the papers' programs, which copy the negatives out with `masked_select`.

They show what a user of those programs gains. The baselines to beat are in `wcl_fast.selfcheck.baselines`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast.selfcheck.baselines import MARGIN, TAU_PLUS, TEMPERATURE


def _cosines(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's cosines to its negatives, and to its positive."""
    z = F.normalize(torch.cat([first, second]))
    sample = torch.arange(len(z), device=z.device) % len(first)
    negatives = (z @ z.T).masked_select(sample[:, None] != sample).view(len(z), -1)
    return negatives, (z * z.roll(len(first), 0)).sum(1, dtype=torch.float32)


def _sum(values: Tensor) -> Tensor:
    return values.sum(1, dtype=torch.float32)


def _debiased(total: Tensor, positive: Tensor, tau_plus: float = TAU_PLUS) -> Tensor:
    n, p = len(total) - 2, (positive / TEMPERATURE).exp()
    return (((total - tau_plus * n * p) / (1 - tau_plus)).clamp_min(n * math.exp(-1 / TEMPERATURE)) / p).log1p().mean()


def wcl_loss(z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, difficulty: str = "similarity") -> Tensor:
    cos, positive = _cosines(z1, z2)
    e = (cos / TEMPERATURE).exp()
    with torch.no_grad():
        biased, _ = _cosines(b1, b2)
        u, v = (e, (biased / TEMPERATURE).exp()) if difficulty == "similarity" else (2 - 2 * cos, 2 - 2 * biased)
        u, v = F.normalize(u), F.normalize(v)
        weights = u.div_(v.add_(u).add_(1e-6)).add_(1)
    return _debiased(_sum(weights * e), positive)


def bias_amplifying_loss(b1: Tensor, b2: Tensor, negatives: str = "sum") -> Tensor:
    cos, positive = _cosines(b1, b2)
    n, near = len(cos) - 2, 2 - 2 * positive
    far = 2 * n - 2 * _sum(cos)
    return (near - (far - TAU_PLUS * n * near) / ((1 - TAU_PLUS) * (n if negatives == "mean" else 1))).mean()


def nt_xent_loss(z1: Tensor, z2: Tensor) -> Tensor:
    return debiased_loss(z1, z2, 0.0)


def debiased_loss(z1: Tensor, z2: Tensor, tau_plus: float = TAU_PLUS) -> Tensor:
    cos, positive = _cosines(z1, z2)
    return _debiased(_sum((cos / TEMPERATURE).exp()), positive, tau_plus)


def hard_negative_loss(z1: Tensor, z2: Tensor) -> Tensor:
    cos, positive = _cosines(z1, z2)
    e = (cos / TEMPERATURE).exp()
    return _debiased((len(cos) - 2) * _sum(e * e) / _sum(e), positive)  # β = 1


def _mined(z1: Tensor, z2: Tensor, mining: str) -> tuple[Tensor, Tensor]:
    """The cosines of the negatives that count, and those of the positives as a column."""
    cos, positive = _cosines(z1, z2)
    positive = positive[:, None].to(cos.dtype)
    if mining == "all":
        return cos, positive
    with torch.no_grad():
        chosen = torch.where(cos < positive, cos, -3 - cos).argmax(1, keepdim=True)
    return cos.gather(1, chosen), positive


def nt_logistic_loss(z1: Tensor, z2: Tensor, mining: str = "all") -> Tensor:
    cos, positive = _mined(z1, z2, mining)
    pull = F.softplus(positive.float() / -TEMPERATURE).mean()
    return pull + F.softplus(cos / TEMPERATURE).mean(dtype=torch.float32)


def margin_triplet_loss(z1: Tensor, z2: Tensor, mining: str = "all") -> Tensor:
    cos, positive = _mined(z1, z2, mining)
    return (cos - (positive - MARGIN)).relu().mean(dtype=torch.float32)
