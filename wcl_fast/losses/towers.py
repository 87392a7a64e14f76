"""Losses between two towers, whose rows match one to one."""

import math
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast.arguments import Guide, checked_call
from wcl_fast.call import Call, Logits
from wcl_fast.checks import input_names
from wcl_fast.distributed import Spread
from wcl_fast.options import Common
from wcl_fast.reference import PairWeight
from wcl_kernels import expression, op
from wcl_kernels.lengths import unit_rows
from wcl_kernels.losses import labelled, logistic, softmax
from wcl_kernels.problem import BOTH_TOWERS, TOWERS, Inputs, Layout, Scalar

RETRIEVAL = input_names(first="query", second="key", negatives="negatives")
IMAGE_AND_TEXT = input_names(first="image", second="text")


def info_nce_loss(
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: Scalar = 0.07,
    gather_negatives: bool = True,
    in_batch: bool = True,
    normalize: bool = True,
    pair_weight: PairWeight = None,
    guide: Guide = None,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """InfoNCE (van den Oord et al. 2018): the cross-entropy of each query's own key among the keys and `negatives`.

    Args:
        query, key: [B, D].
        negatives: [K, D] that every query meets, or [B, K, D] with each query's own.
        temperature: t, a number or a tensor with one element, which may be learnt.
        gather_negatives: Whether `gather_distributed` pools the ranks' [K, D] negatives like their keys.
            Pass False when every rank holds the same ones, such as a MoCo queue.
        in_batch: False leaves the other queries' keys out, so that only `negatives` are negatives.
        normalize: False takes dot products in place of cosines.
        pair_weight: A function that gives each negative's exponential a weight: see `wcl_fast.op`.
        guide: Another encoder's embeddings of `(query, key)`, or of `(query, key, negatives)`, for `pair_weight`.
        mask: [B]: see `wcl_fast`.
        ids, candidate_weight: [B], or [B + K] to go on over [K, D] negatives: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [B] losses.

    Example:
        >>> query, queue = torch.eye(2), -torch.eye(2)
        >>> wcl_fast.info_nce_loss(query, query, queue, temperature=1.0, in_batch=False)  # log(1 + 1/e + 1/e²)
        tensor(0.4076)
    """
    inputs = Inputs(query, key, negatives, mask=mask, ids=ids, weights=candidate_weight)
    options = {"temperature": temperature, "gather_negatives": gather_negatives, "in_batch": in_batch}
    options["normalize"] = normalize
    call = checked_call(
        "info_nce_loss",
        RETRIEVAL,
        inputs,
        options,
        common,
        pair_weight=pair_weight,
        guide=guide,
        pool_negatives=gather_negatives,
    )
    logits = Logits(call.options["temperature"], normalize=normalize)
    if negatives is None and not in_batch:
        raise ValueError("in_batch=False leaves only `negatives` as negatives, but negatives is None")
    if call.backend == "reference":
        loss = call.reduce(
            call.dense(reference.info_nce, call.number(call.options["temperature"]), normalize, in_batch, pair_weight)
        )
    elif negatives is not None and negatives.dim() == 3:
        loss = call.reduce(_with_own_negatives(call, logits, in_batch))
    else:
        loss = call.fused(softmax.SOFTMAX, Layout(in_batch=in_batch), logits)
    if negatives is None or (pair_weight is None and ids is None and candidate_weight is None):
        return loss
    # A negative that every query leaves out is still multiplied in the backward pass, so its NaN must show here.
    checked = negatives if negatives.dim() == 2 else call.widened(negatives)
    return loss + loss.new_zeros(()).where(checked.isfinite().all(), math.nan)


class _Cosines(NamedTuple):
    negatives: Tensor  # [B, K]
    positive: Tensor  # [B, 1]


def _own_cosines(query: Tensor, key: Tensor, negatives: Tensor, normalize: bool) -> _Cosines:
    if normalize:
        query, key, negatives = unit_rows(query), unit_rows(key), unit_rows(negatives)
    return _Cosines((query[:, None] * negatives).sum(2), (query * key).sum(1, keepdim=True))


@torch.no_grad()
def _own_log_weights(call: Call, cos: _Cosines) -> Tensor:
    inputs: Any = call.inputs
    pair = expression.WeightInputs(cos.negatives, cos.positive, None, None)
    if inputs.guide_first is not None:
        query, key = call.widened(inputs.guide_first), call.widened(inputs.guide_second)
        guided = _own_cosines(query, key, call.widened(inputs.guide_negatives), normalize=True)
        pair = expression.WeightInputs(cos.negatives, cos.positive, guided.negatives, guided.positive)
    constants = [cos.positive.new_full((), value) for value in call.weight.constants]
    live = torch.ones_like(cos.positive, dtype=torch.bool) if inputs.mask is None else inputs.mask[:, None]
    weights = expression.usable_weights(expression.evaluate(call.weight.steps, pair, constants), live)
    return weights.log().clamp_min(-1e30)


def _with_own_negatives(call: Call, logits: Logits, in_batch: bool) -> Tensor:
    """Those take no more work than reading them, so they join the loss over the keys in plain PyTorch."""
    inputs: Any = call.inputs
    # Both parts of the query's gradient, which nearly cancel, are added before it is rounded to the query's dtype.
    query, key = call.widened(inputs.first), call.widened(inputs.second)
    cos = _own_cosines(query, key, call.widened(inputs.negatives), logits.normalize)
    log_ratios = (cos.negatives - cos.positive) / call.number(call.options["temperature"])
    if call.weight.steps:
        log_ratios = log_ratios + _own_log_weights(call, cos)

    over_keys = torch.zeros_like(cos.positive.T).where(cos.positive.T.isfinite(), math.nan)
    if in_batch:
        keys_only = inputs._replace(first=query, second=key, negatives=None, guide_negatives=None)
        over_keys = call.with_inputs(keys_only, Spread(call.samples, None)).per_anchor(softmax.SOFTMAX, TOWERS, logits)
    return call.masked(over_keys + op.softplus(log_ratios.logsumexp(1) - over_keys))


def clip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Scalar,
    *,
    normalize: bool = True,
    same_id: str = "skip",
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """CLIP (Radford et al. 2021): the mean cross-entropy of both directions.

    Args:
        image, text: [B, D].
        logit_scale: 1/t, already exponentiated: a number or a tensor with one element, which may be learnt.
        normalize: False takes dot products in place of cosines.
        same_id: Samples with the anchor's id are left out ("skip"), or share its target evenly ("positive").
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of the images first.

    Example:
        >>> features = torch.eye(4)
        >>> wcl_fast.clip_loss(features, features, logit_scale=2.0)  # log(1 + 3/e²)
        tensor(0.3408)
    """
    inputs = Inputs(image, text, mask=mask, ids=ids, weights=candidate_weight)
    options = {"logit_scale": logit_scale, "normalize": normalize, "same_id": same_id}
    call = checked_call("clip_loss", IMAGE_AND_TEXT, inputs, options, common)
    scale = call.options["logit_scale"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.clip, call.number(scale), normalize, same_id))
    maths = labelled.CLIP_BY_ID if same_id == "positive" and ids is not None else softmax.SOFTMAX
    return call.fused(maths, BOTH_TOWERS, Logits(scale=scale, normalize=normalize))


