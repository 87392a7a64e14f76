"""Controls that are told each image's group, to show what a weight could gain.

The guide of each is one-hot, so that a pair's `guide_cos` tells what its two images share.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_fast import op
from wcl_train.data.pipeline import Batch


def group_oracle_loss(z1: Tensor, z2: Tensor, batch: Batch, **options: Any) -> Tensor:
    """DCL, where a negative of another class with the anchor's attribute counts twice."""
    guide = torch.cat([2 * _one_hot(batch.attributes), _one_hot(batch.labels)], 1)

    def weight(pair: Any) -> Any:  # the attribute adds 0.8 to the cosine, and the class 0.2
        return op.where((pair.guide_cos > 0.7) & (pair.guide_cos < 0.9), 2.0, 1.0)

    return wcl_fast.debiased_loss(z1, z2, pair_weight=weight, guide=(guide, guide), **options)


def attribute_oracle_loss(
    z1: Tensor, z2: Tensor, batch: Batch, *, temperature: float, weight_strength: float, reduction: str, **options: Any
) -> Tensor:
    """NT-Xent, where a negative has weight exp(k) if it shares the attribute, and otherwise exp(−k).

    The two kinds are summed apart, because the ratio of their weights can exceed the range of float32.
    """
    z1, z2 = z1.float(), z2.float()  # once, so that the parts of their gradients are added before any rounding
    z, guide = torch.cat([z1, z2]), _one_hot(batch.attributes).repeat(2, 1)
    ids = torch.arange(len(z1), device=z.device).repeat(2)
    options |= {"temperature": temperature, "guide": (guide, guide), "anchor_ids": ids, "candidate_ids": ids}
    alike = wcl_fast.logsumexp(z, z, pair_weight=lambda pair: op.where(pair.guide_cos > 0.5, 1.0, 0.0), **options)
    unlike = wcl_fast.logsumexp(z, z, pair_weight=lambda pair: op.where(pair.guide_cos > 0.5, 0.0, 1.0), **options)
    positive = F.cosine_similarity(z1, z2).repeat(2) / temperature
    losses = F.softplus(torch.logaddexp(alike + weight_strength, unlike - weight_strength) - positive)
    return losses.mean() if reduction == "mean" else losses


def _one_hot(values: Tensor) -> Tensor:
    """With a column for each value in this rank's batch."""
    return F.one_hot(values.unique(return_inverse=True)[1]).float()
