"""Outputs that are one number for the whole batch, such as a logit scale.

The first micro-batch's stands for all. That is right only if the number and its gradient ignore the inputs. Such a
number comes from the same calls on the same parameters each time, so no tolerance here grows with lower precision.
"""

import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.utils import get_total_norm

from wcl_fast.caching import graphs

# Two compiled kernels may round one formula differently. Both are far below one step of half precision.
VALUE_TOLERANCE = 1e-6
GRADIENT_TOLERANCE = 1e-5

_UNCHECKED = (
    "is one number in half precision, so gradient caching cannot tell here whether it depends on the batch. "
    "If it does, its gradient is wrong. Compute it in float32, or return a value for each row and reduce in loss_fn"
)


_REMEDY = "Return a value for each row, and reduce them in loss_fn"


def misfit(parts: Sequence[Tensor]) -> str | None:
    """Why the first micro-batch's value cannot stand for all, if it cannot. This waits for the device."""
    if len(parts) == 1:
        return None
    values = torch.cat([part.reshape(1) for part in parts])
    if not values.is_floating_point() and values.dtype != torch.bool:  # equal micro-batches often have equal counts
        return f"is one number for the whole batch, and as an integer may count only one micro-batch. {_REMEDY}"
    if not values.isclose(values[0], rtol=VALUE_TOLERANCE, atol=0, equal_nan=True).all():
        return f"is one number for the whole batch, but differs from one micro-batch to another. {_REMEDY}"
    return None


class GradientComparison:
    """Compares a number's gradient in two micro-batches.

    A statistic of the batch, such as a mixture of experts' balance, can round to one value in all of them.
    """

    def __init__(self, name: str, stand_ins: Collection[Tensor], allowed: bool) -> None:
        self.name, self.stand_ins, self.allowed = name, stand_ins, allowed and bool(stand_ins)
        self.gradients: list[dict[Tensor, Tensor]] = []

    def add(self, number: Tensor) -> None:
        if len(self.gradients) == 2:
            return
        graph = graphs.nodes([number])
        # A compiled or a custom backward need not survive being run twice.
        if not self.allowed or any(isinstance(node, BackwardCFunction) for node in graph):
            if number.element_size() == 2 and any(leaf.numel() > 1 for leaf in graphs.leaves(graph)):
                warnings.warn(f"{self.name} {_UNCHECKED}", stacklevel=2)
            return
        sources = [leaf for leaf in graphs.leaves(graph) if leaf in self.stand_ins]
        found: Sequence[Tensor] = ()
        if sources:
            found = torch.autograd.grad(
                number, sources, torch.ones_like(number), retain_graph=True, materialize_grads=True
            )
        self.gradients.append(dict(zip(sources, found, strict=True)))

    def check(self) -> None:
        if len(self.gradients) < 2:
            return
        first, second = self.gradients
        if first.keys() != second.keys() or (first and _differ(first, second)):
            raise _error(self.name, "its gradient differs")


def _differ(first: dict[Tensor, Tensor], second: dict[Tensor, Tensor]) -> bool:
    size = get_total_norm([first[source].norm() for source in first])
    distance = get_total_norm([(first[source] - second[source]).norm() for source in first])
    return bool(distance > GRADIENT_TOLERANCE * size)


def _error(name: str, finding: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is one number for the whole batch, but {finding} from one micro-batch to another. "
        "Return a value for each row, and reduce them in loss_fn"
    )
