"""The maths of GISTEmbed (Solatorio 2024) on columns of embeddings. It needs only torch.

It is InfoNCE without the negatives that a guide model finds more similar than the positive.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wcl_fast
from wcl_fast import op
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.keywords import Common
from wcl_fast._call.validation import input_names
from wcl_fast.integrations import _rows
from wcl_kernels.problem import Inputs, Scalar

COLUMNS = input_names(first="anchors", second="positives", negatives="negatives")
NO_SAMPLE = -1  # the id of hard negatives, which count for their own anchor too


class Gist(NamedTuple):
    temperature: Scalar
    margin: float
    relative_margin: bool  # it is a share of the positive's similarity
    contrast_anchors: bool
    contrast_positives: bool
    common: Common

    def keeps(self, pair: Any) -> Any:
        """The weight of a negative. One that ties with the threshold stays."""
        margin = self.margin * abs(pair.guide_positive) if self.relative_margin else self.margin
        return op.where(pair.guide_cos > pair.guide_positive - margin, 0.0, 1.0)


class _Column(NamedTuple):
    embeddings: Tensor
    guide: Tensor
    ids: Tensor


def gist_loss(columns: Sequence[Tensor], guides: Sequence[Tensor], gist: Gist) -> Tensor:
    """The mean loss of [B, D] anchors, positives and any number of hard negatives. `guides` are the guide's columns."""
    if len(columns) < 2:
        raise ValueError(f"the loss needs at least 2 columns, the anchors and their positives, got {len(columns)}")
    if len(guides) != len(columns):
        raise ValueError(f"the guide must have as many columns as the model, {len(columns)}, got {len(guides)}")
    columns, guides = _with_negatives_joined(columns), _with_negatives_joined(guides)
    call = checked_call(
        "GISTEmbedLoss",
        COLUMNS,
        Inputs(*columns),
        {"temperature": gist.temperature},
        gist.common,
        pair_weight=gist.keeps,
        guide=guides,
        pool_negatives=True,
    )
    ids, temperature = _rows.sample_ids(call), call.number(call.options["temperature"])
    column_ids = [ids, ids, *(ids.new_full(negatives.shape[:1], NO_SAMPLE) for negatives in columns[2:])]
    anchors, positives, *negatives = map(_Column, map(call.widened, columns), guides, column_ids)
    keywords: dict[str, Any] = {"temperature": temperature, "pair_weight": gist.keeps, **_rows.sum_keywords(call)}

    if gist.contrast_anchors and call.samples is not None:  # the original gathers every column but the anchors
        parts = [
            _guided_losses(anchors, positives, negatives, keywords),
            _guided_losses(anchors, positives, [anchors], keywords | {"gather_distributed": False, "in_batch": False}),
        ]
    else:
        others = [*negatives, anchors] if gist.contrast_anchors else negatives
        parts = [_guided_losses(anchors, positives, others, keywords)]
    if gist.contrast_positives:
        parts.append(_guided_losses(positives, anchors, [positives], keywords | {"in_batch": False}))
    return call.reduce(functools.reduce(_with_both_negatives, parts)[None])


def _with_negatives_joined(columns: Sequence[Tensor]) -> list[Tensor]:
    return list(columns) if len(columns) <= 3 else [*columns[:2], torch.cat(list(columns[2:]))]


def _guided_losses(own: _Column, partners: _Column, others: Sequence[_Column], keywords: dict[str, Any]) -> Tensor:
    """Each `own` row's InfoNCE, over the rows of other samples that the guide keeps. Its partner sets the threshold."""
    negatives, guide, ids = None, [own.guide, partners.guide], own.ids
    if others:
        joined = others[0] if len(others) == 1 else _Column(*map(torch.cat, zip(*others, strict=True)))
        negatives, guide, ids = joined.embeddings, [*guide, joined.guide], torch.cat([ids, joined.ids])
    return wcl_fast.info_nce_loss(
        own.embeddings, partners.embeddings, negatives, ids=ids, guide=guide, reduction="none", **keywords
    )


def _with_both_negatives(one: Tensor, other: Tensor) -> Tensor:
    """From log(1 + G/p) and log(1 + H/p) to log(1 + (G + H)/p). It neither overflows nor rounds a tiny loss away."""
    high, low = torch.maximum(one, other), torch.minimum(one, other)
    return high + torch.log1p(-torch.exp(low - high) * torch.expm1(-low))
