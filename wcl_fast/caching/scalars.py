"""Outputs that are one number for the whole batch, such as a logit scale.

The first micro-batch's stands for all. That is right only if the number and its gradient ignore the inputs. Such a
number comes from the same calls on the same parameters each time, so no tolerance here grows with lower precision.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from wcl_fast.caching import graphs

# Two compiled kernels may round one formula differently. Both are far below one step of half precision.
VALUE_TOLERANCE = 1e-6
GRADIENT_TOLERANCE = 1e-5

REMEDY = "Return a value for each row, and reduce them in loss_fn"


def are_equal(parts: Sequence[Tensor]) -> bool:
    """This waits for the device."""
    values = torch.cat([part.reshape(1) for part in parts])
    return bool(values.isclose(values[0], rtol=VALUE_TOLERANCE, atol=0, equal_nan=True).all())


def is_whole(number: Tensor) -> bool:
    """Whether it could be a count. A count of 0 is right for any batch."""
    value = number.item()
    return not isinstance(value, bool | complex) and value != 0 and float(value).is_integer()


class GradientComparison:
    """Compares the gradients that a pass's numbers give in its first two micro-batches.

    A statistic of the batch, such as a mixture of experts' balance, can round to one value in all of them.
    `gradients` holds the loss's gradient of each number, by its path.
    """

    def __init__(self, name: str, gradients: Mapping[str, Tensor], stand_ins: Collection[Tensor]) -> None:
        self.name, self.gradients, self.stand_ins = name, gradients, stand_ins
        self.digests: dict[int, dict[Tensor, Tensor]] = {}  # by micro-batch, and then by the tensor that is trained

    def missing(self) -> list[int]:
        return [number for number in (0, 1) if self.gradients and number not in self.digests]

    def add_if_graph_survives(self, number: int, run: Mapping[str, Tensor]) -> None:
        """The cheap way, which leaves the graph to the replay. A compiled or a custom backward need not run twice."""
        if number not in self.missing():
            return
        roots, shares = self._roots(run)
        graph = graphs.nodes(roots)
        sources = [*graphs.leaves(graph), *(root for root in roots if root.is_leaf)]
        if any(isinstance(node, BackwardCFunction) for node in graph) or any(x not in self.stand_ins for x in sources):
            return
        found = torch.autograd.grad(roots, sources, shares, retain_graph=True, materialize_grads=True) if roots else ()
        self.digests[number] = dict(zip(sources, map(_digest, found), strict=True))

    def add_by_backward(self, number: int, run: Mapping[str, Tensor], sharded: Iterable[Tensor]) -> None:
        """The general way, which takes a run of its own. It adds only zeros to any `grad`."""
        roots, shares = self._roots(run)
        digests = self.digests[number] = {}

        def intercept(source: Tensor, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            digests[source] = digests.get(source, 0) + _digest(gradient)
            return torch.zeros_like(gradient)

        # The graph does not show what lies inside a reentrant checkpoint.
        sources = {*graphs.leaves(graphs.nodes(roots)), *(x for x in roots if x.is_leaf), *self.stand_ins, *sharded}
        with ExitStack() as stack:
            for source in sources:
                if source.requires_grad:
                    stack.enter_context(source.register_hook(partial(intercept, source)))
            torch.autograd.backward(roots, shares)

    def _roots(self, run: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        paths = [path for path in self.gradients if run[path].requires_grad]
        return [run[path] for path in paths], [self.gradients[path] for path in paths]

    def check(self) -> None:
        sources = {source for digests in self.digests.values() for source in digests}
        if not sources:
            return
        device = next(iter(self.gradients.values())).device
        zero = torch.zeros(2, device=device)
        first, second = (
            torch.stack([self.digests[number].get(source, zero).to(device) for source in sources]) for number in (0, 1)
        )
        if (first - second).norm() > GRADIENT_TOLERANCE * first.norm():
            raise RuntimeError(
                f"{self.name} is one number for the whole batch, but its gradient differs from one micro-batch to "
                f"another. {REMEDY}"
            )


def _digest(gradient: Tensor) -> Tensor:
    """Its length, and its product with an irregular vector. A copy of it could be as large as the unsharded model."""
    local = getattr(gradient, "_local_tensor", gradient)  # a DTensor's
    values = local.to_dense().flatten().float()
    irregular = torch.arange(len(values), dtype=torch.float32, device=values.device).cos_()
    return torch.stack([values.norm(), values @ irregular])
