"""The dense formulas as a practised user would write them: the baselines to beat.

They take a case's inputs and options, multiply in the inputs' dtype, and skip the care that
`wcl_fast.reference` takes over extreme temperatures. `select` chooses how the negatives are singled out:
by masking the matrix in place, or with `masked_select`, in the style of the papers' programs.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _cosines(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """All cosines, and each anchor's to its positive."""
    z = F.normalize(torch.cat([first, second]), dim=1)
    return z @ z.T, (z * z.roll(len(first), 0)).sum(1, dtype=torch.float32)


def _excluded(cos: Tensor) -> Tensor:
    sample = torch.arange(len(cos), device=cos.device) % (len(cos) // 2)
    return sample[:, None] == sample


def _negatives(values: Tensor, excluded: Tensor, neutral: float, select: bool) -> Tensor:
    return values.masked_select(~excluded).view(len(values), -1) if select else values.masked_fill(excluded, neutral)


def _sum(values: Tensor) -> Tensor:
    return values.sum(1, dtype=torch.float32)


def _debiased(total: Tensor, positive: Tensor, t: float, tau_plus: float) -> Tensor:
    n, p = len(total) - 2, (positive / t).exp()
    return (((total - tau_plus * n * p) / (1 - tau_plus)).clamp_min(n * math.exp(-1 / t)) / p).log1p().mean()


def wcl_loss(
    z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, difficulty: str = "similarity", select: bool = False
) -> Tensor:
    t = 0.5
    cos, positive = _cosines(z1, z2)
    excluded = _excluded(cos)
    e = _negatives((cos / t).exp(), excluded, 0, select)
    with torch.no_grad():
        b = F.normalize(torch.cat([b1, b2]), dim=1)
        if difficulty == "similarity":
            u, v = e, _negatives((b @ b.T).div_(t).exp_(), excluded, 0, select)
        else:
            u, v = (_negatives(2 - 2 * each, excluded, 0, select) for each in (cos, b @ b.T))
        u, v = F.normalize(u, dim=1), F.normalize(v, dim=1)
        weights = u.div_(v.add_(u).add_(1e-6)).add_(1)
    return _debiased(_sum(weights * e), positive, t, 0.1)


def bias_amplifying_loss(b1: Tensor, b2: Tensor, negatives: str = "sum", select: bool = False) -> Tensor:
    cos, positive = _cosines(b1, b2)
    n, near = len(cos) - 2, 2 - 2 * positive
    far = 2 * n - 2 * _sum(_negatives(cos, _excluded(cos), 0, select))
    return (near - (far - 0.1 * n * near) / (0.9 * (n if negatives == "mean" else 1))).mean()


def nt_xent_loss(z1: Tensor, z2: Tensor, select: bool = False) -> Tensor:
    if select:
        return debiased_loss(z1, z2, 0.0, select)
    z = F.normalize(torch.cat([z1, z2]), dim=1)
    logits = ((z / 0.5) @ z.T).fill_diagonal_(-math.inf)
    return _cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(z1)))


def debiased_loss(z1: Tensor, z2: Tensor, tau_plus: float = 0.1, select: bool = False) -> Tensor:
    cos, positive = _cosines(z1, z2)
    return _debiased(_sum(_negatives((cos / 0.5).exp(), _excluded(cos), 0, select)), positive, 0.5, tau_plus)


def hard_negative_loss(z1: Tensor, z2: Tensor, select: bool = False) -> Tensor:
    cos, positive = _cosines(z1, z2)
    e = _negatives((cos / 0.5).exp(), _excluded(cos), 0, select)
    return _debiased((len(cos) - 2) * _sum(e * e) / _sum(e), positive, 0.5, 0.1)  # β = 1


def _mined(z1: Tensor, z2: Tensor, mining: str, select: bool, pair: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    cos, positive = _cosines(z1, z2)
    threshold = positive[:, None].to(cos.dtype)
    if mining == "all":
        return _sum(pair(_negatives(cos, _excluded(cos), -math.inf, select), threshold)).mean() / (len(cos) - 2)
    cos = _negatives(cos, _excluded(cos), math.inf, select)
    with torch.no_grad():
        chosen = torch.where(cos < threshold, cos, -3 - cos).argmax(1, keepdim=True)
    return pair(cos.gather(1, chosen), threshold).float().mean()


def nt_logistic_loss(z1: Tensor, z2: Tensor, mining: str = "all", select: bool = False) -> Tensor:
    pull = F.softplus(F.cosine_similarity(z1, z2).float() / -0.5).mean()
    return pull + _mined(z1, z2, mining, select, lambda cos, _: F.softplus(cos / 0.5))


def margin_triplet_loss(z1: Tensor, z2: Tensor, mining: str = "all", select: bool = False) -> Tensor:
    return _mined(z1, z2, mining, select, lambda cos, positive: (cos - (positive - 0.4)).relu())


def _cross_entropy(logits: Tensor, targets: Tensor | None = None) -> Tensor:
    targets = torch.arange(len(logits), device=logits.device) if targets is None else targets
    return F.cross_entropy(logits, targets, reduction="none").float().mean()


def info_nce_loss(query: Tensor, key: Tensor, negatives: Tensor | None = None) -> Tensor:
    candidates = key if negatives is None else torch.cat([key, negatives])
    return _cross_entropy((F.normalize(query) / 0.07) @ F.normalize(candidates).T)


def clip_loss(image: Tensor, text: Tensor, logit_scale: Tensor | float) -> Tensor:
    logits = (logit_scale * F.normalize(image)) @ F.normalize(text).T
    return (_cross_entropy(logits) + _cross_entropy(logits.T)) / 2


def siglip_loss(image: Tensor, text: Tensor, logit_scale: Tensor | float, logit_bias: Tensor | float) -> Tensor:
    logits = (logit_scale * F.normalize(image)) @ F.normalize(text).T + logit_bias
    return (_sum(F.softplus(logits)) - logits.diagonal()).mean()


def supcon_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    z = F.normalize(embeddings)
    logits = (z / 0.1) @ z.T
    alike = (labels[:, None] == labels).fill_diagonal_(False)
    count = alike.sum(1)
    pull = _sum(logits * alike) / count.clamp_min(1)
    losses = logits.fill_diagonal_(-math.inf).logsumexp(1) - pull
    return (losses * (count > 0)).sum() / (count > 0).sum().clamp_min(1)
