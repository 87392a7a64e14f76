"""The loss of WCL's biased encoder. `wcl_kernels.losses.bias_amplifying` has its closed form."""

from typing import Any, Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import autograd, custom_ops
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.call import Call
from wcl_fast._call.keywords import Common
from wcl_fast._call.validation import input_names
from wcl_kernels.lengths import unit_rows
from wcl_kernels.losses import bias_amplifying as maths
from wcl_kernels.problem import Inputs

NAMES = input_names(first="b1", second="b2")


def bias_amplifying_loss(
    b1: Tensor,
    b2: Tensor,
    *,
    tau_plus: float = 0.1,
    negatives: str = "sum",
    mask: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """The triplet loss that trains WCL's biased encoder (Jang and Wang 2023).

    With d = 2 − 2·cos it is d_i+ − Σ_j (d_ij − τ⁺·d_i+) / (1 − τ⁺). It takes O(B·D) time.

    Args:
        b1, b2: [B, D], the biased encoder's embeddings of two views.
        tau_plus: τ⁺, the expected share of false negatives, in [0, 1).
        negatives: "sum", or "mean" to divide the sum by the number of negatives.
        mask: [B]: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [2B] losses, those of `b1` first.

    Example:
        >>> b = torch.eye(4)
        >>> wcl_fast.bias_amplifying_loss(b, b, tau_plus=0.0, negatives="mean")
        tensor(-2.)
    """
    options = {"tau_plus": tau_plus, "negatives": negatives}
    call = checked_call("bias_amplifying_loss", NAMES, Inputs(b1, b2, mask=mask), options, common)
    if call.backend == "reference":
        return call.reduce(call.dense(reference.bias_amplifying, call.options["tau_plus"], negatives))
    assert call.inputs.second is not None
    b1, b2 = call.inputs.first, call.inputs.second  # in the dtypes that the ranks agreed on
    # A compiler fuses the closed form by itself, and only that has higher and forward-mode derivatives.
    if call.backend == "torch" or autograd.is_traced(call.inputs) or autograd.is_transformed():
        return call.reduce(_closed_form(call, b1, b2))
    if call.samples is None:
        return _Kernels.apply(call, call.kind.reduction, b1, b2)
    return call.reduce(_Kernels.apply(call, "none", b1, b2).view(2, len(b1)))


def _closed_form(call: Call, b1: Tensor, b2: Tensor) -> Tensor:
    """This rank's losses as [2, rows]."""
    mask, b = call.inputs.mask, unit_rows(torch.stack([call.widened(b1), call.widened(b2)]))
    zero = (b.detach().square().sum(-1) == 0).to(call.kind.dtype)
    rows = b.new_full((), 2 * call.batch) if mask is None else 2 * call.total(mask.sum()).to(call.kind.dtype)
    near = (b[0] - b[1]).square().sum(-1) + zero.sum(0)
    spread = call.masked((b - call.total(b.sum((0, 1))) / rows.clamp_min(1)).square().sum(-1) + zero)
    weights = maths.weights(rows, call.options["tau_plus"], float(call.options["negatives"] == "mean"))
    return call.masked(maths.loss(near, spread, zero, rows, call.total(spread.sum()), weights))


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, reduction: str, b1: Tensor, b2: Tensor) -> Tensor:
        from wcl_kernels.gpu import bias_amplifying as kernels

        ctx.call, ctx.plan = call, kernels.plan_for(b1, b2, call.inputs.mask, reduction)
        ctx.numbers = kernels.Numbers(call.options["tau_plus"], float(call.options["negatives"] == "mean"))
        loss, sums, spreads = ctx.plan.forward(call.inputs, ctx.numbers, call.total)
        ctx.save_for_backward(b1, b2, call.inputs.mask, sums, spreads)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        b1, b2, *_ = saved = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        if not (create_graph or custom_ops.is_batched(upstream)):
            return None, None, *ctx.plan.backward(saved, ctx.numbers, upstream, ctx.call.total)
        with torch.enable_grad():
            views = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (b1, b2)]
            losses = _closed_form(ctx.call, *views)
            result = losses.flatten() if upstream.dim() else ctx.call.reduce(losses)
        return None, None, *torch.autograd.grad(result, views, upstream, create_graph=create_graph)
