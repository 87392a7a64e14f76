"""What the loss formulas call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wcl_fast.call import Call
from wcl_fast.checks import Scalar
from wcl_fast.engine import ops
from wcl_fast.engine.job import Inputs, Spec, is_bounded
from wcl_fast.engine.rows import unit_rows
from wcl_fast.engine.sharded import reduce_sharded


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
    if call.shards:
        return reduce_sharded(inputs, spec, [call.shards.get(name) for name in names])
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
