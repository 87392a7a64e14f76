"""The two-view losses that average a function of each pair, over all negatives or over one mined negative."""

import math
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.call import Call, Logits
from wcl_fast._call.custom_ops import take_rows
from wcl_fast._call.keywords import Common
from wcl_fast.losses.softmax import VIEWS
from wcl_kernels import op
from wcl_kernels.lengths import unit_rows
from wcl_kernels.losses import logistic, ranking, triplet
from wcl_kernels.problem import TWO_VIEWS, Inputs, Scalar


class Mined(NamedTuple):
    """Cosines as [views, rows]."""

    positive: Tensor
    negative: Tensor
    found: Tensor  # False for an anchor that has no negative

    @staticmethod
    def semi_hard(call: Call, logits: Logits) -> "Mined":
        """Only the choice needs a sweep."""
        with torch.no_grad():
            chosen = call.per_anchor(ranking.SEMI_HARD, TWO_VIEWS, logits)
        assert call.inputs.second is not None
        with call.no_autocast():
            views = torch.stack([call.inputs.first, call.inputs.second], 1)  # the sweep alternates them
        anchors = unit_rows(call.widened(views))
        candidates = call.everywhere(anchors).flatten(0, 1)
        index = chosen.T.flatten().nan_to_num(0).long().clamp(0, candidates.shape[0] - 1)
        by_sample = (anchors * take_rows(candidates, index).view_as(anchors)).sum(2)
        negative = torch.stack(by_sample.unbind(1))  # torch.compile misjudges the strides of a transposed gradient
        first, second = anchors.unbind(1)
        positive = (first * second).sum(1)
        is_spoilt = (chosen + candidates.detach().sum()).isnan()  # no choice that was made beside a NaN can be trusted
        return Mined(torch.where(is_spoilt, math.nan, positive), negative, chosen >= 0)


def nt_logistic_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    mining: str = "all",
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """NT-Logistic (Chen et al. 2020, table 2): softplus(−s_i+/t) + mean_j softplus(s_ij/t).

    Args:
        z1, z2: [B, D], the embeddings of two views.
        temperature: t, a number or a tensor with one element, which may be learnt.
        mining: "all", or "semi_hard" to keep one negative: the most similar of those less similar than the
            positive, or the least similar of all if there is none.
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z = torch.eye(4)
        >>> wcl_fast.nt_logistic_loss(z, z, temperature=0.5)  # softplus(−2) + softplus(0)
        tensor(0.8201)
    """
    inputs = Inputs(z1, z2, mask=mask, ids=ids, weights=candidate_weight)
    call = checked_call("nt_logistic_loss", VIEWS, inputs, {"temperature": temperature, "mining": mining}, common)
    t = call.options["temperature"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.nt_logistic, call.number(t), mining))
    if mining == "all":
        return call.fused(logistic.NT_LOGISTIC, TWO_VIEWS, Logits(t))
    mined, t = Mined.semi_hard(call, Logits(t)), call.number(t)
    return call.reduce(call.masked(op.softplus(-mined.positive / t) + op.softplus(mined.negative / t) * mined.found))


def margin_triplet_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    margin: float = 0.4,
    mining: str = "all",
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """The margin triplet loss (Chen et al. 2020, table 2): mean_j max(s_ij − s_i+ + margin, 0).

    Args:
        z1, z2: [B, D], the embeddings of two views.
        margin: By how much, in cosine, the positive should lead.
        mining: "all" or "semi_hard", as in `nt_logistic_loss`.
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z = torch.eye(4)
        >>> wcl_fast.margin_triplet_loss(z, z, margin=1.25)
        tensor(0.2500)
    """
    inputs = Inputs(z1, z2, mask=mask, ids=ids, weights=candidate_weight)
    call = checked_call("margin_triplet_loss", VIEWS, inputs, {"margin": margin, "mining": mining}, common)
    margin = call.options["margin"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.margin_triplet, margin, mining))
    if mining == "all":
        return call.fused(triplet.TRIPLET, TWO_VIEWS, Logits(), triplet.TripletOptions(margin))
    mined = Mined.semi_hard(call, Logits())
    return call.reduce(call.masked((mined.negative - mined.positive + margin).relu() * mined.found))
