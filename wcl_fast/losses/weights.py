"""Reading WCL's weights for chosen anchors."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call
from wcl_fast.losses.softmax import WCL_INPUTS
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs, Scalar


@torch.no_grad()
def wcl_weights(
    z1: Tensor,
    z2: Tensor,
    b1: Tensor,
    b2: Tensor,
    anchors: Tensor | Sequence[int],
    *,
    temperature: Scalar = 0.5,
    difficulty: str = "similarity",
) -> Tensor:
    """The weights that `wcl_loss` gives to the negatives of `anchors`, as a [len(anchors), 2B] tensor.

    Anchors and columns index the stacked views: rows 0 to B − 1 are `z1`, the rest `z2`. Weights lie
    between 1 and 2, and are 0 at the anchor itself and at its positive. Memory is a few times the result's.

    Args:
        z1, z2, b1, b2, temperature, difficulty: As in `wcl_loss`.
        anchors: Row indices, from 0 to 2B − 1.

    Example:
        >>> z = torch.eye(2)
        >>> wcl_fast.wcl_weights(z, z, z, z, anchors=[0])
        tensor([[0.0000, 1.5000, 0.0000, 1.5000]])
    """
    inputs = Inputs(z1, z2, guide_first=b1, guide_second=b2)
    options = {"temperature": temperature, "difficulty": difficulty}
    call = checked_call("wcl_weights", WCL_INPUTS, inputs, options, {"backend": "torch"})
    t = call.number(call.options["temperature"])
    index = _anchor_index(anchors, 2 * call.batch).to(z1.device)
    excluded = torch.stack([index, (index + call.batch) % (2 * call.batch)], 1)

    def scores(first: Tensor, second: Tensor) -> Tensor:
        z = unit_rows(torch.cat([first.to(call.kind.dtype), second.to(call.kind.dtype)]))
        cos = z[index] @ z.T
        if difficulty == "distance":
            return F.normalize(cos.mul_(-2).add_(2).clamp_min_(0).scatter_(1, excluded, 0), dim=1)
        return F.normalize(cos.div_(t).scatter_(1, excluded, -math.inf).softmax(1), dim=1)

    with call.no_autocast():
        u, v = scores(z1, z2), scores(b1, b2)
    return u.div_(v.add_(u).add_(1e-6)).add_(1).scatter_(1, excluded, 0)


def _anchor_index(anchors: Tensor | Sequence[int], rows: int) -> Tensor:
    try:
        index = torch.as_tensor(anchors)
    except (TypeError, ValueError, RuntimeError) as error:
        got = validation.shown(anchors)
        raise TypeError(f"anchors must be a sequence of integer row indices, got {got}") from error
    if index.dim() != 1:
        raise ValueError(f"anchors must be 1-D, got shape {tuple(index.shape)}")
    if len(index) and (index.is_floating_point() or index.is_complex() or index.dtype == torch.bool):
        raise TypeError(f"anchors must be integer row indices, got {index.dtype}")
    outside = index[(index < 0) | (index >= rows)]
    if len(outside):
        raise ValueError(f"anchors must be from 0 to {rows - 1}, got {outside[0].item()}")
    return index.long()
