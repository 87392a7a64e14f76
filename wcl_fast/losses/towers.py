"""Losses between two towers, whose rows match one to one. Every function also takes the keywords of `Common`."""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import checks, reference
from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import log1p_exp, reduce_pairs
from wcl_fast.options import Common


def info_nce_loss(
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: Scalar = 0.07,
    gather_negatives: bool = True,
    **common: Unpack[Common],
) -> Tensor:
    """InfoNCE (van den Oord et al. 2018): each query against all keys, plus the [K, D] `negatives`.

    With `gather_distributed=True` the ranks' `negatives` are pooled like their keys. Pass
    `gather_negatives=False` when every rank holds the same ones, such as a MoCo queue.
    """
    call = Call({"query": query, "key": key} | ({} if negatives is None else {"negatives": negatives}), common)
    t = call.scalar("temperature", temperature)
    checks.flag("gather_negatives", gather_negatives)
    if not gather_negatives:
        call.shards.pop("negatives", None)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.info_nce, *([None] if negatives is None else []), t))
    log_sum, positive = reduce_pairs(call, "log_sum_exp", "towers", scale=1 / t)
    if negatives is not None and call.rows("negatives") > 0:
        log_queue, _ = reduce_pairs(call, "log_sum_exp", "queue", scale=1 / t, names=("query", "negatives"))
        log_sum = torch.cat([log_sum, log_queue]).logsumexp(0, keepdim=True)
    return call.reduce(log1p_exp(log_sum - positive))


def clip_loss(image: Tensor, text: Tensor, logit_scale: Scalar, **common: Unpack[Common]) -> Tensor:
    """CLIP (Radford et al. 2021): the mean cross-entropy of both directions. `logit_scale` arrives exponentiated."""
    call = Call({"image": image, "text": text}, common)
    scale = call.scalar("logit_scale", logit_scale)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.clip, scale))
    log_sums, positive = reduce_pairs(call, "log_sum_exp", "both_towers", scale=scale)
    return call.reduce(log1p_exp(log_sums - positive))


def siglip_loss(
    image: Tensor, text: Tensor, logit_scale: Scalar, logit_bias: Scalar, **common: Unpack[Common]
) -> Tensor:
    """SigLIP (Zhai et al. 2023): for each image, the binary cross-entropies of its pairs with every text, summed."""
    call = Call({"image": image, "text": text}, common)
    scale = call.scalar("logit_scale", logit_scale)
    bias = call.scalar("logit_bias", logit_bias, positive=False)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.siglip, scale, bias))
    if not isinstance(bias, Tensor):
        bias = torch.full((), bias, dtype=call.dtype, device=call.device)
    total, positive = reduce_pairs(call, "biased_softplus", "towers", scale=scale, bias=bias)
    return call.reduce(total + log1p_exp(-(positive + bias)))
