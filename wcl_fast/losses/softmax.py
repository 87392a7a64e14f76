"""The two-view softmax family: ℓ_i = log(1 + G_i / p_i).

`z1` and `z2` are [B, D] views of the same samples. Each of the 2B anchors has its other view as
its positive, p_i = exp(cos/t), and the other N = 2B − 2 rows as negatives, e_ij = exp(cos/t).
"""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call.arguments import Guide, checked_call
from wcl_fast._call.call import Logits
from wcl_fast._call.keywords import Common, exact_by_default
from wcl_fast._call.validation import input_names
from wcl_fast.reference import PairWeight
from wcl_kernels.losses import hcl, softmax, wcl
from wcl_kernels.problem import TWO_VIEWS, Inputs, Scalar

VIEWS = input_names(first="z1", second="z2")
WCL_INPUTS = input_names(first="z1", second="z2", guide_first="b1", guide_second="b2")


def wcl_loss(
    z1: Tensor,
    z2: Tensor,
    b1: Tensor,
    b2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    difficulty: str = "similarity",
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """The weighted contrastive loss (WCL; Jang and Wang 2023): G_i = debias(Σ_j w_ij · e_ij).

    w_ij = 1 + u_ij / (u_ij + v_ij + 1e-6), where u_i and v_i are the anchor's L2-normalised rows of
    difficulty scores under the main encoder and under the bias-amplifying one. No gradient flows through w.

    Args:
        z1, z2: [B, D], the main encoder's embeddings of two views.
        b1, b2: [B, D_b], the bias-amplifying encoder's. They get no gradient.
        temperature: t, a number or a tensor with one element, which may be learnt.
        tau_plus: τ⁺, the expected share of false negatives: see `debiased_loss`.
        difficulty: The score is exp(cos/t) for "similarity", and 2 − 2·cos for "distance".
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z1, z2, b1, b2 = torch.randn(4, 256, 128)
        >>> wcl_fast.wcl_loss(z1, z2, b1, b2, temperature=0.2, reduction="none").shape
        torch.Size([512])
    """
    inputs = Inputs(z1, z2, guide_first=b1, guide_second=b2, mask=mask, ids=ids, weights=candidate_weight)
    options = {"temperature": temperature, "tau_plus": tau_plus, "difficulty": difficulty}
    by_distance = isinstance(difficulty, str) and difficulty == "distance"  # 2 − 2·cos cancels near a collapse
    call = checked_call("wcl_loss", WCL_INPUTS, inputs, options, exact_by_default(common) if by_distance else common)
    t, tau_plus = call.options["temperature"], call.options["tau_plus"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.wcl, call.number(t), tau_plus, difficulty))
    maths = wcl.BY_DISTANCE if by_distance else wcl.BY_SIMILARITY
    return call.fused(maths, TWO_VIEWS, Logits(t), softmax.DebiasedOptions(tau_plus, negative_weight=1.0))


def nt_xent_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    pair_weight: PairWeight = None,
    guide: Guide = None,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """NT-Xent (SimCLR; Chen et al. 2020, equation 1): G_i = Σ_j e_ij.

    Args:
        z1, z2: [B, D], the embeddings of two views.
        temperature: t, a number or a tensor with one element, which may be learnt.
        pair_weight: A function that gives each negative's e a weight: see `wcl_fast.op`.
        guide: Another encoder's embeddings of `(z1, z2)`, of any width, for `pair_weight` to read.
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z = torch.eye(4)
        >>> wcl_fast.nt_xent_loss(z, z, temperature=0.5)  # log(1 + 6/e²)
        tensor(0.5944)
    """
    inputs = Inputs(z1, z2, mask=mask, ids=ids, weights=candidate_weight)
    options = {"temperature": temperature}
    call = checked_call("nt_xent_loss", VIEWS, inputs, options, common, pair_weight=pair_weight, guide=guide)
    t = call.options["temperature"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.debiased, call.number(t), None, 1.0, pair_weight))
    return call.fused(softmax.SOFTMAX, TWO_VIEWS, Logits(t))


def debiased_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    negative_weight: float = 1.0,
    pair_weight: PairWeight = None,
    guide: Guide = None,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """The debiased contrastive loss (DCL; Chuang et al. 2020): G_i = debias(negative_weight · Σ_j e_ij).

    debias(S) = max((S − τ⁺·N·p_i) / (1 − τ⁺), N·exp(−1/t)).

    Args:
        z1, z2: [B, D], the embeddings of two views.
        temperature: t, a number or a tensor with one element, which may be learnt.
        tau_plus: τ⁺, the expected share of false negatives, in [0, 1).
        negative_weight: One weight for all negatives. 1.5 is the constant-weight control for WCL.
        pair_weight, guide: As in `nt_xent_loss`. The weights leave N as it is.
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z = torch.eye(4)
        >>> wcl_fast.debiased_loss(z, z, tau_plus=0.1)
        tensor(0.2115)
    """
    inputs = Inputs(z1, z2, mask=mask, ids=ids, weights=candidate_weight)
    options = {"temperature": temperature, "tau_plus": tau_plus, "negative_weight": negative_weight}
    call = checked_call("debiased_loss", VIEWS, inputs, options, common, pair_weight=pair_weight, guide=guide)
    t = call.options["temperature"]
    numbers = softmax.DebiasedOptions(call.options["tau_plus"], call.options["negative_weight"])
    if call.backend == "reference":
        return call.reduce(call.dense(reference.debiased, call.number(t), *numbers, pair_weight))
    return call.fused(softmax.DEBIASED, TWO_VIEWS, Logits(t), numbers)


def hard_negative_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    temperature: Scalar = 0.5,
    tau_plus: float = 0.1,
    beta: Scalar = 1.0,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
    candidate_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """The hard-negative loss (HCL; Robinson et al. 2020): G_i = debias(N · Σ_j e_ij^(1+β) / Σ_j e_ij^β).

    Args:
        z1, z2: [B, D], the embeddings of two views.
        temperature: t, a number or a tensor with one element, which may be learnt.
        tau_plus: τ⁺, the expected share of false negatives: see `debiased_loss`.
        beta: β ≥ 0, how much hard negatives gain. As a tensor it can follow a schedule under
            `torch.compile`. It gets no gradient.
        mask, ids, candidate_weight: [B] each: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `z1` first.

    Example:
        >>> z1, z2 = torch.randn(2, 256, 128)
        >>> bool(wcl_fast.hard_negative_loss(z1, z2, beta=1.0) > wcl_fast.debiased_loss(z1, z2))
        True
    """
    inputs = Inputs(z1, z2, mask=mask, ids=ids, weights=candidate_weight)
    options = {"temperature": temperature, "tau_plus": tau_plus, "beta": beta}
    call = checked_call("hard_negative_loss", VIEWS, inputs, options, common)
    t, tau_plus, beta = call.options["temperature"], call.options["tau_plus"], call.options["beta"]
    if call.backend == "reference":
        return call.reduce(call.dense(reference.hard_negative, call.number(t), tau_plus, call.number(beta, torch.ge)))
    if not isinstance(beta, Tensor) and beta == 0:  # the second sum is N, and needs no exponentials
        return call.fused(
            softmax.DEBIASED, TWO_VIEWS, Logits(t), softmax.DebiasedOptions(tau_plus, negative_weight=1.0)
        )
    return call.fused(hcl.HARD_NEGATIVE, TWO_VIEWS, Logits(t), hcl.HardOptions(tau_plus, beta))
