"""The dense reference: each loss as its textbook formula on the whole matrix of cosines.

It shares no maths with the fast back ends, takes memory quadratic in the batch, and can be differentiated any
number of times. Every function takes the whole batch, with zeros in its masked rows, and returns one loss per anchor.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_kernels.expression import LEAST_WEIGHT
from wcl_kernels.problem import BySide, Scalar
from wcl_kernels.weight_stats import fingerprints

Batch = Any  # `wcl_kernels.problem.Inputs`, with the fields that the loss has
PairWeight = Callable[[Any], Any] | None


class Pairs(NamedTuple):
    """Anchors by candidates."""

    cos: Tensor
    positive: Tensor  # [anchors, 1]
    excluded: Tensor  # where a candidate is not a negative
    copies: Tensor | None  # how often each candidate counts, if not once

    def sum(self, values: Tensor) -> Tensor:
        """Over the negatives, as a column, of values that are 0 for the excluded pairs."""
        return (values if self.copies is None else values * self.copies).sum(1, keepdim=True)

    def negatives(self) -> Tensor:
        return self.sum((~self.excluded).to(self.cos.dtype))


class Pair(NamedTuple):
    """What a weight function reads."""

    cos: Tensor
    positive: Tensor
    guide_cos: Tensor | None
    guide_positive: Tensor | None
    values: tuple[Tensor, ...]


def _normalize(x: Tensor) -> Tensor:
    x = x / x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)  # so that no square overflows
    squares = x.square().sum(-1, keepdim=True)
    zero = squares == 0
    return x * ~zero / (squares + zero).sqrt()


def _log1p_exp(x: Tensor) -> Tensor:
    return -F.logsigmoid(-x)


def _nan_unless_finite(x: Tensor) -> Tensor:
    """Zeros, to carry a NaN into a result that would not show it."""
    return torch.zeros_like(x).where(x.isfinite(), math.nan)


def _checked(weights: Tensor) -> Tensor:
    return torch.where((weights >= 0) & weights.isfinite(), weights, math.nan)


def _sample_copies(batch: Batch) -> Tensor | None:
    if batch.mask is None and batch.weights is None:
        return None
    copies = torch.ones_like(batch.first[:, 0]) if batch.weights is None else _checked(batch.weights)
    return copies if batch.mask is None else copies.where(batch.mask, 0)


def _sample_ids(batch: Batch) -> Tensor:
    return torch.arange(batch.first.shape[0], device=batch.first.device) if batch.ids is None else batch.ids


def _pairs(cos: Tensor, positive: Tensor, excluded: Tensor, copies: Tensor | None) -> Pairs:
    return Pairs(cos, positive, excluded if copies is None else excluded | (copies == 0), copies)


def _two_views(batch: Batch, z1: Tensor, z2: Tensor) -> Pairs:
    z = _normalize(torch.cat([z1, z2]))
    ids, copies = _sample_ids(batch).repeat(2), _sample_copies(batch)
    positive = (z * z.roll(z1.shape[0], 0)).sum(1, keepdim=True)
    return _pairs(z @ z.T, positive, ids[:, None] == ids, None if copies is None else copies.repeat(2))


def _towers(
    batch: Batch, query: Tensor, key: Tensor, negatives: Tensor | None, normalize: bool, in_batch: bool = True
) -> Pairs:
    """The candidates are the keys, then the negatives that all queries share or the query's own."""
    if normalize:
        query, key, negatives = _normalize(query), _normalize(key), None if negatives is None else _normalize(negatives)
    ids, copies = _sample_ids(batch), _sample_copies(batch)
    cos, excluded = query @ key.T, (ids[:, None] == ids) | (not in_batch)
    if negatives is not None:
        more = query @ negatives.T if negatives.dim() == 2 else (query[:, None] * negatives).sum(2)
        same = (
            torch.zeros_like(more, dtype=torch.bool)
            if batch.negative_ids is None
            else ids[:, None] == batch.negative_ids
        )
        if batch.negative_mask is not None:
            same = ~batch.negative_mask
        cos, excluded = torch.cat([cos, more], 1), torch.cat([excluded, same], 1)
        if copies is not None:
            extra = (
                copies.new_ones(more.shape[1]) if batch.negative_weights is None else _checked(batch.negative_weights)
            )
            copies = torch.cat([copies, extra])
    return _pairs(cos, (query * key).sum(1, keepdim=True), excluded, copies)


