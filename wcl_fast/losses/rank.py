"""Retrieval accuracy without the matrix."""

from typing import Any, Literal

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call, refuse
from wcl_fast._call.call import Logits
from wcl_fast._call.validation import input_names
from wcl_fast.losses import rectangle
from wcl_kernels.losses import ranking
from wcl_kernels.problem import TARGETS, TOWERS, TWO_VIEWS, Inputs

NAMES = input_names(first="x1", second="x2")
CORPUS_NAMES = input_names(first="x1", negatives="x2", target="positive")
TIE = {torch.float32: 2e-6, torch.float64: 1e-14}  # a little more than a cosine's rounding error


def positive_rank(
    x1: Tensor,
    x2: Tensor,
    *,
    positive: Tensor | None = None,
    views: bool = False,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    backend: Literal["auto", "triton", "torch", "reference"] = "auto",
    gather_distributed: bool = False,
    process_group: Any = None,
    even_batches: bool = False,
) -> Tensor:
    """For each anchor, how many negatives have at least its positive's cosine.

    So the mean of `rank == 0` is the top-1 accuracy, and that of `rank < k` the recall at k. A tie, to within 2e-6,
    counts against the positive, so give true copies one id. An anchor that is not finite ranks behind all rows, and a
    masked one has rank 0.

    Args:
        x1, x2: [B, D] each. Row i of one is the positive of row i of the other.
        positive: [B] indices into this rank's `x2`, which is then a corpus with any number of rows.
        views: False ranks the rows of `x2` for each row of `x1`. True treats all 2B rows as `nt_xent_loss` does.
        mask, ids: [B] each: see `wcl_fast`. With `positive`, `ids` has an entry for each row of the corpus.
        backend, gather_distributed, process_group, even_batches: As for the losses: see `wcl_fast`.

    Returns:
        [B] ranks as int64, or with `views` [2B], those of `x1` first.

    Example:
        >>> queries = torch.eye(3)
        >>> keys = torch.tensor([[1.0, 0.0, 0.0], [0.0, 1.0, 3.0], [0.0, 1.0, 1.0]])
        >>> wcl_fast.positive_rank(queries, keys)
        tensor([0, 1, 1])
        >>> wcl_fast.positive_rank(queries[1:2], keys, positive=torch.tensor([2]))
        tensor([0])
    """
    common = {"backend": backend, "precision": "exact", "gather_distributed": gather_distributed}
    common |= {"process_group": process_group, "even_batches": even_batches}
    with torch.no_grad():
        if positive is not None:
            return _rank_in_corpus(Inputs(x1, negatives=x2, mask=mask, ids=ids, target=positive), views, common)
        call = checked_call("positive_rank", NAMES, Inputs(x1, x2, mask=mask, ids=ids), {"views": views}, common)
        if call.backend == "reference":
            ranks = call.dense(reference.positive_rank, views, TIE[call.kind.dtype])
        else:
            layout = TWO_VIEWS if views else TOWERS
            ranks = call.per_anchor(ranking.POSITIVE_RANK, layout, Logits(), ranking.RankOptions(TIE[call.kind.dtype]))
        return ranks.nan_to_num(ranks.shape[0] * call.batch).flatten().long()


def _rank_in_corpus(given: Any, views: bool, common: dict[str, Any]) -> Tensor:
    queries, corpus = given.first, given.negatives
    try:
        if views:
            raise ValueError("positive indexes a corpus, which has no second view, but views is True")
        rectangle.check_embeddings(CORPUS_NAMES, given._replace(ids=None))
        rectangle.check_entries("ids", given.ids, "integer", "x2", corpus)
        rectangle.check_entries("positive", given.target, "index", "x1", queries)
        target = given.target.long() if given.mask is None else given.target.long().where(given.mask, 0)
        validation.indices("positive", target, "x2", len(corpus))
    except (TypeError, ValueError) as error:
        refuse(error, queries, common)
    ids = None if given.ids is None else rectangle.joined_ids(given.ids[target.clamp(0, len(corpus) - 1)], given.ids)
    inputs = given._replace(ids=ids, target=target)
    call = checked_call("positive_rank", CORPUS_NAMES, inputs, {"views": views}, common, pool_negatives=True)
    local: Any = rectangle.on_this_rank(call)
    local, tie = rectangle.with_targets(local, local.inputs.target), TIE[call.kind.dtype]
    if call.backend == "reference":
        ranks = local.dense(reference.rank_in_corpus, tie)
    else:
        ranks = local.per_anchor(ranking.POSITIVE_RANK, TARGETS, Logits(), ranking.RankOptions(tie))
    return ranks.nan_to_num(len(local.inputs.negatives)).flatten().long()
