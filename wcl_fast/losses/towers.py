"""Losses between two towers, whose rows match one to one."""

from typing import Unpack

from torch import Tensor

from wcl_fast import reference
from wcl_fast._call.arguments import Guide, checked_call, refuse
from wcl_fast._call.call import Logits
from wcl_fast._call.keywords import Common, exact_by_default
from wcl_fast._call.validation import input_names
from wcl_fast.losses import log_q
from wcl_fast.losses.own_negatives import with_own_negatives
from wcl_fast.reference import PairWeight
from wcl_kernels.losses import labelled, logistic, softmax
from wcl_kernels.problem import BOTH_TOWERS, TOWERS, Inputs, Layout, Scalar

RETRIEVAL = input_names(first="query", second="key", negatives="negatives", negative_mask="negative_mask")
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
    sampling_probability: Tensor | None = None,
    negative_mask: Tensor | None = None,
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
        sampling_probability: [B] or [B + K] likewise. The log-Q correction subtracts its logarithm from the logit
            of each key or negative, the positive's too. Negatives that it does not cover keep their logits.
        negative_mask: [B, K] booleans for [B, K, D] negatives. A False one is left out, whatever it holds.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [B] losses.

    Example:
        >>> query, queue = torch.eye(2), -torch.eye(2)
        >>> wcl_fast.info_nce_loss(query, query, queue, temperature=1.0, in_batch=False)  # log(1 + 1/e + 1/e²)
        tensor(0.4076)
    """
    inputs = Inputs(query, key, negatives, mask=mask, ids=ids, weights=candidate_weight, negative_mask=negative_mask)
    names, as_given = RETRIEVAL, None
    if sampling_probability is not None:
        as_given = dict(zip(RETRIEVAL, inputs, strict=True), guide=guide, sampling_probability=sampling_probability)
        try:
            log_q.check(RETRIEVAL, inputs, sampling_probability)
        except (TypeError, ValueError) as error:
            refuse(error, query, common)
        names = log_q.names_of_weights(RETRIEVAL, inputs)
        inputs = inputs._replace(weights=log_q.weights(inputs, sampling_probability))
    options = {"temperature": temperature, "gather_negatives": gather_negatives, "in_batch": in_batch}
    options["normalize"] = normalize
    call = checked_call(
        "info_nce_loss",
        names,
        inputs,
        options,
        common,
        pair_weight=pair_weight,
        guide=guide,
        pool_negatives=gather_negatives,
        as_given=as_given,
    )
    logits = Logits(call.options["temperature"], normalize=normalize)
    if negatives is None and not in_batch:
        raise ValueError("in_batch=False leaves only `negatives` as negatives, but negatives is None")

    def reduced(losses: Tensor) -> Tensor:
        return call.reduce(
            losses if sampling_probability is None else log_q.corrected(call, losses, sampling_probability)
        )

    if call.backend == "reference":
        t = call.number(call.options["temperature"])
        loss = reduced(call.dense(reference.info_nce, t, normalize, in_batch, pair_weight))
    elif negatives is not None and negatives.dim() == 3:
        loss = reduced(with_own_negatives(call, logits, in_batch))
    elif sampling_probability is not None:
        loss = reduced(call.per_anchor(softmax.SOFTMAX, Layout(in_batch=in_batch), logits))
    else:
        loss = call.fused(softmax.SOFTMAX, Layout(in_batch=in_batch), logits)
    if negatives is None or (pair_weight is None and ids is None and inputs.weights is None):
        return loss
    return call.nan_unless_finite(loss, negatives if negatives.dim() == 2 else call.own_negatives(negatives))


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
    # The gradients of several positives cancel as they draw together.
    by_id = ids is not None and isinstance(same_id, str) and same_id == "positive"
    call = checked_call("clip_loss", IMAGE_AND_TEXT, inputs, options, exact_by_default(common) if by_id else common)
    scale = call.options["logit_scale"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.clip, call.number(scale), normalize, same_id))
    maths = labelled.CLIP_BY_ID if by_id else softmax.SOFTMAX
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
