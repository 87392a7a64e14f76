"""The maths of sentence-transformers' ranking loss on columns of embeddings. It needs only torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast import checks, distributed
from wcl_fast.losses.towers import clip_loss, info_nce_loss
from wcl_fast.options import Common
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Scalar


class Hardness(NamedTuple):
    """A negative's logit gains this multiple of its similarity, which carries no gradient."""

    others: float  # for the documents of other queries
    own: float  # for the query's own hard negatives


class Ranking(NamedTuple):
    scale: Scalar
    normalize: bool
    both_directions: bool
    hardness: Hardness
    common: Common


def ranking_loss(columns: Sequence[Tensor], ranking: Ranking) -> Tensor:
    """The mean loss of [B, D] columns: the queries, their positives, and any number of hard negatives."""
    if len(columns) < 2:
        raise ValueError(f"the loss needs at least 2 columns, the queries and their positives, got {len(columns)}")
    query, positive, *hard = columns
    scale = checks.scalar("scale", ranking.scale)
    weighted = ranking.hardness.others > 0 or (ranking.hardness.own > 0 and bool(hard))

    def info_nce(anchors: Tensor, keys: Tensor, negatives: Tensor | None = None) -> Tensor:
        return info_nce_loss(
            anchors, keys, negatives, temperature=1 / scale, normalize=ranking.normalize, **ranking.common
        )

    if weighted:
        loss = _mean(_with_hardness(columns, ranking), ranking.common)
    elif ranking.both_directions and not hard:
        return clip_loss(query, positive, scale, normalize=ranking.normalize, **ranking.common)
    else:
        loss = info_nce(query, positive, torch.cat(hard) if hard else None)
    return (loss + info_nce(positive, query)) / 2 if ranking.both_directions else loss


def _with_hardness(columns: Sequence[Tensor], ranking: Ranking) -> Tensor:
    """[B] losses. A query's own documents are few, so their logits are worked out here."""
    shapes = [tuple(column.shape) for column in columns]
    if len(set(shapes)) > 1 or len(shapes[0]) != 2:
        raise ValueError(f"with a hardness_mode, all columns must have one shape (batch, width), got {shapes}")
    columns = [column.to(torch.promote_types(column.dtype, torch.float32)) for column in columns]
    query, *documents = map(unit_rows, columns) if ranking.normalize else columns
    query = query * ranking.scale  # from here on a logit is a dot product, and a learnt scale gets its gradient here
    scale = ranking.scale.detach() if isinstance(ranking.scale, Tensor) else ranking.scale
    positive, *hard = ((query * column).sum(1) for column in documents)

    # Multiplying the negatives' logits by 1 + α/scale is a change of temperature, which a shorter key undoes for the
    # positive. A `pair_weight` of exp(α · similarity) would overflow on dot products.
    temperature = scale / (scale + ranking.hardness.others)
    losses = info_nce_loss(
        query,
        documents[0] * temperature,
        torch.cat(documents),
        temperature=temperature,
        in_batch=False,
        normalize=False,
        ids=_row_ids(query, ranking.common).repeat(1 + len(documents)),
        **ranking.common | Common(reduction="none"),
    )
    # That has the right value, but sends a gradient through the added part of each logit. Take it out of all the
    # logits, and give the positive's back: d loss / d positive = exp(−loss) − 1.
    path = temperature * losses + (1 - temperature) * torch.expm1(-losses.detach()) * positive
    losses = losses.detach() + (path - path.detach())

    for logits in hard:
        losses = torch.logaddexp(losses, logits - positive + ranking.hardness.own / scale * logits.detach())
    return losses


def _gathers(common: Common) -> bool:
    return common["gather_distributed"] and distributed.spans_ranks(None)


def _row_ids(query: Tensor, common: Common) -> Tensor:
    """A number for each row that no other rank uses."""
    first = dist.get_rank() * checks.MAX_ROWS if _gathers(common) else 0
    return first + torch.arange(query.shape[0], device=query.device)


def _mean(losses: Tensor, common: Common) -> Tensor:
    """As `reduction="mean"`: averaged over the ranks, it is the whole batch's mean, however the rows are spread."""
    if not _gathers(common):
        return losses.mean()
    rows = torch.full((1,), losses.shape[0], device=losses.device)
    dist.all_reduce(rows)
    return losses.sum() * dist.get_world_size() / rows[0]
