"""The maths of GISTEmbed (Solatorio 2024) on columns of embeddings. It needs only torch.

It is InfoNCE without the negatives that a guide model finds more similar than the positive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wcl_fast
from wcl_fast import op
from wcl_fast.arguments import checked_call
from wcl_fast.checks import input_names
from wcl_fast.integrations import rows
from wcl_fast.options import Common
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
    ids, temperature = rows.sample_ids(call), call.number(call.options["temperature"])
    column_ids = [ids, ids, *(ids.new_full(negatives.shape[:1], NO_SAMPLE) for negatives in columns[2:])]
    anchors, positives, *negatives = map(_Column, map(call.widened, columns), guides, column_ids)
    keywords: dict[str, Any] = {"temperature": temperature, "pair_weight": gist.keeps, **rows.sum_keywords(call)}

    if gist.contrast_anchors and call.samples is not None:  # the original gathers every column but the anchors
        log_sums = [
            _kept_sums(anchors, positives, negatives, keywords),
            _kept_sums(anchors, positives, [anchors], keywords | {"gather_distributed": False}, partners_count=False),
        ]
    else:
        others = [*negatives, anchors] if gist.contrast_anchors else negatives
        log_sums = [_kept_sums(anchors, positives, others, keywords)]
    if gist.contrast_positives:
        log_sums.append(_kept_sums(positives, anchors, [positives], keywords, partners_count=False))

    logits = rows.paired_similarities(anchors.embeddings, positives.embeddings) / temperature
    return call.reduce(rows.with_more_negatives(torch.zeros_like(logits), logits, log_sums)[None])


def _with_negatives_joined(columns: Sequence[Tensor]) -> list[Tensor]:
    return list(columns) if len(columns) <= 3 else [*columns[:2], torch.cat(list(columns[2:]))]


def _kept_sums(
    own: _Column, partners: _Column, others: Sequence[_Column], keywords: dict[str, Any], partners_count: bool = True
) -> Tensor:
    """For each `own` row, the log-sum over the rows of other samples that the guide keeps.

    A row's similarity to its partner sets its threshold. So the partners are candidates even where they do not count,
    because only then does a copy of the partner tie with it exactly, as it does in the original.
    """
    candidates = _Column(*map(torch.cat, zip(partners, *others, strict=True)))
    places, batch = torch.arange(candidates.ids.shape[0], device=own.ids.device), own.ids.shape[0]
    return wcl_fast.logsumexp(
        own.embeddings,
        candidates.embeddings,
        anchor_ids=own.ids,
        candidate_ids=candidates.ids,
        candidate_weight=None if partners_count else (places >= batch).float(),
        positive=places[:batch],
        guide=(own.guide, candidates.guide),
        **keywords,
    )
