"""`logsumexp`, the sum from which users write losses of their own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import validation
from wcl_fast._call.arguments import Guide, checked_call, refuse
from wcl_fast._call.call import Logits
from wcl_fast._call.keywords import Common, exact_by_default
from wcl_fast._call.validation import Names, input_names
from wcl_fast.losses import rectangle
from wcl_fast.reference import PairWeight
from wcl_kernels.expression import LEAST_WEIGHT
from wcl_kernels.losses import softmax
from wcl_kernels.problem import Inputs, Layout, Scalar

MOST_VALUES = 4
# The candidates are a call's extra negatives. Its second input, if it has one, holds each anchor's positive.
NAMES = input_names(first="anchors", negatives="candidates", ids="anchor_ids", values="values")


class _Given(NamedTuple):
    """The arguments that hold tensors, before any check."""

    anchors: Any
    candidates: Any
    anchor_ids: Any
    candidate_ids: Any
    candidate_weight: Any
    positive: Any
    guide: Any
    values: Any


def logsumexp(
    anchors: Tensor,
    candidates: Tensor,
    *,
    temperature: Scalar = 1.0,
    normalize: bool = True,
    anchor_ids: Tensor | None = None,
    candidate_ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    pair_weight: PairWeight = None,
    positive: Tensor | None = None,
    guide: Guide = None,
    values: Sequence[Tensor] = (),
    **common: Unpack[Common],
) -> Tensor:
    """For each anchor i, log Σ_j candidate_weight_j · pair_weight_ij · exp(cos_ij / t), in linear memory.

    Gradients reach `anchors`, `candidates` and a tensor `temperature`. An anchor with nothing to sum gets −∞ and
    passes no gradient on. With `gather_distributed`, the candidates of all ranks count.

    Args:
        anchors, candidates: [A, D] and [C, D]. They may be one tensor. To get a gradient in half precision, they
            need `precision="fast"`.
        temperature: t, a number or a tensor with one element, which may be learnt.
        normalize: False takes dot products in place of cosines.
        anchor_ids, candidate_ids: [A] and [C] integers. A pair with equal ids is left out, on whichever ranks it is.
        candidate_weight: [C] numbers of at least 0.
        pair_weight: A function that gives each pair a weight: see `wcl_fast.op`.
        positive: [A] indices into this rank's `candidates`, for `pair.positive` and `pair.guide_positive`.
            The positive stays in the sum unless the ids leave it out.
        guide: Another encoder's embeddings of `(anchors, candidates)`, of any width, for `pair_weight` to read.
        values: Up to four tensors of A entries, which `pair_weight` reads, as floats, in `pair.values[n]`.
        **common: `backend` and the other keywords listed in `wcl_fast`. Here `reduction` defaults to "none", and
            a `precision` of "auto" means "exact": a positive that you subtract would not cancel in a rounded sum.

    Returns:
        [A] logarithms.

    Example:
        >>> rows, ids = torch.eye(3), torch.arange(3)
        >>> wcl_fast.logsumexp(rows, rows, anchor_ids=ids, candidate_ids=ids)  # log 2
        tensor([0.6931, 0.6931, 0.6931])
    """
    given = _Given(anchors, candidates, anchor_ids, candidate_ids, candidate_weight, positive, guide, values)
    keywords = exact_by_default({"reduction": "none", **common})
    try:
        _refuse_other_losses_options(common)
        _check(given, pair_weight)
        if keywords["precision"] == "exact":
            _refuse_rounded_gradients(given)
    except (TypeError, ValueError) as error:
        refuse(error, anchors, keywords)
    call = checked_call(
        "logsumexp",
        _names(given),
        _as_inputs(given),
        {"temperature": temperature, "normalize": normalize},
        keywords,
        pair_weight=pair_weight,
        pool_negatives=True,
        as_given=given._asdict(),
    )
    t, layout = call.options["temperature"], Layout(in_batch=False, paired=positive is not None)
    sums_all = anchor_ids is None and candidate_weight is None and pair_weight is None
    if call.backend == "reference":
        sums = call.dense(reference.logsumexp, call.number(t), normalize, pair_weight)
    elif sums_all and call.samples is None and len(candidates):  # so no sum is empty
        return call.fused(softmax.LOG_SUM, layout, Logits(t, normalize=normalize))
    else:
        sums = call.per_anchor(softmax.LOG_SUM, layout, Logits(t, normalize=normalize))
    return call.reduce(call.nan_unless_finite(_detached_where_empty(sums), candidates))


def _detached_where_empty(sums: Tensor) -> Tensor:
    """What a user makes of −∞ can have a derivative of NaN, which must not come back."""
    return sums.masked_fill(sums.isneginf(), -math.inf)


def _refuse_other_losses_options(common: Mapping[str, Any]) -> None:
    if "ids" in common:
        raise TypeError("logsumexp has no option ids; give anchor_ids and candidate_ids")
    if "mask" in common:
        raise TypeError("logsumexp has no option mask; give candidate_weight=0 to the candidates to leave out")


def _refuse_rounded_gradients(given: _Given) -> None:
    for name, x in {"anchors": given.anchors, "candidates": given.candidates}.items():
        if x.element_size() == 2 and x.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} is {x.dtype}, so autograd would round this sum's gradient before it adds that of a positive, "
                "which nearly cancels it. Call .float() on the embeddings once, and use the result in every term of "
                'the loss. If nothing cancels, you may pass precision="fast"'
            )


def _check(given: _Given, pair_weight: PairWeight) -> None:
    anchors, candidates, values = given.anchors, given.candidates, given.values
    if given.guide is not None:
        validation.second_encoder("guide", given.guide, ("anchors", "candidates"))
    rectangle.check_embeddings(_names(given._replace(positive=None)), _embeddings(given))
    rectangle.check_ids(given.anchor_ids, given.candidate_ids, anchors, candidates)
    rectangle.check_entries("candidate_weight", given.candidate_weight, "real", "candidates", candidates)
    validation.weight_values(NAMES, Inputs(anchors, weights=given.candidate_weight))
    rectangle.check_entries("positive", given.positive, "index", "anchors", anchors)
    if given.positive is not None:
        validation.indices("positive", given.positive, "candidates", len(candidates))

    if not isinstance(values, tuple | list):
        raise TypeError(f"values must be a tuple of tensors, got a {type(values).__name__}")
    if len(values) > MOST_VALUES:
        raise ValueError(f"values may hold at most {MOST_VALUES} tensors, got {len(values)}")
    for n, value in enumerate(values):
        validation.tensor(f"values[{n}]", value, "anchors", anchors)
        rectangle.check_entries(f"values[{n}]", value, "real", "anchors", anchors)
        validation.detached(f"values[{n}]", value)

    for name, x in {"positive": given.positive, "guide": given.guide, "values": values or None}.items():
        if x is not None and pair_weight is None:
            raise ValueError(f"{name} is read only by a weight function, but pair_weight is None")


def _names(given: _Given) -> Names:
    names = NAMES if given.positive is None else NAMES._replace(second="positive")
    if given.guide is None:
        return names
    return names._replace(guide_first="guide[0]", guide_second=names.second, guide_negatives="guide[1]")


def _embeddings(given: _Given) -> Inputs:
    guide_anchors, guide_candidates = given.guide or (None, None)
    return Inputs(
        given.anchors, negatives=given.candidates, guide_first=guide_anchors, guide_negatives=guide_candidates
    )


def _as_inputs(given: _Given) -> Inputs:
    inputs, anchors, candidates = _embeddings(given), given.anchors, given.candidates
    if given.positive is not None:
        guide_positives = None if given.guide is None else rectangle.rows_at(given.guide[1], given.positive)
        inputs = inputs._replace(second=rectangle.rows_at(candidates, given.positive), guide_second=guide_positives)
    inputs = inputs._replace(ids=rectangle.joined_ids(given.anchor_ids, given.candidate_ids))

    dtype = torch.float64 if any(x is not None and x.dtype == torch.float64 for x in inputs) else torch.float32
    if given.candidate_weight is not None:
        weights = given.candidate_weight.detach().to(dtype)
        weights = weights.masked_fill((weights > 0) & (weights < LEAST_WEIGHT), 0)
        inputs = inputs._replace(weights=torch.cat([weights.new_ones(len(anchors)), weights]))
    if given.values:
        inputs = inputs._replace(values=torch.stack([x.detach().to(dtype) for x in given.values], 1))
    return inputs
