"""Fused contrastive losses for PyTorch, in memory linear in the batch size.

Every loss takes these keywords, and its module takes them in its constructor:

- `reduction`: "mean" (the default), "sum", or "none" for a loss per anchor.
- `backend`: "auto" (the default), "triton", "torch" (any device), or "reference" (dense, in quadratic memory).
- `precision`: "auto" (the default), "fast" (float16 products) or "exact" (float32 grade).
- `workspace`: The most bytes of cosines that a call may keep, to save multiplying them again in the backward pass.
  None (the default) allows 8 KiB for each candidate, up to 2 GiB.
- `gather_distributed`, `process_group`: Draw the negatives from every rank of a process group.
- `even_batches`: A promise that all those ranks make the same call with equally many rows, so that none waits.

Most also take these, with an entry for each sample, which holds for both its views or towers. They get no gradient,
and a module takes them in `forward`:

- `mask`: Booleans. A False row is padding: the result is that of the batch without it, whatever it holds.
- `ids`: Integers. Samples with one id are not each other's negatives.
- `candidate_weight`: Numbers of at least 0. As a negative, the sample counts as that many copies.
"""

from wcl_fast import op
from wcl_fast.caching import cached_backward, cached_loss
from wcl_fast.clip_modules import ClipLoss, SigLipLoss
from wcl_fast.losses.bias_amplifying import bias_amplifying_loss
from wcl_fast.losses.cross_entropy import cross_entropy_loss
from wcl_fast.losses.distillation import distillation_loss
from wcl_fast.losses.mined import margin_triplet_loss, nt_logistic_loss
from wcl_fast.losses.primitive import logsumexp
from wcl_fast.losses.rank import positive_rank
from wcl_fast.losses.softmax import debiased_loss, hard_negative_loss, nt_xent_loss, wcl_loss
from wcl_fast.losses.supervised import supcon_loss
from wcl_fast.losses.towers import clip_loss, info_nce_loss, siglip_loss
from wcl_fast.losses.weights import wcl_weights
from wcl_fast.modules import (
    BiasAmplifyingLoss,
    CrossEntropyLoss,
    DebiasedLoss,
    DistillationLoss,
    HardNegativeLoss,
    InfoNCELoss,
    MarginTripletLoss,
    NTLogisticLoss,
    NTXentLoss,
    SupConLoss,
    WCLLoss,
)
from wcl_fast.selfcheck.judge import check
from wcl_fast.selfcheck.tuner import tune

__version__ = "0.3.0"

__all__ = [
    "BiasAmplifyingLoss",
    "ClipLoss",
    "CrossEntropyLoss",
    "DebiasedLoss",
    "DistillationLoss",
    "HardNegativeLoss",
    "InfoNCELoss",
    "MarginTripletLoss",
    "NTLogisticLoss",
    "NTXentLoss",
    "SigLipLoss",
    "SupConLoss",
    "WCLLoss",
    "bias_amplifying_loss",
    "cached_backward",
    "cached_loss",
    "check",
    "clip_loss",
    "cross_entropy_loss",
    "debiased_loss",
    "distillation_loss",
    "hard_negative_loss",
    "info_nce_loss",
    "logsumexp",
    "margin_triplet_loss",
    "nt_logistic_loss",
    "nt_xent_loss",
    "op",
    "positive_rank",
    "siglip_loss",
    "supcon_loss",
    "tune",
    "wcl_loss",
    "wcl_weights",
]
