"""Looking through an autograd graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes(roots: Iterable[Tensor], *, stop_at: Any = None) -> set[Any]:
    """The graph behind some tensors, down to and including one node."""
    seen, queue = set(), [root.grad_fn for root in roots]
    while queue:
        node = queue.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node is not stop_at:
                queue += [following for following, _ in node.next_functions]
    return seen


def leaves(graph: Iterable[Any]) -> set[Tensor]:
    """The tensors whose `grad` these nodes add to."""
    return {node.variable for node in graph if node.name() == "torch::autograd::AccumulateGrad"}
