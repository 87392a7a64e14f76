"""Two-view losses that sum a function of each pair. Every function also takes the keywords of `Common`."""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import checks, reference
from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import by_view, log1p_exp, reduce_pairs, semi_hard_cosines, unit_rows
from wcl_fast.options import Common

MINING = ("all", "semi_hard")
NEGATIVES = ("sum", "mean")


def nt_logistic_loss(
    z1: Tensor, z2: Tensor, *, temperature: Scalar = 0.5, mining: str = "all", **common: Unpack[Common]
) -> Tensor:
    """NT-Logistic (Chen et al. 2020, table 2): softplus(−s_i+/t) + mean_j softplus(s_ij/t).

    `mining="semi_hard"` keeps one negative: the most similar of those less similar than the
    positive, or the least similar of all if there is none.
    """
    call = Call({"z1": z1, "z2": z2}, common)
    t = call.scalar("temperature", temperature)
    checks.choice("mining", mining, MINING)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.nt_logistic, t, mining))
    n = 2 * call.batch - 2
    if mining == "semi_hard" and n > 0:
        negative, positive = semi_hard_cosines(call)
        return call.reduce(by_view(log1p_exp(-positive / t) + log1p_exp(negative / t)))
    total, positive = reduce_pairs(call, "softplus", "views", scale=1 / t)
    return call.reduce(by_view(log1p_exp(-positive) + total / max(n, 1)))


def margin_triplet_loss(
    z1: Tensor, z2: Tensor, *, margin: float = 0.4, mining: str = "all", **common: Unpack[Common]
) -> Tensor:
    """The margin triplet loss (Chen et al. 2020, table 2): mean_j max(s_ij − s_i+ + margin, 0).

    `mining` is as in `nt_logistic_loss`.
    """
    call = Call({"z1": z1, "z2": z2}, common)
    margin = checks.at_least_zero("margin", margin)
    checks.choice("mining", mining, MINING)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.margin_triplet, margin, mining))
    n = 2 * call.batch - 2
    if mining == "semi_hard" and n > 0:
        negative, positive = semi_hard_cosines(call)
        return call.reduce(by_view((negative - positive + margin).relu()))
    total, _ = reduce_pairs(call, "hinge", "views", parameter=margin)
    return call.reduce(by_view(total / max(n, 1)))


def bias_amplifying_loss(
    b1: Tensor, b2: Tensor, *, tau_plus: float = 0.1, negatives: str = "sum", **common: Unpack[Common]
) -> Tensor:
    """The triplet loss that trains WCL's biased encoder (Jang and Wang 2023).

    With d = 2 − 2·cos it is d_i+ − Σ_j (d_ij − τ⁺·d_i+) / (1 − τ⁺); `negatives="mean"` divides the
    sum by N. It needs no loop over pairs, so both fast back ends use one O(B·D) closed form.
    """
    call = Call({"b1": b1, "b2": b2}, common)
    tau_plus = checks.at_least_zero("tau_plus", tau_plus, below=1)
    checks.choice("negatives", negatives, NEGATIVES)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.bias_amplifying, tau_plus, negatives))

    # d is a squared distance, plus 1 for each row of zeros. Measuring it from the mean keeps a
    # nearly collapsed encoder's small distances from cancelling, as they would in 2 − 2·cos.
    b = unit_rows(torch.stack([x.to(call.dtype) for x in call.inputs.values()]))
    zero = (b == 0).all(-1).to(call.dtype)
    m, n = 2 * call.batch, 2 * call.batch - 2
    near = (b[0] - b[1]).square().sum(-1) + zero.sum(0)
    spread = (b - call.total(b.sum((0, 1))) / m).square().sum(-1) + zero
    far = m * spread + call.total(spread.sum()) - near - 2 * zero
    share = min(n, 1) / (1 - tau_plus) / (max(n, 1) if negatives == "mean" else 1)
    return call.reduce(near - (far - tau_plus * n * near) * share)
