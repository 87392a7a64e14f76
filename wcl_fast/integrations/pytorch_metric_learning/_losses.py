"""The maths of pytorch-metric-learning's NT-Xent and SupCon between anchors and reference rows. It needs only torch."""

import math
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import wcl_fast
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.keywords import Common
from wcl_fast._call.validation import input_names
from wcl_fast.integrations import _rows
from wcl_fast.integrations.pytorch_metric_learning._pairs import NO_ROW, LabelPairs
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs, Scalar

EMBEDDINGS = input_names(first="embeddings", negatives="ref_emb")
CHUNK_ELEMENTS = 2**21  # the rows of the positive pairs are copied out so many numbers at a time
LEAST_CHUNK_ROWS = 256
DOUBT = 16  # within this factor of its rounding, a loss may or may not come out as 0 in the original
GROUP_ANCHORS = 2048  # with fewer in a group, a call's launches would cost more than its exact products


class Logits(NamedTuple):
    """The matrix `anchors @ references.T / temperature`, which is never formed."""

    anchors: Tensor
    references: Tensor
    temperature: Scalar
    keywords: dict[str, Any]
    may_round: bool  # the operands of the products, to float16

    @classmethod
    def of(cls, embeddings: Tensor, ref_emb: Tensor, temperature: Scalar, normalize: bool, common: Common) -> Self:
        inputs = Inputs(embeddings, negatives=ref_emb)
        call = checked_call("pytorch-metric-learning", EMBEDDINGS, inputs, {"temperature": temperature}, common)

        def prepared(x: Tensor) -> Tensor:  # unit rows are a copy, so a memory may move on before the backward pass
            return unit_rows(call.widened(x)) if normalize else call.widened(x)

        anchors = prepared(embeddings)
        references = anchors if ref_emb is embeddings else prepared(ref_emb)
        keywords = _rows.sum_keywords(call) | {"normalize": normalize}
        may_round = call.backend == "triton" and call.kind.may_round(embeddings.device)
        return cls(anchors, references, call.number(call.options["temperature"]), keywords, may_round)

    def log_sums(self, anchor_ids: Tensor, reference_ids: Tensor) -> Tensor:
        """For each anchor, over the reference rows with another id."""
        ids: dict[str, Any] = {"anchor_ids": anchor_ids, "candidate_ids": reference_ids}
        return wcl_fast.logsumexp(self.anchors, self.references, temperature=self.temperature, **ids, **self.keywords)

    def log_sums_exact_in_classes(self, anchor_ids: Tensor, reference_ids: Tensor, pairs: LabelPairs) -> Tensor:
        """`log_sums` in which no pair of one class is rounded.

        In a tight class, the gradient of its terms all but cancels that of the positives' mean, and would leave only
        their rounding errors. So whole classes are put into groups, and each group's own pairs are summed exactly.
        """
        anchor_counts = pairs.classes.bincount(minlength=len(pairs.class_sizes))
        groups = (anchor_counts.cumsum(0) - anchor_counts) // GROUP_ANCHORS
        anchor_groups, reference_groups = groups[pairs.classes], groups[pairs.ref_classes]
        exact = self._replace(keywords=self.keywords | {"precision": "exact"})
        if not anchor_groups.any():
            return exact.log_sums(anchor_ids, reference_ids)

        own_anchors = _by_group(anchor_groups, self.anchors, anchor_ids)
        own_references = _by_group(reference_groups, self.references, reference_ids)
        within = []
        for group, (anchors, ids) in own_anchors.items():
            references, other_ids = own_references.get(group, (self.references[:0], reference_ids[:0]))
            within.append(exact._replace(anchors=anchors, references=references).log_sums(ids, other_ids))
        places = anchor_groups.argsort(stable=True).argsort()
        return torch.logaddexp(torch.cat(within)[places], self.log_sums(anchor_groups, reference_groups))

    def at(self, anchors: Tensor, references: Tensor) -> Tensor:
        """Those of the listed pairs. The backward pass copies each chunk's rows out again, so none is kept."""

        def products(left: Tensor, right: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (F.embedding(i, left) * F.embedding(j, right)).sum(1)

        size = max(CHUNK_ELEMENTS // self.anchors.shape[1], len(self.anchors))
        chunks = [
            checkpoint(products, self.anchors, self.references, i, j, use_reentrant=False, preserve_rng_state=False)
            for i, j in zip(anchors.split(size), references.split(size), strict=True)
        ]
        return torch.cat(chunks) / self.temperature


def nt_xent_losses(logits: Logits, pairs: LabelPairs) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A loss for each positive pair against its anchor's negatives, and those pairs."""
    anchors, positives = pairs.positives()
    over_negatives = logits.log_sums(pairs.classes, pairs.ref_classes)
    losses = _softplus(over_negatives[anchors] - logits.at(anchors, positives))
    # The original adds the smallest normal number to each probability, which caps a float32 loss at 87.3.
    losses = -torch.logaddexp(-losses, losses.new_full((), math.log(torch.finfo(losses.dtype).tiny)))
    return _zeroed(losses, 1 + losses == 1), (anchors, positives)


def supcon_losses(logits: Logits, pairs: LabelPairs) -> Tensor:
    """A loss for each anchor, which is 0 if it has no positive."""
    counts, has_own_row = pairs.positive_counts(), pairs.own_rows != NO_ROW
    class_sums = _sums_by_class(logits.references, pairs)
    own = F.embedding(pairs.own_rows.clamp_min(0), logits.references).where(has_own_row[:, None], 0)
    positive_sums = F.embedding(pairs.classes, class_sums) - own
    mean_positive = (logits.anchors * positive_sums).sum(1) / counts.clamp_min(1) / logits.temperature

    # With one positive, a loss can be smaller than the rounding of `log_sum − positive`. So such classes are left out
    # of the sum, and their positive is added after.
    most_positives = torch.zeros_like(pairs.class_sizes).scatter_reduce(0, pairs.classes, counts, "amax")
    left_out, row_count = most_positives <= 1, len(pairs.ref_classes)
    anchor_ids = torch.where(left_out[pairs.classes], row_count + pairs.classes, pairs.own_rows)
    row_numbers = torch.arange(row_count, device=counts.device)
    reference_ids = torch.where(left_out[pairs.ref_classes], row_count + pairs.ref_classes, row_numbers)
    if logits.may_round and not left_out.all():
        excess = logits.log_sums_exact_in_classes(anchor_ids, reference_ids, pairs) - mean_positive
    else:
        excess = logits.log_sums(anchor_ids, reference_ids) - mean_positive
    losses = torch.where(left_out[pairs.classes], _softplus(excess), excess).where(counts > 0, 0)
    with torch.no_grad():
        own_logits = (logits.anchors * own).sum(1) / logits.temperature
        shortfalls = (own_logits - mean_positive).where(has_own_row, 0)
        rounded_away = _rounded_away(losses, shortfalls, logits, pairs)
    return _zeroed(losses, rounded_away)


def _rounded_away(losses: Tensor, shortfalls: Tensor, logits: Logits, pairs: LabelPairs) -> Tensor:
    """Which of SupCon's losses are exactly 0 in the original, which subtracts the positive's logit from a log-sum.

    It first shifts each row by its largest logit, so the size of both is the positive's shortfall from the anchor's own
    logit. Near their rounding the order of its additions decides, and so those few rows are summed as it sums them.
    """
    rounding = torch.finfo(losses.dtype).eps * shortfalls.clamp_min(1)
    rounded_away = losses < rounding / DOUBT
    (doubtful,) = (~rounded_away & (losses < rounding * DOUBT) & (pairs.positive_counts() == 1)).nonzero(as_tuple=True)
    columns = torch.arange(len(logits.references), device=losses.device)
    for rows in doubtful.split(max(CHUNK_ELEMENTS // len(columns), LEAST_CHUNK_ROWS)):
        with torch.autocast(losses.device.type, enabled=False):
            chunk = logits.anchors[rows] @ logits.references.T / logits.temperature
        chunk.sub_(chunk.amax(1, keepdim=True)).masked_fill_(columns == pairs.own_rows[rows, None], -math.inf)
        rounded_away[rows] = chunk.logsumexp(1) == chunk.amax(1)
    return rounded_away


def _zeroed(losses: Tensor, rounded_away: Tensor) -> Tensor:
    """`AvgNonZeroReducer`, which is SupCon's default, leaves zeros out of its mean, so ours must be the original's.

    Under other reducers they keep their gradient, as in the original.
    """
    return losses - losses.detach().where(rounded_away, 0)


def _by_group(groups: Tensor, rows: Tensor, ids: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """The rows and the ids of each group that has any, in rising order of the groups."""
    order, (present, counts) = groups.argsort(stable=True), groups.unique(return_counts=True)
    sizes = counts.tolist()
    parts = zip(F.embedding(order, rows).split(sizes), ids[order].split(sizes), strict=True)
    return dict(zip(present.tolist(), parts, strict=True))


def _sums_by_class(references: Tensor, pairs: LabelPairs) -> Tensor:
    """Each of these adds in a fixed order on its device, and has a second derivative."""
    zeros = references.new_zeros(len(pairs.class_sizes), references.shape[1])
    if references.is_cpu:
        return zeros.index_add(0, pairs.ref_classes, references)
    return zeros.index_put((pairs.ref_classes,), references, accumulate=True)


def _softplus(x: Tensor) -> Tensor:
    """`F.softplus` is exact only to float32, since it returns `x` above 20."""
    return torch.logaddexp(x, x.new_zeros(()))
