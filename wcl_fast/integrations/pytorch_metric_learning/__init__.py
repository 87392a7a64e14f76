"""pytorch-metric-learning's `NTXentLoss`, `SupConLoss` and `CrossBatchMemory`, without a matrix of pairs.

Each is a subclass of the original and has its signature, so its reducers, regularisers and wrappers apply. The losses
have the attributes `backend`, `precision` and `workspace`, which are the keywords listed in `wcl_fast`.
A use that cannot be fused, such as a miner or another distance, runs the original's code with one warning.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.keywords import Common
from wcl_fast.integrations._overrides import is_plain, not_one_float, overridden, warn_of_original
from wcl_fast.integrations.pytorch_metric_learning._losses import Logits, nt_xent_losses, supcon_losses
from wcl_fast.integrations.pytorch_metric_learning._pairs import LabelPairs

try:
    from pytorch_metric_learning import losses as original
    from pytorch_metric_learning.distances import DotProductSimilarity
except ImportError as error:
    raise ImportError(
        f"{__name__} needs pytorch-metric-learning ({error}). Run: pip install pytorch-metric-learning"
    ) from error

__all__ = ["CrossBatchMemory", "NTXentLoss", "SupConLoss"]

Terms = dict[str, Any]  # what a reducer takes

_PACKAGE = "pytorch-metric-learning"
_LOSS_HOOKS = ("_compute_loss", "mat_based_loss", "pair_based_loss")
_DISTANCE_HOOKS = ("compute_mat", "maybe_normalize", "normalize")


class _AllPairs(NamedTuple):
    """What our `CrossBatchMemory` gives its loss as the `indices_tuple`, where the original lists every pair."""

    own_rows: Tensor | None  # where the anchors themselves lie in the memory


class NTXentLoss(original.NTXentLoss):
    """A cross-entropy for each positive pair, against its anchor's negatives.

    Memory grows with the number of positive pairs, of which there may be at most 2³⁰.

    Args:
        temperature: t, a number or a tensor with one element, which may be learnt.
        **kwargs: The original's. The distances that are fused are `CosineSimilarity` and `DotProductSimilarity`.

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
        _check_temperature(self)

    def compute_loss(
        self, embeddings: Tensor, labels: Tensor | None, indices_tuple: Any, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> Terms:
        pairs = _pairs_to_fuse(self, labels, indices_tuple, ref_labels, len(ref_emb))
        if pairs is None:
            return super().compute_loss(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        logits = _logits(self, embeddings, ref_emb, pairs)
        if logits is None:
            return self.zero_losses()
        losses, indices = nt_xent_losses(logits, pairs)
        return {"loss": {"losses": losses, "indices": indices, "reduction_type": "pos_pair"}}


class SupConLoss(original.SupConLoss):
    """For each anchor, the mean cross-entropy of its positives among all other rows. Memory is linear in the rows.

    It takes the same arguments as `NTXentLoss`.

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
        _check_temperature(self)

    def compute_loss(
        self, embeddings: Tensor, labels: Tensor | None, indices_tuple: Any, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> Terms:
        pairs = _pairs_to_fuse(self, labels, indices_tuple, ref_labels, len(ref_emb))
        if pairs is None:
            return super().compute_loss(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        logits = _logits(self, embeddings, ref_emb, pairs)
        if logits is None:
            return self.zero_losses()
        losses = supcon_losses(logits, pairs)
        indices = torch.arange(len(losses), device=losses.device)
        return {"loss": {"losses": losses, "indices": indices, "reduction_type": "element"}}


class CrossBatchMemory(original.CrossBatchMemory):
    """The original's queue of embeddings and labels, without its list of every pair of the batch and the queue.

    Args:
        loss: Any that the original takes. `NTXentLoss` and `SupConLoss` of this module are fused.
        embedding_size, memory_size: The queue's width and its number of rows.
        miner: With one, the original's code runs.

    Example:
        >>> from wcl_fast.integrations.pytorch_metric_learning import CrossBatchMemory, SupConLoss
        >>> criterion = CrossBatchMemory(SupConLoss(), embedding_size=8, memory_size=64)
        >>> [criterion(torch.ones(4, 8), torch.tensor([0, 0, 1, 1])) for _ in range(2)]  # log 3, then log 7
        [tensor(1.0986), tensor(1.9459)]
    """

    def create_indices_tuple(
        self,
        embeddings: Tensor,
        labels: Tensor,
        E_mem: Tensor,
        L_mem: Tensor,
        input_indices_tuple: Any,
        do_remove_self_comparisons: bool,
    ) -> Any:
        is_ours = isinstance(self.loss, NTXentLoss | SupConLoss)
        unfused = self._unfused(input_indices_tuple) if is_ours else "a loss that is not one of its own"
        if unfused is None:
            # The original leaves a batch of one row among its own positives.
            return _AllPairs(self.curr_batch_idx if do_remove_self_comparisons and len(labels) > 1 else None)
        warn_of_original(self.loss if is_ours else self, _PACKAGE, unfused)  # so that our loss does not warn again
        return super().create_indices_tuple(
            embeddings, labels, E_mem, L_mem, input_indices_tuple, do_remove_self_comparisons
        )

    def _unfused(self, indices_tuple: Any) -> str | None:
        """What needs the pairs listed. Any code of the user's that receives them does."""
        if self.miner or indices_tuple is not None:
            return "mined pairs or triplets"
        drop_in = NTXentLoss if isinstance(self.loss, NTXentLoss) else SupConLoss
        return (
            overridden(self, CrossBatchMemory, ["create_indices_tuple"])
            or overridden(self.loss, drop_in, ["forward", "compute_loss"])
            or _unfused_setting(self.loss)
        )


def _check_temperature(loss: Any) -> None:
    if not not_one_float(loss, "temperature"):
        validation.scalar("temperature", loss.temperature)


def _unfused_setting(loss: Any) -> str | None:
    """The first attribute or hook that the original reads and the fused loss cannot follow."""
    distance = loss.distance
    if not is_plain(distance, DotProductSimilarity, _DISTANCE_HOOKS):
        return f"the distance {type(distance).__name__}"
    if (distance.p, distance.power, distance.is_inverted) != (2, 1, True):
        return f"a distance with p={distance.p}, power={distance.power} and is_inverted={distance.is_inverted}"
    base = original.NTXentLoss if isinstance(loss, NTXentLoss) else original.SupConLoss
    loss_method = base.pair_based_loss if base is original.NTXentLoss else base.mat_based_loss
    if hook := overridden(loss, base, _LOSS_HOOKS):
        return hook
    if getattr(loss.loss_method, "__func__", None) is not loss_method:
        return "a replaced loss_method"
    return not_one_float(loss, "temperature")


def _pairs_to_fuse(
    loss: Any, labels: Tensor | None, indices_tuple: Any, ref_labels: Tensor | None, ref_rows: int
) -> LabelPairs | None:
    """The pairs of a call that can be fused. For any other, this warns and returns None."""
    ref_labels = labels if ref_labels is None else ref_labels
    if labels is None and indices_tuple is None:
        raise ValueError("labels and indices_tuple cannot both be None")
    unfused = _unfused_setting(loss)
    if unfused is None and labels is not None and ref_labels is not None:
        if len(ref_labels) != ref_rows:
            unfused = "a ref_emb of another length without ref_labels"
        elif (pairs := _all_pairs(labels, indices_tuple, ref_labels)) is not None:
            return pairs
    warn_of_original(loss, _PACKAGE, unfused or "mined pairs or triplets")
    return None


def _all_pairs(labels: Tensor, indices_tuple: Any, ref_labels: Tensor) -> LabelPairs | None:
    """Every pair that the labels make, or None if the `indices_tuple` is a selection."""
    if indices_tuple is None:
        # As in the original, it is the labels' being one tensor that makes a row the anchor itself.
        own_rows = torch.arange(len(labels), device=labels.device) if ref_labels is labels else None
        return LabelPairs.of(labels, ref_labels, own_rows)
    if isinstance(indices_tuple, _AllPairs):
        return LabelPairs.of(labels, ref_labels, indices_tuple.own_rows)
    # The original CrossBatchMemory, and DistributedLossWrapper with efficient=True, list all the pairs.
    return LabelPairs.listed(labels, ref_labels, indices_tuple) if len(indices_tuple) == 4 else None


def _logits(loss: Any, embeddings: Tensor, ref_emb: Tensor, pairs: LabelPairs) -> Logits | None:
    """None where the original gives 0: it needs more than one pair of some kind, and then pairs of both kinds."""
    counts = int(pairs.positive_counts().sum()), pairs.negative_total()
    if max(counts) <= 1:
        return None
    common: Common = {"backend": loss.backend, "precision": loss.precision, "workspace": loss.workspace}
    logits = Logits.of(embeddings, ref_emb, loss.temperature, bool(loss.distance.normalize_embeddings), common)
    loss.distance.reset_stats()
    loss.distance.set_default_stats(embeddings, ref_emb, logits.anchors, logits.references)  # if it collects any
    return logits if min(counts) else None
