"""Fused contrastive losses for PyTorch, in memory linear in the batch size."""

from wcl_fast.caching import cached_backward, cached_loss
from wcl_fast.clip_modules import ClipLoss, SigLipLoss
from wcl_fast.losses.pairwise import bias_amplifying_loss, margin_triplet_loss, nt_logistic_loss
from wcl_fast.losses.softmax import debiased_loss, hard_negative_loss, nt_xent_loss, wcl_loss
from wcl_fast.losses.supervised import supcon_loss
from wcl_fast.losses.towers import clip_loss, info_nce_loss, siglip_loss
from wcl_fast.modules import (
    BiasAmplifyingLoss,
    DebiasedLoss,
    HardNegativeLoss,
    InfoNCELoss,
    MarginTripletLoss,
    NTLogisticLoss,
    NTXentLoss,
    SupConLoss,
    WCLLoss,
)
from wcl_fast.weights import wcl_weights

__all__ = [
    "BiasAmplifyingLoss",
    "ClipLoss",
    "DebiasedLoss",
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
    "clip_loss",
    "debiased_loss",
    "hard_negative_loss",
    "info_nce_loss",
    "margin_triplet_loss",
    "nt_logistic_loss",
    "nt_xent_loss",
    "siglip_loss",
    "supcon_loss",
    "wcl_loss",
    "wcl_weights",
]