def _rectangle(batch: Batch, rows: BySide, normalize: bool) -> Pairs:
    """The candidates are the extra negatives alone. An anchor without a positive stands in for it."""
    anchors, positives, candidates = [_normalize(x) if normalize and x is not None else x for x in rows]
    cos = anchors @ candidates.T
    same = (
        torch.zeros_like(cos, dtype=torch.bool)
        if batch.negative_ids is None
        else batch.ids[:, None] == batch.negative_ids
    )
    copies = None if batch.negative_weights is None else _checked(batch.negative_weights)
    return _pairs(cos, (anchors * (anchors if positives is None else positives)).sum(1, keepdim=True), same, copies)


def _tied(pairs: Pairs, rows: BySide, candidates: str) -> Tensor:
    """The cosines, with the positive's own for its copies. The `candidates` are "views", "keys" or "negatives"."""
    if rows.second is None:
        return pairs.cos
    positives = fingerprints(torch.cat([rows.second, rows.first]) if candidates == "views" else rows.second)
    blocks = {"views": [positives.roll(len(rows.first))], "keys": [positives], "negatives": []}[candidates]
    blocks += [] if rows.negatives is None else [fingerprints(rows.negatives)]
    return pairs.positive.where(torch.cat([positives[:, None] == block for block in blocks], 1), pairs.cos)