def siglip_loss(
    image: Tensor,
    text: Tensor,
    logit_scale: Scalar,
    logit_bias: Scalar,
    *,
    normalize: bool = True,
    same_id: str = "skip",
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """SigLIP (Zhai et al. 2023): for each image, the binary cross-entropies of its pairs with every text, summed.

    Args:
        image, text: [B, D].
        logit_scale, logit_bias: A pair's logit is logit_scale · cos + logit_bias. Each is a number or a tensor with
            one element, which may be learnt. The scale is already exponentiated.
        normalize: False takes dot products in place of cosines.
        same_id: Pairs with one id are left out ("skip"), or labelled as matches ("positive").
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [B] losses, one for each image.

    Example:
        >>> features = torch.eye(4)
        >>> wcl_fast.siglip_loss(features, features, logit_scale=10.0, logit_bias=-10.0)
        tensor(0.6933)
    """
    inputs = Inputs(image, text, mask=mask, ids=ids, weights=candidate_weight)
    options = {"logit_scale": logit_scale, "logit_bias": logit_bias, "normalize": normalize, "same_id": same_id}
    call = checked_call("siglip_loss", IMAGE_AND_TEXT, inputs, options, common)
    scale, bias = call.options["logit_scale"], call.options["logit_bias"]
    if call.backend == "reference":
        return call.reduce(
            call.dense(reference.siglip, call.number(scale), call.number(bias, None), normalize, same_id)
        )
    maths = logistic.SIGLIP_BY_ID if same_id == "positive" and ids is not None else logistic.SIGLIP
    return call.fused(maths, TOWERS, Logits(scale=scale, bias=bias, normalize=normalize))
