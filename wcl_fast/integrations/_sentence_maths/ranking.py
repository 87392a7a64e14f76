"""The maths of sentence-transformers' ranking loss on columns of embeddings. It needs only torch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wcl_fast
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call, refuse
from wcl_fast._call.call import Call
from wcl_fast._call.keywords import Common
from wcl_fast.integrations import _rows
from wcl_fast.losses.softmax import nt_xent_loss
from wcl_fast.losses.towers import RETRIEVAL, clip_loss, info_nce_loss
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs, Scalar

SHARES_FROM = 1024  # rows; with fewer, the launches that it takes to share a product cost more than the product


class Hardness(NamedTuple):
    """A negative's logit gains this multiple of its similarity, which carries no gradient."""

    others: float  # for the documents of other queries
    own: float  # for the query's own hard negatives


class Joint(NamedTuple):
    """The pairs that share one softmax with those of a query and the documents."""

    query_to_query: bool = False
    doc_to_query: bool = False
    doc_to_doc: bool = False


class Ranking(NamedTuple):
    scale: Scalar
    normalize: bool
    both_directions: bool  # a second softmax runs from each positive over the queries
    hardness: Hardness
    common: Common
    joint: Joint = Joint()


def ranking_loss(columns: Sequence[Tensor], ranking: Ranking) -> Tensor:
    """The mean loss of [B, D] columns: the queries, their positives, and any number of hard negatives."""
    if len(columns) < 2:
        raise ValueError(f"the loss needs at least 2 columns, the queries and their positives, got {len(columns)}")
    query, positive, *hard = columns
    scale = validation.scalar("scale", ranking.scale)
    info_nce = partial(info_nce_loss, temperature=1 / scale, normalize=ranking.normalize, **ranking.common)
    if _weighs_hardness(columns, ranking) or any(ranking.joint):
        loss = _from_each_query(columns, ranking)
    elif ranking.both_directions and not hard:
        return clip_loss(query, positive, scale, normalize=ranking.normalize, **ranking.common)
    elif ranking.both_directions and (ranking.common.get("gather_distributed") or len(query) >= SHARES_FROM):
        return _both_directions_sharing_a_product(columns, ranking)
    else:
        loss = info_nce(query, positive, torch.cat(hard) if hard else None)
    return (loss + info_nce(positive, query)) / 2 if ranking.both_directions else loss


def _weighs_hardness(columns: Sequence[Tensor], ranking: Ranking) -> bool:
    return ranking.hardness.others > 0 or (ranking.hardness.own > 0 and len(columns) > 2)


def _checked_call(columns: Sequence[Tensor], ranking: Ranking) -> Call:
    inputs = Inputs(columns[0], columns[1], torch.cat(list(columns[2:])) if len(columns) > 2 else None)
    options = {"logit_scale": ranking.scale}
    return checked_call("MultipleNegativesRankingLoss", RETRIEVAL, inputs, options, ranking.common, pool_negatives=True)


def _both_directions_sharing_a_product(columns: Sequence[Tensor], ranking: Ranking) -> Tensor:
    """CLIP's loss between the queries and their positives, with the hard negatives added for the queries."""
    call = _checked_call(columns, ranking)
    query, positive, hard = map(call.widened, call.inputs.main())
    scale, keywords = (
        call.number(call.options["logit_scale"]),
        {"normalize": ranking.normalize, **_rows.sum_keywords(call)},
    )
    of_queries, of_positives = clip_loss(query, positive, scale, reduction="none", **keywords).view(2, query.shape[0])
    logits = scale * _rows.paired_similarities(query, positive, ranking.normalize)
    log_sums = wcl_fast.logsumexp(query, hard, temperature=1 / scale, **keywords)
    return call.reduce(torch.stack([_rows.with_more_negatives(of_queries, logits, [log_sums]), of_positives]))


