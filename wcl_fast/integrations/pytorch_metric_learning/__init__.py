"""pytorch-metric-learning's `NTXentLoss`, `SupConLoss` and `CrossBatchMemory`, without a matrix of pairs.

Each is a subclass of the original and has its signature, so its reducers, regularisers and wrappers apply. The losses
have the attributes `backend`, `precision` and `workspace`, which are the keywords listed in `wcl_fast`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.keywords import Common
from wcl_fast.integrations._overrides import refuse_overrides
from wcl_fast.integrations.pytorch_metric_learning._losses import Logits, nt_xent_losses, supcon_losses
from wcl_fast.integrations.pytorch_metric_learning._pairs import LabelPairs

try:
    from pytorch_metric_learning import losses as original
    from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity
except ImportError as error:
    raise ImportError(
        f"{__name__} needs pytorch-metric-learning ({error}). Run: pip install pytorch-metric-learning"
    ) from error

__all__ = ["CrossBatchMemory", "NTXentLoss", "SupConLoss"]

Terms = dict[str, Any]  # what a reducer takes

_KEEP_THE_ORIGINAL = "For anything else, keep pytorch-metric-learning's own class"
_NEVER_CALLED = ("_compute_loss", "mat_based_loss", "pair_based_loss")


class _AllPairs(NamedTuple):
    """What our `CrossBatchMemory` gives its loss as the `indices_tuple`, where the original lists every pair."""

    own_rows: Tensor | None  # where the anchors themselves lie in the memory


class NTXentLoss(original.NTXentLoss):
    """A cross-entropy for each positive pair, against its anchor's negatives. Memory grows with the positive pairs.

    Args:
        temperature: t, a number or a tensor with one element, which may be learnt.
        **kwargs: The original's. `distance` must be `CosineSimilarity` or `DotProductSimilarity`.

    Example:
        >>> from wcl_fast.integrations.pytorch_metric_learning import NTXentLoss
        >>> NTXentLoss(temperature=0.5)(torch.ones(4, 8), torch.tensor([0, 0, 0, 1]))  # log 2
        tensor(0.6931)
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def __init__(self, temperature: float = 0.07, **kwargs: Any) -> None:
        super().__init__(temperature, **kwargs)
        _check_options(self, original.NTXentLoss)

    def compute_loss(
        self, embeddings: Tensor, labels: Tensor | None, indices_tuple: Any, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> Terms:
        _check_options(self, original.NTXentLoss)
        pairs = _pairs(labels, indices_tuple, ref_labels, len(ref_emb))
        if _has_no_loss(pairs):
            return self.zero_losses()
        losses, indices = nt_xent_losses(_logits(self, embeddings, ref_emb), pairs)
        return {"loss": {"losses": losses, "indices": indices, "reduction_type": "pos_pair"}}


class SupConLoss(original.SupConLoss):
    """For each anchor, the mean cross-entropy of its positives among all other rows. Memory is linear in the rows.

    Args:
        temperature, **kwargs: As in `NTXentLoss`.

    Example:
        >>> from wcl_fast.integrations.pytorch_metric_learning import SupConLoss
        >>> SupConLoss(temperature=0.5)(torch.ones(4, 8), torch.tensor([0, 0, 0, 1]))  # log 3
        tensor(1.0986)
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def __init__(self, temperature: float = 0.1, **kwargs: Any) -> None:
        super().__init__(temperature, **kwargs)
        _check_options(self, original.SupConLoss)

    def compute_loss(
        self, embeddings: Tensor, labels: Tensor | None, indices_tuple: Any, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> Terms:
        _check_options(self, original.SupConLoss)
        pairs = _pairs(labels, indices_tuple, ref_labels, len(ref_emb))
        if _has_no_loss(pairs):
            return self.zero_losses()
        losses = supcon_losses(_logits(self, embeddings, ref_emb), pairs)
        indices = torch.arange(len(losses), device=losses.device)
        return {"loss": {"losses": losses, "indices": indices, "reduction_type": "element"}}


class CrossBatchMemory(original.CrossBatchMemory):
    """The original's queue of embeddings and labels, without its list of every pair of the batch and the queue.

    Args:
        loss: `NTXentLoss` or `SupConLoss` of this module.
        embedding_size, memory_size: The queue's width and its number of rows.
        miner: Must be None.

    Example:
        >>> from wcl_fast.integrations.pytorch_metric_learning import CrossBatchMemory, SupConLoss
        >>> criterion = CrossBatchMemory(SupConLoss(), embedding_size=8, memory_size=64)
        >>> [criterion(torch.ones(4, 8), torch.tensor([0, 0, 1, 1])) for _ in range(2)]  # log 3, then log 7
        [tensor(1.0986), tensor(1.9459)]
    """

    def __init__(
        self, loss: Any, embedding_size: int, memory_size: int = 1024, miner: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(loss, embedding_size, memory_size, miner, **kwargs)
        self._check_options(None)

    def forward(
        self, embeddings: Tensor, labels: Tensor, indices_tuple: Any = None, enqueue_mask: Tensor | None = None
    ) -> Tensor:
        self._check_options(indices_tuple)  # before the batch joins the queue
        return super().forward(embeddings, labels, None, enqueue_mask)

    def create_indices_tuple(
        self,
        embeddings: Tensor,
        labels: Tensor,
        E_mem: Tensor,
        L_mem: Tensor,
        input_indices_tuple: Any,
        do_remove_self_comparisons: bool,
    ) -> _AllPairs:
        return _AllPairs(self.curr_batch_idx if do_remove_self_comparisons else None)

    def _check_options(self, indices_tuple: Any) -> None:
        if not isinstance(self.loss, NTXentLoss | SupConLoss):
            given = f"{type(self.loss).__module__}.{type(self.loss).__name__}"
            raise TypeError(f"loss must be NTXentLoss or SupConLoss of {__name__}, got {given}. {_KEEP_THE_ORIGINAL}")
        for name, value in (("miner", self.miner), ("indices_tuple", indices_tuple)):
            if value is not None:
                raise ValueError(f"{name} is not supported: the labels decide every pair. {_KEEP_THE_ORIGINAL}")


def _check_options(loss: Any, original_class: type) -> None:
    refuse_overrides(loss, original_class, _NEVER_CALLED, _KEEP_THE_ORIGINAL)
    validation.scalar("temperature", loss.temperature)
    distance = loss.distance
    if type(distance) not in (CosineSimilarity, DotProductSimilarity) or (distance.p, distance.power) != (2, 1):
        raise ValueError(
            f"distance={type(distance).__name__} is not supported: only CosineSimilarity and DotProductSimilarity, "
            f"with p=2 and power=1. {_KEEP_THE_ORIGINAL}"
        )


def _pairs(labels: Tensor | None, indices_tuple: Any, ref_labels: Tensor | None, ref_rows: int) -> LabelPairs:
    if labels is None:
        raise ValueError(f"labels must be given: an indices_tuple alone is not supported. {_KEEP_THE_ORIGINAL}")
    ref_labels = labels if ref_labels is None else ref_labels
    if len(ref_labels) != ref_rows:
        raise ValueError(f"ref_labels must be given, because ref_emb has {ref_rows} rows and labels {len(labels)}")
    if indices_tuple is None:
        # As in the original, it is the labels' being one tensor that makes a row the anchor itself.
        own_rows = torch.arange(len(labels), device=labels.device) if ref_labels is labels else None
        return LabelPairs.of(labels, ref_labels, own_rows)
    if isinstance(indices_tuple, _AllPairs):
        return LabelPairs.of(labels, ref_labels, indices_tuple.own_rows)
    # The original CrossBatchMemory, and DistributedLossWrapper with efficient=True, list all the pairs.
    pairs = LabelPairs.listed(labels, ref_labels, indices_tuple) if len(indices_tuple) == 4 else None
    if pairs is None:
        raise ValueError(
            "an indices_tuple that selects pairs or triplets, as a miner's does, is not supported: "
            f"the labels decide every pair. {_KEEP_THE_ORIGINAL}"
        )
    return pairs


def _has_no_loss(pairs: LabelPairs) -> bool:
    """The original gives 0 unless there are pairs of both kinds, and more than one of some kind."""
    counts = int(pairs.positive_counts().sum()), pairs.negative_total()
    return min(counts) == 0 or max(counts) == 1


def _logits(loss: Any, embeddings: Tensor, ref_emb: Tensor) -> Logits:
    common: Common = {"backend": loss.backend, "precision": loss.precision, "workspace": loss.workspace}
    logits = Logits.of(embeddings, ref_emb, loss.temperature, bool(loss.distance.normalize_embeddings), common)
    loss.distance.set_default_stats(embeddings, ref_emb, logits.anchors, logits.references)  # if it collects any
    return logits
