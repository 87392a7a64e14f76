"""The maths of pytorch-metric-learning's NT-Xent and SupCon between anchors and reference rows. It needs only torch."""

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


class Logits(NamedTuple):
    """The matrix `anchors @ references.T / temperature`, which is never formed."""

    anchors: Tensor
    references: Tensor
    temperature: Scalar
    keywords: dict[str, Any]

    @classmethod
    def of(cls, embeddings: Tensor, ref_emb: Tensor, temperature: Scalar, normalize: bool, common: Common) -> Self:
        inputs = Inputs(embeddings, negatives=ref_emb)
        call = checked_call("pytorch-metric-learning", EMBEDDINGS, inputs, {"temperature": temperature}, common)

        def prepared(x: Tensor) -> Tensor:  # unit rows are a copy, so a memory may move on before the backward pass
            return unit_rows(call.widened(x)) if normalize else call.widened(x)

        anchors = prepared(embeddings)
        references = anchors if ref_emb is embeddings else prepared(ref_emb)
        keywords = _rows.sum_keywords(call) | {"normalize": normalize}
        return cls(anchors, references, call.number(call.options["temperature"]), keywords)

    def log_sums(self, anchor_ids: Tensor, reference_ids: Tensor) -> Tensor:
        """For each anchor, over the reference rows with another id."""
        ids: dict[str, Any] = {"anchor_ids": anchor_ids, "candidate_ids": reference_ids}
        return wcl_fast.logsumexp(self.anchors, self.references, temperature=self.temperature, **ids, **self.keywords)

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
    return _softplus(over_negatives[anchors] - logits.at(anchors, positives)), (anchors, positives)


def supcon_losses(logits: Logits, pairs: LabelPairs) -> Tensor:
    """A loss for each anchor, which is 0 if it has no positive."""
    counts, has_own_row = pairs.positive_counts(), pairs.own_rows != NO_ROW
    class_sums = _sums_by_class(logits.references, pairs)
    own = F.embedding(pairs.own_rows.clamp_min(0), logits.references).where(has_own_row[:, None], 0)
    positive_sums = F.embedding(pairs.classes, class_sums) - own
    mean_positive = (logits.anchors * positive_sums).sum(1) / counts.clamp_min(1) / logits.temperature

    # With one positive, a loss can be smaller than the rounding of `log_sum − positive`, whose sign would then decide
    # whether the default reducer counts it. So such classes are left out of the sum, and their positive is added after.
    most_positives = torch.zeros_like(pairs.class_sizes).scatter_reduce(0, pairs.classes, counts, "amax")
    left_out, row_count = most_positives <= 1, len(pairs.ref_classes)
    anchor_ids = torch.where(left_out[pairs.classes], row_count + pairs.classes, pairs.own_rows)
    row_numbers = torch.arange(row_count, device=counts.device)
    reference_ids = torch.where(left_out[pairs.ref_classes], row_count + pairs.ref_classes, row_numbers)
    excess = logits.log_sums(anchor_ids, reference_ids) - mean_positive
    return torch.where(left_out[pairs.classes], _softplus(excess), excess).where(counts > 0, 0)


def _sums_by_class(references: Tensor, pairs: LabelPairs) -> Tensor:
    """Each of these adds in a fixed order on its device, and has a second derivative."""
    zeros = references.new_zeros(len(pairs.class_sizes), references.shape[1])
    if references.is_cpu:
        return zeros.index_add(0, pairs.ref_classes, references)
    return zeros.index_put((pairs.ref_classes,), references, accumulate=True)


def _softplus(x: Tensor) -> Tensor:
    """`F.softplus` is exact only to float32, since it returns `x` above 20."""
    return torch.logaddexp(x, x.new_zeros(()))
