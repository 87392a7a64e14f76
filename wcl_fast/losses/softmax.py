"""The two-view softmax family: ℓ_i = log(1 + G_i / p_i).

`z1` and `z2` are [B, D] views of the same samples. Each of the 2B anchors has its other view as
its positive, p_i = exp(cos/t), and the other N = 2B − 2 rows as negatives, e_ij = exp(cos/t).
Every function also takes the keywords of `wcl_fast.options.Common`.
"""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import checks, reference
from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import by_view, log1p_exp, reduce_pairs
from wcl_fast.options import Common

DIFFICULTIES = ("similarity", "distance")
_LINEAR_FROM = 60.0  # beyond this log-ratio, 1 and τ⁺·N vanish beside the sum even in float64


def _debiased(log_sum: Tensor, positive: Tensor, n: int, scale: Scalar, tau_plus: float, weight: Scalar = 1) -> Tensor:
    """log(1 + debias(weight·S) / p), from log S and log p."""
    log_ratio = log_sum - positive
    excess = (log_ratio - _LINEAR_FROM).relu()
    ratio = (log_ratio - excess).exp() * (weight / (1 - tau_plus)) - n * (tau_plus / (1 - tau_plus))
    floor = (-scale - positive).exp() * n
    return by_view(torch.where(ratio < floor, floor, ratio).log1p() + excess)


def nt_xent_loss(z1: Tensor, z2: Tensor, *, temperature: Scalar = 0.5, **common: Unpack[Common]) -> Tensor:
    """NT-Xent (SimCLR; Chen et al. 2020, equation 1): G_i = Σ_j e_ij."""
    call = Call({"z1": z1, "z2": z2}, common)
    t = call.scalar("temperature", temperature)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.nt_xent, t))
    log_sum, positive = reduce_pairs(call, "log_sum_exp", "views", scale=1 / t)
    return call.reduce(by_view(log1p_exp(log_sum - positive)))


def debiased_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    negative_weight: float = 1.0,
    **common: Unpack[Common],
) -> Tensor:
    """The debiased contrastive loss (DCL; Chuang et al. 2020): G_i = debias(negative_weight · Σ_j e_ij).

    debias(S) = max((S − τ⁺·N·p_i) / (1 − τ⁺), N·exp(−1/t)). A `negative_weight` of 1.5 is the
    constant-weight control for WCL.
    """
    call = Call({"z1": z1, "z2": z2}, common)
    t = call.scalar("temperature", temperature)
    tau_plus = checks.at_least_zero("tau_plus", tau_plus, below=1)
    weight = checks.above("negative_weight", negative_weight)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.debiased, t, tau_plus, weight))
    log_sum, positive = reduce_pairs(call, "log_sum_exp", "views", scale=1 / t)
    return call.reduce(_debiased(log_sum, positive, 2 * call.batch - 2, 1 / t, tau_plus, weight))


def hard_negative_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    beta: float = 1.0,
    **common: Unpack[Common],
) -> Tensor:
    """The hard-negative loss (HCL; Robinson et al. 2020): G_i = debias(N · Σ_j e_ij^(1+β) / Σ_j e_ij^β)."""
    call = Call({"z1": z1, "z2": z2}, common)
    t = call.scalar("temperature", temperature)
    tau_plus = checks.at_least_zero("tau_plus", tau_plus, below=1)
    beta = checks.at_least_zero("beta", beta)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.hard_negative, t, tau_plus, beta))
    n = 2 * call.batch - 2
    if beta == 0:  # the second sum is N, and needs no sweep
        log_sum, positive = reduce_pairs(call, "log_sum_exp", "views", scale=1 / t)
        return call.reduce(_debiased(log_sum, positive, n, 1 / t, tau_plus))
    log_mean, positive = reduce_pairs(call, "tilted_mean", "views", scale=1 / t, parameter=beta)
    return call.reduce(_debiased(log_mean, positive, n, 1 / t, tau_plus, n))


def wcl_loss(
    z1: Tensor,
    z2: Tensor,
    b1: Tensor,
    b2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    difficulty: str = "similarity",
    **common: Unpack[Common],
) -> Tensor:
    """The weighted contrastive loss (WCL; Jang and Wang 2023): G_i = debias(Σ_j w_ij · e_ij).

    w_ij = 1 + u_ij / (u_ij + v_ij + 1e-6), where u_i and v_i are the anchor's L2-normalised rows of
    difficulty scores under the main encoder and under the bias-amplifying one, whose embeddings
    `b1` and `b2` may have another width. The score is exp(cos/t) for "similarity" and 2 − 2·cos for
    "distance". No gradient flows through w, and none to `b1` or `b2`.
    """
    b1, b2 = (b.detach() if isinstance(b, Tensor) else b for b in (b1, b2))
    call = Call({"z1": z1, "z2": z2, "b1": b1, "b2": b2}, common)
    t = call.scalar("temperature", temperature)
    tau_plus = checks.at_least_zero("tau_plus", tau_plus, below=1)
    checks.choice("difficulty", difficulty, DIFFICULTIES)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.wcl, t, tau_plus, difficulty))
    log_sum, positive = reduce_pairs(call, f"{difficulty}_weighted", "views", scale=1 / t)
    return call.reduce(_debiased(log_sum, positive, 2 * call.batch - 2, 1 / t, tau_plus))
