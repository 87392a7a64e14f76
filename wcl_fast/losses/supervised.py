"""The supervised contrastive loss."""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import log1p_exp, reduce_pairs
from wcl_fast.options import Common


def supcon_loss(embeddings: Tensor, labels: Tensor, *, temperature: Scalar = 0.1, **common: Unpack[Common]) -> Tensor:
    """SupCon (Khosla et al. 2020): log Σ_{j≠i} exp(s_ij/t) − mean_p s_ip/t, over the rows p with anchor i's label.

    An anchor with no positive has loss 0 and is left out of the mean. As in pytorch-metric-learning,
    a batch with a single label has loss 0. Also takes the keywords of `Common`.
    """
    call = Call({"embeddings": embeddings}, common, labels)
    t = call.scalar("temperature", temperature)
    labels = call.everywhere(labels.long().contiguous())
    ordered = labels.sort().values
    label_ids = torch.searchsorted(ordered, labels)
    positives = torch.searchsorted(ordered, labels, right=True) - label_ids - 1
    positives = positives * (positives < call.batch - 1)
    anchors = (positives > 0).sum().clamp_min(1)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.supcon, labels, t), anchors)

    sums, itself = reduce_pairs(call, "labelled_sums", "set", scale=1 / t, labels=label_ids.to(call.dtype))
    log_others, log_alike, logits_alike = sums.unbind()
    count = call.own(positives)
    log_alike = torch.where(count > 0, log_alike, 0)
    # Two terms that are never negative, so a tiny loss keeps its digits. The second is 0 for a lone positive.
    losses = log1p_exp(log_others - log_alike) + (log_alike - logits_alike / count.clamp_min(1)) * (count > 1)
    return call.reduce((losses * (count > 0) + 0 * itself)[None], anchors)
