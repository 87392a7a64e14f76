"""Summing in float32 the half-precision gradients that no stand-in collects.

A half-precision sum loses a little with every micro-batch. A stand-in's is float32 already, but FSDP's parameters and
tensors that an encoder reaches through a list or a closure get their gradients directly.
"""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from wcl_fast.caching import graphs

HALF_PRECISION = (torch.float16, torch.bfloat16)


class DirectSums:
    """Empties each `grad` into a float32 total after every micro-batch, and adds the total back at the end.

    All of this is in place, because FSDP and DDP keep references to a gradient and views of it.
    """

    def __init__(self, sharded: Iterable[Tensor], stand_ins: Collection[Tensor]) -> None:
        self.tensors = set(sharded)
        self.known = self.tensors | set(stand_ins)
        self.totals: dict[Tensor, Tensor] = {}
        self.searching = True

    def search(self, roots: Sequence[Tensor]) -> None:
        """Find other such tensors in a micro-batch's graph. That takes time, so it stops at a graph that has none."""
        if self.searching:
            leaves = graphs.leaves(graphs.nodes(roots))
            found = {leaf for leaf in leaves if leaf.dtype in HALF_PRECISION and leaf not in self.known}
            self.tensors |= found
            self.searching = bool(found)

    def collect(self) -> None:
        for tensor in self.tensors:
            gradient = tensor.grad
            if gradient is None or gradient.dtype not in HALF_PRECISION:
                continue
            if tensor in self.totals:
                self.totals[tensor] += gradient.float() if gradient.is_sparse else gradient
            else:
                self.totals[tensor] = gradient.float()
            gradient.zero_()

    def give_back(self) -> None:
        while self.totals:
            tensor, total = self.totals.popitem()
            if tensor.grad is None:
                tensor.grad = total.to(tensor.dtype)
            else:
                tensor.grad.add_(total.to(tensor.grad.dtype))