def _from_each_query(columns: Sequence[Tensor], ranking: Ranking) -> Tensor:
    """The mean loss where one fused call is not enough, and each query's loss is put together here."""
    weighted, shapes = _weighs_hardness(columns, ranking), [tuple(column.shape) for column in columns]
    if (weighted or ranking.joint.doc_to_doc) and len(set(shapes)) > 1:
        option = "a hardness_mode" if weighted else "the direction 'doc_to_doc'"
        error = ValueError(f"with {option}, all columns must have one shape (batch, width), got {shapes}")
        refuse(error, columns[0], ranking.common)
    call = _checked_call(columns, ranking)
    query, positive, *hard = columns = [call.widened(column) for column in columns]
    scale = call.number(call.options["logit_scale"])
    keywords: dict[str, Any] = {"temperature": 1 / scale, "normalize": ranking.normalize, **_rows.sum_keywords(call)}

    if all(ranking.joint) and ranking.normalize and not weighted:
        return call.reduce(_all_directions(columns, scale, call)[None])
    if weighted:
        losses = _with_hardness(columns, ranking._replace(scale=scale), call)
    else:
        losses = info_nce_loss(query, positive, torch.cat(hard) if hard else None, reduction="none", **keywords)
    if any(ranking.joint):
        logits = scale * _rows.paired_similarities(query, positive, ranking.normalize)
        log_sums = _joint_sums(columns, ranking.joint, _rows.sample_ids(call), keywords)
        if ranking.joint.doc_to_query:
            log_sums.append(logits)  # the positive pair counts a second time, from the document's side
        losses = _rows.with_more_negatives(losses, logits, log_sums)
    return call.reduce(losses[None])


def _all_directions(columns: Sequence[Tensor], scale: Scalar, call: Call) -> Tensor:
    """GTE's [B] losses. Its four directions are the quarters of NT-Xent's matrix, which is symmetric."""
    (query, positive, *hard), keywords = columns, {"temperature": 1 / scale, **_rows.sum_keywords(call)}
    losses = torch.logaddexp(*nt_xent_loss(query, positive, reduction="none", **keywords).view(2, query.shape[0]))
    if not hard:
        return losses
    ids, negatives = _rows.sample_ids(call), torch.cat(hard)
    log_sums = [
        wcl_fast.logsumexp(query, negatives, **keywords),
        wcl_fast.logsumexp(positive, negatives, anchor_ids=ids, candidate_ids=ids.repeat(len(hard)), **keywords),
    ]
    return _rows.with_more_negatives(losses, scale * _rows.paired_similarities(query, positive), log_sums)


def _joint_sums(columns: Sequence[Tensor], joint: Joint, ids: Tensor, keywords: dict[str, Any]) -> list[Tensor]:
    """A log-sum from the queries and one from their positives, as far as needed, over the rows of other samples."""
    query, *documents = columns
    met_by_query = [query] if joint.query_to_query else []
    met_by_positive = ([query] if joint.doc_to_query else []) + (documents if joint.doc_to_doc else [])
    return [
        wcl_fast.logsumexp(anchors, torch.cat(met), anchor_ids=ids, candidate_ids=ids.repeat(len(met)), **keywords)
        for anchors, met in ((query, met_by_query), (documents[0], met_by_positive))
        if met
    ]


def _with_hardness(columns: Sequence[Tensor], ranking: Ranking, call: Call) -> Tensor:
    """[B] losses. A query's own documents are few, so their logits are worked out here."""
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
        ids=_rows.sample_ids(call).repeat(1 + len(documents)),
        reduction="none",
        **_rows.sum_keywords(call),
    )
    # That has the right value, but sends a gradient through the added part of each logit. Take it out of all the
    # logits, and give the positive's back: d loss / d positive = exp(−loss) − 1.
    path = temperature * losses + (1 - temperature) * torch.expm1(-losses.detach()) * positive
    losses = losses.detach() + (path - path.detach())
    harder = [logits + ranking.hardness.own / scale * logits.detach() for logits in hard]
    return _rows.with_more_negatives(losses, positive, harder)
