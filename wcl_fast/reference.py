"""The dense reference: each loss as its textbook formula on the whole matrix of cosines.

It shares no maths with the fast back ends, takes memory quadratic in the batch, and can be
differentiated any number of times. Every function returns one loss per anchor.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast.checks import Scalar


def _normalize(x: Tensor) -> Tensor:
    x = x / x.detach().abs().amax(1, keepdim=True).clamp_min(1e-30)  # so that no square overflows
    squares = x.square().sum(1, keepdim=True)
    zero = squares == 0
    return x * ~zero / (squares + zero).sqrt()


def _log1p_exp(x: Tensor) -> Tensor:
    return -F.logsigmoid(-x)


def _two_views(z1: Tensor, z2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All cosines [M, M], each anchor's positive cosine [M, 1], and where a column is not a negative."""
    z = _normalize(torch.cat([z1, z2]))
    sample = torch.arange(z.shape[0], device=z.device) % z1.shape[0]
    positive = (z * z.roll(z1.shape[0], 0)).sum(1, keepdim=True)
    return z @ z.T, positive, sample[:, None] == sample


def _softmax_loss(
    cos: Tensor,
    positive: Tensor,
    excluded: Tensor,
    t: Scalar,
    weights: Tensor | float | None = None,
    tau_plus: float | None = None,
) -> Tensor:
    """log(1 + G/p), with G and p divided by the row's largest exponential so that neither overflows."""
    logits = ((cos - positive) / t).masked_fill(excluded, -math.inf)
    shift = logits.detach().amax(1, keepdim=True).clamp_min(0)
    e, p = (logits - shift).exp(), (-shift).exp()
    g = (e if weights is None else weights * e).sum(1, keepdim=True)
    if tau_plus is not None:
        n = cos.shape[1] - 2
        floor = n * ((-1 - positive) / t - shift).exp()
        g = torch.maximum((g - tau_plus * n * p) / (1 - tau_plus), floor)
    small = g < p  # log1p of a ratio below 1 keeps a tiny loss's digits, and never overflows
    larger = torch.where(small, p, g)
    loss = (torch.where(small, g, p) / larger).log1p() + torch.where(small, 0, shift + larger.log())
    return (loss + 0 * positive).squeeze(1)  # a NaN shows even with no negative


def nt_xent(z1: Tensor, z2: Tensor, t: Scalar) -> Tensor:
    return _softmax_loss(*_two_views(z1, z2), t)


def debiased(z1: Tensor, z2: Tensor, t: Scalar, tau_plus: float, weight: float) -> Tensor:
    return _softmax_loss(*_two_views(z1, z2), t, weight, tau_plus)


def hard_negative(z1: Tensor, z2: Tensor, t: Scalar, tau_plus: float, beta: float) -> Tensor:
    cos, positive, excluded = _two_views(z1, z2)
    importance = (beta * cos / t).masked_fill(excluded, torch.finfo(cos.dtype).min).softmax(1)
    return _softmax_loss(cos, positive, excluded, t, (cos.shape[1] - 2) * importance, tau_plus)


def _difficulty(cos: Tensor, excluded: Tensor, t: Scalar, measure: str) -> Tensor:
    if measure == "similarity":
        scores = (cos / t).masked_fill(excluded, torch.finfo(cos.dtype).min).softmax(1)  # exp(cos/t) up to a factor
    else:
        scores = (2 - 2 * cos).clamp_min(0).masked_fill(excluded, 0)
    return F.normalize(scores, dim=1)


def wcl(z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, t: Scalar, tau_plus: float, difficulty: str) -> Tensor:
    cos, positive, excluded = _two_views(z1, z2)
    with torch.no_grad():
        b = _normalize(torch.cat([b1, b2]))
        u = _difficulty(cos, excluded, t, difficulty)
        v = _difficulty(b @ b.T, excluded, t, difficulty)
        weights = 1 + u / (u + v + 1e-6) + 0 * b.sum()  # a NaN in b shows even when there is no negative
    return _softmax_loss(cos, positive, excluded, t, weights, tau_plus)


def bias_amplifying(b1: Tensor, b2: Tensor, tau_plus: float, negatives: str) -> Tensor:
    cos, positive, excluded = _two_views(b1, b2)
    near, far = 2 - 2 * positive, 2 - 2 * cos
    repulsion = ((far - tau_plus * near) / (1 - tau_plus)).masked_fill(excluded, 0).sum(1)
    return near.squeeze(1) - repulsion / (max(cos.shape[1] - 2, 1) if negatives == "mean" else 1)


def _mined_mean(values: Tensor, cos: Tensor, positive: Tensor, excluded: Tensor, mining: str) -> Tensor:
    """The mean of `values` over the negatives that `mining` keeps."""
    kept = ~excluded
    if mining == "semi_hard":
        easier = kept & (cos < positive)
        hardest_easier = cos.masked_fill(~easier, -math.inf).argmax(1)
        easiest = cos.masked_fill(excluded, math.inf).argmin(1)
        chosen = torch.where(easier.any(1), hardest_easier, easiest)
        kept = kept & (chosen[:, None] == torch.arange(cos.shape[1], device=cos.device))
    return (values * kept).sum(1) / kept.sum(1).clamp_min(1)


def nt_logistic(z1: Tensor, z2: Tensor, t: Scalar, mining: str) -> Tensor:
    cos, positive, excluded = _two_views(z1, z2)
    return _log1p_exp(-positive.squeeze(1) / t) + _mined_mean(_log1p_exp(cos / t), cos, positive, excluded, mining)


def margin_triplet(z1: Tensor, z2: Tensor, margin: float, mining: str) -> Tensor:
    cos, positive, excluded = _two_views(z1, z2)
    return _mined_mean((cos - positive + margin).relu(), cos, positive, excluded, mining)


def _diagonal(cos: Tensor) -> Tensor:
    return torch.eye(cos.shape[0], cos.shape[1], dtype=torch.bool, device=cos.device)


def info_nce(query: Tensor, key: Tensor, negatives: Tensor | None, t: Scalar) -> Tensor:
    cos = _normalize(query) @ _normalize(key if negatives is None else torch.cat([key, negatives])).T
    diagonal = _diagonal(cos)
    return _softmax_loss(cos, (cos * diagonal).sum(1, keepdim=True), diagonal, t)


def clip(image: Tensor, text: Tensor, scale: Scalar) -> Tensor:
    return torch.cat([info_nce(image, text, None, 1 / scale), info_nce(text, image, None, 1 / scale)])


def siglip(image: Tensor, text: Tensor, scale: Scalar, bias: Scalar) -> Tensor:
    logits = scale * (_normalize(image) @ _normalize(text).T) + bias
    return _log1p_exp(torch.where(_diagonal(logits), -logits, logits)).sum(1)


def supcon(embeddings: Tensor, labels: Tensor, t: Scalar) -> Tensor:
    z = _normalize(embeddings)
    cos = z @ z.T
    itself = _diagonal(cos)
    positives = (labels[:, None] == labels) & ~itself & (labels != labels[0]).any()
    count = positives.sum(1, keepdim=True)
    mean_positive = (cos * positives).sum(1, keepdim=True) / count.clamp_min(1)
    # A lone positive is the 1 in log(1 + G/p), which keeps a tiny loss from rounding to 0.
    lone = _softmax_loss(cos, mean_positive, itself | positives, t)
    several = ((cos - mean_positive) / t).masked_fill(itself, -1e30).logsumexp(1)
    count = count.squeeze(1)
    return lone * (count == 1) + several * (count > 1) + 0 * z.sum()