@torch.no_grad()
def _own_weights(
    function: PairWeight, batch: Batch, pairs: Pairs, guide: Pairs | None, candidates: str
) -> Tensor | float:
    if function is None:
        return 1.0
    cos, guide_cos = _tied(pairs, batch.main(), candidates), guide and _tied(guide, batch.guides(), candidates)
    values, mask = () if batch.values is None else batch.values[:, :, None].unbind(1), batch.mask
    pair = Pair(cos, pairs.positive, guide_cos, guide and guide.positive, values)
    weights = torch.zeros_like(pairs.cos) + function(pair)
    counts = (weights if pairs.copies is None else weights * pairs.copies) >= LEAST_WEIGHT
    weights = torch.where(weights >= 0, weights * counts, math.nan).masked_fill(pairs.excluded, 0)
    if mask is not None:
        weights = weights.where(mask.repeat(weights.shape[0] // mask.shape[0])[:, None], 0)
    return weights if guide is None else weights + _nan_unless_finite(guide.positive)


def _softmax_loss(pairs: Pairs, t: Scalar, weights: Tensor | float = 1.0, tau_plus: float | None = None) -> Tensor:
    """log(1 + G/p), with G and p divided by the row's largest term so that neither overflows."""
    left_out = pairs.excluded | (weights == 0)
    logits = ((pairs.cos - pairs.positive) / t).masked_fill(left_out, -math.inf)
    sizes = logits + weights.clamp_min(LEAST_WEIGHT).log() if isinstance(weights, Tensor) else logits
    shift = sizes.detach().amax(1, keepdim=True).clamp_min(0)
    e, p = (logits - shift).exp(), (-shift).exp()
    g = pairs.sum(e if isinstance(weights, float) and weights == 1 else weights * e)
    if tau_plus is not None:
        n = pairs.negatives()
        floor = n * ((-1 - pairs.positive) / t - shift).exp()
        g = torch.maximum((g - tau_plus * n * p) / (1 - tau_plus), floor)
    small = g < p  # log1p of a ratio below 1 keeps a tiny loss's digits, and never overflows
    larger = torch.where(small, p, g)
    loss = (torch.where(small, g, p) / larger).log1p() + torch.where(small, 0, shift + larger.log())
    return (loss + _nan_unless_finite(pairs.positive / t)).squeeze(1)


def debiased(batch: Batch, t: Scalar, tau_plus: float | None, weight: float, pair_weight: PairWeight) -> Tensor:
    """NT-Xent, if there is no τ⁺."""
    pairs = _two_views(batch, batch.first, batch.second)
    guide = None if batch.guide_first is None else _two_views(batch, batch.guide_first, batch.guide_second)
    return _softmax_loss(pairs, t, weight * _own_weights(pair_weight, batch, pairs, guide, "views"), tau_plus)


def _relative_scores(logits: Tensor, pairs: Pairs) -> Tensor:
    """exp(logits) over the negatives, up to a factor for each anchor."""
    return logits.masked_fill(pairs.excluded, torch.finfo(logits.dtype).min).softmax(1).masked_fill(pairs.excluded, 0)


def hard_negative(batch: Batch, t: Scalar, tau_plus: float, beta: Scalar) -> Tensor:
    pairs = _two_views(batch, batch.first, batch.second)
    importance = _relative_scores(beta * pairs.cos / t, pairs)
    return _softmax_loss(pairs, t, importance * (pairs.negatives() / pairs.sum(importance).clamp_min(1e-30)), tau_plus)


def _difficulty(pairs: Pairs, t: Scalar, measure: str) -> Tensor:
    if measure == "similarity":
        scores = _relative_scores(pairs.cos / t, pairs)
    else:
        scores = (2 - 2 * pairs.cos).clamp_min(0).masked_fill(pairs.excluded, 0)
    return scores / pairs.sum(scores.square()).sqrt().clamp_min(1e-12)


def wcl(batch: Batch, t: Scalar, tau_plus: float, difficulty: str) -> Tensor:
    pairs = _two_views(batch, batch.first, batch.second)
    with torch.no_grad():
        biased = _two_views(batch, batch.guide_first, batch.guide_second)
        u, v = _difficulty(pairs, t, difficulty), _difficulty(biased, t, difficulty)
        weights = 1 + u / (u + v + 1e-6) + _nan_unless_finite(biased.positive)
    return _softmax_loss(pairs, t, weights, tau_plus)


def bias_amplifying(batch: Batch, tau_plus: float, negatives: str) -> Tensor:
    pairs = _two_views(batch, batch.first, batch.second)
    near, far = 2 - 2 * pairs.positive, 2 - 2 * pairs.cos
    repulsion = pairs.sum(((far - tau_plus * near) / (1 - tau_plus)).masked_fill(pairs.excluded, 0))
    return (near - repulsion / (pairs.negatives().clamp_min(1) if negatives == "mean" else 1)).squeeze(1)


def _mined_mean(values: Tensor, batch: Batch, pairs: Pairs, mining: str) -> Tensor:
    """The mean of `values` over the negatives that `mining` keeps."""
    if mining == "semi_hard":
        cos, positive, excluded = _tied(pairs, batch.main(), "views"), pairs.positive, pairs.excluded
        easier = ~excluded & (cos < positive)
        hardest_easier = cos.masked_fill(~easier, -math.inf).argmax(1)
        easiest = cos.masked_fill(excluded, math.inf).argmin(1)
        chosen = torch.where(easier.any(1), hardest_easier, easiest)
        pairs = pairs._replace(excluded=excluded | (chosen[:, None] != torch.arange(cos.shape[1], device=cos.device)))
    count = pairs.negatives()
    return (pairs.sum(values * ~pairs.excluded) / count.where(count != 0, 1)).squeeze(1)


def nt_logistic(batch: Batch, t: Scalar, mining: str) -> Tensor:
    pairs = _two_views(batch, batch.first, batch.second)
    return _log1p_exp(-pairs.positive.squeeze(1) / t) + _mined_mean(_log1p_exp(pairs.cos / t), batch, pairs, mining)


def margin_triplet(batch: Batch, margin: float, mining: str) -> Tensor:
    pairs = _two_views(batch, batch.first, batch.second)
    return _mined_mean((pairs.cos - pairs.positive + margin).relu(), batch, pairs, mining)


def info_nce(batch: Batch, t: Scalar, normalize: bool, in_batch: bool, pair_weight: PairWeight) -> Tensor:
    pairs, guide = _towers(batch, batch.first, batch.second, batch.negatives, normalize, in_batch), None
    if batch.guide_first is not None:
        guide = _towers(batch, batch.guide_first, batch.guide_second, batch.guide_negatives, True, in_batch)
    return _softmax_loss(pairs, t, _own_weights(pair_weight, batch, pairs, guide, "keys"))


def logsumexp(batch: Batch, t: Scalar, normalize: bool, pair_weight: PairWeight) -> Tensor:
    pairs = _rectangle(batch, batch.main(), normalize)
    guide = None if batch.guide_first is None else _rectangle(batch, batch.guides(), True)
    weights = ~pairs.excluded * torch.ones_like(pairs.cos) * _own_weights(pair_weight, batch, pairs, guide, "negatives")
    weights = weights if pairs.copies is None else weights * pairs.copies
    empty = (weights == 0).all(1, keepdim=True)
    logits = (pairs.cos / t + weights.log()).masked_fill(weights == 0, -math.inf).masked_fill(empty, 0)
    sums = logits.logsumexp(1, keepdim=True).masked_fill(empty, -math.inf)
    return (sums + _nan_unless_finite(pairs.positive / t)).squeeze(1)


def _is_target(batch: Batch) -> Tensor:
    return batch.target[:, None] == torch.arange(batch.negatives.shape[0], device=batch.target.device)


def cross_entropy(batch: Batch, t: Scalar, normalize: bool, smoothing: float) -> Tensor:
    pairs, is_target = _rectangle(batch, batch.main(), normalize), _is_target(batch)
    logits = pairs.cos / t if batch.candidate_bias is None else pairs.cos / t + batch.candidate_bias
    logits = logits.where(batch.mask[:, None], 0)
    own = logits.gather(1, batch.target[:, None]) + _nan_unless_finite(pairs.positive)
    others = logits.masked_fill(pairs.excluded | is_target, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
    losses = (_log1p_exp(others - own) + _nan_unless_finite(own)).squeeze(1)
    remains = is_target | ~pairs.excluded
    return losses + smoothing * (own - logits).where(remains, 0).sum(1) / remains.sum(1) if smoothing else losses


def distillation(batch: Batch, t: Scalar, teacher_t: Scalar, normalize: bool) -> Tensor:
    """The logits are measured from that of the teacher's favourite, so that a tiny loss keeps its digits."""
    cos, teacher_cos = (_rectangle(batch, rows, normalize).cos for rows in (batch.main(), batch.guides()))
    favourite = teacher_cos.argmax(1, keepdim=True)
    own, is_own = cos.gather(1, favourite), favourite == torch.arange(cos.shape[1], device=cos.device)
    lead = ((teacher_cos / teacher_t).softmax(1) * (own - cos).masked_fill(is_own, 0)).sum(1)
    return _softmax_loss(Pairs(cos, own, is_own, None), t) + lead / t


def _positives(batch: Batch, same_id: str) -> Tensor:
    """Where a candidate is one of the anchor's positives, its own partner included."""
    own = torch.eye(batch.first.shape[0], dtype=torch.bool, device=batch.first.device)
    if same_id == "skip" or batch.ids is None:
        return own
    alike = batch.ids[:, None] == batch.ids
    return own | (alike if batch.mask is None else alike & batch.mask)


def _uniform_target_loss(pairs: Pairs, positives: Tensor, t: Scalar) -> Tensor:
    """log Σ e − the mean logit of the positives. `pairs` excludes those."""
    count = positives.sum(1, keepdim=True)
    mean_positive = (pairs.cos * positives).sum(1, keepdim=True) / count.clamp_min(1)
    # A lone positive is the 1 in log(1 + G/p), which keeps a tiny loss from rounding to 0.
    lone = _softmax_loss(pairs._replace(positive=mean_positive), t)
    logits = (pairs.cos - mean_positive) / t
    if pairs.copies is not None:
        logits = logits + pairs.copies.where(~pairs.excluded, 1).log()
    several = logits.masked_fill(pairs.excluded & ~positives, -1e30).logsumexp(1)
    count = count.squeeze(1)
    return lone * (count == 1) + several * (count > 1)


def clip(batch: Batch, scale: Scalar, normalize: bool, same_id: str) -> Tensor:
    directions = [
        _towers(batch, a, b, None, normalize) for a, b in ((batch.first, batch.second), (batch.second, batch.first))
    ]
    if same_id == "skip":
        return torch.cat([_softmax_loss(pairs, 1 / scale) for pairs in directions])
    return torch.cat([_uniform_target_loss(pairs, _positives(batch, same_id), 1 / scale) for pairs in directions])


def siglip(batch: Batch, scale: Scalar, bias: Scalar, normalize: bool, same_id: str) -> Tensor:
    pairs, positives = _towers(batch, batch.first, batch.second, None, normalize), _positives(batch, same_id)
    logits = scale * pairs.cos + bias
    losses = _log1p_exp(torch.where(positives, -logits, logits))
    return (losses * positives).sum(1) + pairs.sum(losses * ~pairs.excluded).squeeze(1)


def supcon(batch: Batch, t: Scalar) -> Tensor:
    z = _normalize(batch.first)
    itself = torch.eye(z.shape[0], dtype=torch.bool, device=z.device)
    pairs = _pairs(z @ z.T, z[:, :1], batch.ids[:, None] == batch.ids, _sample_copies(batch))
    positives = _positives(batch, "positive") & ~itself & ~pairs.excluded.all(1, keepdim=True)
    return _uniform_target_loss(pairs, positives, t) + _nan_unless_finite(z.sum())


def _rank(pairs: Pairs, tie: float) -> Tensor:
    ahead = ~(pairs.cos < pairs.positive - tie) & ~pairs.excluded
    return ahead.sum(1) + _nan_unless_finite(pairs.positive.squeeze(1))


def positive_rank(batch: Batch, views: bool, tie: float) -> Tensor:
    if views:
        return _rank(_two_views(batch, batch.first, batch.second), tie)
    return _rank(_towers(batch, batch.first, batch.second, None, True), tie)


def rank_in_corpus(batch: Batch, tie: float) -> Tensor:
    pairs = _rectangle(batch, batch.main(), True)
    return _rank(pairs._replace(excluded=pairs.excluded | _is_target(batch)), tie)
