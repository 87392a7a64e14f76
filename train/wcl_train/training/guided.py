"""NT-Xent with more weight on the negatives that the biased encoder finds near the anchor.

Both losses use only the library's public interface. `z1` and `z2` are the main encoder's views, and `b1` and `b2` the
biased encoder's, which get no gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_fast import op


def guide_weight_loss(
    z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor, *, weight_strength: float, **options: Any
) -> Tensor:
    """A negative's weight is exp(k · its cosine under the biased encoder)."""

    def weight(pair: Any) -> Any:
        return op.exp(weight_strength * pair.guide_cos)

    return wcl_fast.nt_xent_loss(z1, z2, pair_weight=weight, guide=(b1, b2), **options)


def reversed_weight_loss(
    z1: Tensor,
    z2: Tensor,
    b1: Tensor,
    b2: Tensor,
    *,
    temperature: float,
    weight_strength: float,
    reduction: str = "mean",
    gather_distributed: bool = False,
    **options: Any,
) -> Tensor:
    """A negative's weight is (v / (u + v))^k, where WCL's is 1 + u / (u + v).

    u and v are exp(cos / t) under the main and the biased encoder, each divided by its norm over the negatives.
    """
    z1, z2 = z1.float(), z2.float()  # once, so that the parts of their gradients are added before any rounding
    z, b = torch.cat([z1, z2]), torch.cat([b1, b2]).detach()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if gather_distributed else (0, 1)
    ids = (rank + ranks * torch.arange(len(z1), device=z.device)).repeat(2)  # one for each image of any rank
    options |= {"anchor_ids": ids, "candidate_ids": ids, "gather_distributed": gather_distributed}

    def weight(pair: Any) -> Any:
        log_u, log_v = pair.cos / temperature - pair.values[0], pair.guide_cos / temperature - pair.values[1]
        return op.exp(weight_strength * op.log(op.sigmoid(log_v - log_u)))

    with torch.no_grad():
        log_norms = tuple(wcl_fast.logsumexp(x, x, temperature=temperature / 2, **options) / 2 for x in (z, b))
    negatives = wcl_fast.logsumexp(
        z, z, temperature=temperature, pair_weight=weight, guide=(b, b), values=log_norms, **options
    )
    positive = F.cosine_similarity(z1, z2).repeat(2) / temperature
    losses = F.softplus(negatives - positive)
    if reduction == "none":
        return losses
    return _mean_over_ranks(losses) if gather_distributed else losses.mean()


def _mean_over_ranks(losses: Tensor) -> Tensor:
    """This rank's term of the mean. Ranks may differ by a row, and DDP averages them with equal weight."""
    anchors = losses.new_full((), len(losses))
    dist.all_reduce(anchors)
    return losses.sum() * dist.get_world_size() / anchors
