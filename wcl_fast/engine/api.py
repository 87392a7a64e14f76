"""What the loss formulas call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import ops
from wcl_fast.engine.job import Inputs, Spec, is_bounded
from wcl_fast.engine.rows import unit_rows
from wcl_fast.engine.sharded import reduce_sharded


def _refuse_tangents(inputs: Inputs) -> None:
    """An operator with no forward-mode rule would drop them, and give a derivative of zero."""
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise RuntimeError('the fast back ends have no forward-mode derivative; use backend="reference"')


def reduce_pairs(
    call: Call,
    reduction: str,
    layout: str,
    *,
    scale: Scalar = 1.0,
    parameter: float = 0.0,
    bias: Tensor | None = None,
    labels: Tensor | None = None,
    names: Sequence[str] = (),
) -> tuple[Tensor, Tensor]:
    """Reduce the logits `scale · cos` of each of this rank's anchors over its negatives.

    `reduction` is a key of `reductions.REDUCTIONS`, and `layout` is one of those in `job`. `names`
    picks the inputs, if not the call's own in order. Returns the values as [values · directions,
    anchors] and each anchor's positive logit, which never passes through half precision.
    """
    names = names or [name for name in call.inputs if name != "negatives"]
    embeddings: list[Any] = [call.inputs[name] for name in names]
    for n in range(0, len(embeddings), 2):
        pair = embeddings[n : n + 2]
        if pair[0].dtype != pair[-1].dtype or call.dtype == torch.float64:
            embeddings[n : n + 2] = [x.to(call.dtype) for x in pair]
    x1, x2, b1, b2 = embeddings + [None] * (4 - len(embeddings))
    inputs = Inputs(x1, x2, b1, b2, scale if isinstance(scale, Tensor) else None, bias, labels)
    number = 1.0 if isinstance(scale, Tensor) else scale
    bounded = is_bounded(reduction, scale, parameter)
    spec = Spec(reduction, layout, call.backend, call.exact, bounded, number, parameter, [])
    if not torch.compiler.is_compiling():
        _refuse_tangents(inputs)
    if all(name in call.shards for name in names):
        return reduce_sharded(inputs, spec, [call.shards[name] for name in names])
    if call.shards and len(x1) == 0:  # a queue that each rank keeps, on a rank with no queries
        nothing = x1.sum(1, dtype=call.dtype) + x2[:0].sum()
        return nothing[None], nothing
    values, positive, _ = ops.forward_op(*inputs, *spec)
    return values, positive


def semi_hard_cosines(call: Call) -> tuple[Tensor, Tensor]:
    """Each anchor's cosine to its semi-hard negative, and to its positive. Only the choice needs a sweep."""
    with torch.no_grad():
        index = reduce_pairs(call, "semi_hard", "views")[0][0].long()
    pairs = unit_rows(torch.stack([x.to(call.dtype) for x in call.inputs.values()], 1))
    anchors, candidates = pairs.flatten(0, 1), call.everywhere(pairs).flatten(0, 1)
    negative = (anchors * ops.take_rows(candidates, index)).sum(1)
    positive = (pairs[:, 0] * pairs[:, 1]).sum(1, keepdim=True).expand(-1, 2).flatten()
    return negative + 0 * candidates.detach().sum(), positive  # no choice made beside a NaN can be trusted
