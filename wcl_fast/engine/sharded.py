"""A reduction across ranks: each computes its own anchors, and the gradients of its own rows.

The forward pass gathers the embeddings. The backward pass gathers a few numbers per anchor, from
which a rank rebuilds what every other rank's loss owes to its rows. No gradient is ever sent.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wcl_fast.distributed import Shards
from wcl_fast.engine import ops
from wcl_fast.engine.job import Inputs, Spec
from wcl_fast.tracing import never_compiled


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, shards: Sequence[Shards], *tensors: Any) -> tuple[Tensor, Tensor]:
        whole = [spread.gather(x) for x, spread in zip(tensors, shards, strict=False)]
        own = [n for spread in (shards[0], shards[:2][-1]) for n in (spread.start, spread.count)]
        whole += tensors[len(whole) :]
        ctx.spec, ctx.shards = spec._replace(own=own), shards
        values, positive, saved = ops.forward_op(*whole, *ctx.spec)
        ctx.save_for_backward(saved, *whole, *tensors[:2])
        return values, positive

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, positive: Tensor) -> tuple[Tensor | None, ...]:
        saved, *inputs, x1, x2 = ctx.saved_tensors
        anchors, spec, needs = ctx.shards[0], ctx.spec, ctx.needs_input_grad[2:]
        step = 2 if spec.layout == "views" else 1
        anchors = Shards(anchors.group, anchors.rank, tuple(step * count for count in anchors.counts))
        vectors = anchors.gather(torch.cat([upstream, saved]).T).T.contiguous()
        upstream, saved = vectors[: len(upstream)], vectors[len(upstream) :]
        # Gathered copies have no history, so this link is what makes a second derivative raise its error.
        if torch.is_grad_enabled():
            positive = positive + sum(x[:0].sum() for x in (x1, x2) if x is not None)
        return None, None, *ops.gradients(upstream, positive, saved, needs, inputs, spec)


@never_compiled
def reduce_sharded(inputs: Inputs, spec: Spec, shards: Sequence[Shards]) -> tuple[Tensor, Tensor]:
    """`shards` says how each of the leading inputs is spread over the ranks."""
    return _Sharded.apply(spec, shards, *inputs)
