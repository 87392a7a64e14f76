"""One call of a loss: its checked inputs, its resolved options and its place among the ranks."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from wcl_fast import checks, distributed, options
from wcl_fast.checks import Scalar


class Call:
    """Checks `inputs` and resolves the common keywords.

    Inputs come in pairs of one shape with a common batch size. Only "negatives" may differ in rows.
    """

    def __init__(self, inputs: dict[str, Tensor], common: Mapping[str, Any], labels: Tensor | None = None) -> None:
        chosen = options.complete(common)
        self.first = next(iter(inputs))
        self.shards: dict[str, distributed.Shards] = {}
        if chosen["gather_distributed"] and distributed.spans_ranks(chosen["process_group"]):
            self.shards, dtypes = distributed.agree(inputs, lambda: _check(inputs, labels), chosen["process_group"])
            inputs = {name: x.to(dtypes[name]) for name, x in inputs.items()}
        else:
            _check(inputs, labels)
        self.inputs = inputs
        self.batch = self.rows(self.first)
        for name in inputs:
            checks.row_count(name, self.rows(name), least=0 if name == "negatives" else 1)
        double = any(x.dtype == torch.float64 for x in inputs.values())
        self.dtype = torch.float64 if double else torch.float32
        self.device = inputs[self.first].device
        self.reduction: str = chosen["reduction"]
        self.backend = options.resolve_backend(chosen["backend"], self.device, double)
        self.exact = options.is_exact(chosen["precision"], list(inputs.values()))

    def rows(self, name: str) -> int:
        """An input's number of rows over all ranks."""
        return self.shards[name].total if name in self.shards else self.inputs[name].shape[0]

    def scalar(self, name: str, value: Scalar, *, positive: bool = True) -> Scalar:
        """Check a temperature, scale or bias. A tensor that is wrongly not positive makes the loss NaN."""
        value = checks.scalar(name, value, positive=positive)
        if not isinstance(value, Tensor):
            return value
        if value.device != self.device and value.device.type != "cpu":
            raise ValueError(f"{name} must be on the CPU or on {self.device}, got {value.device}")
        value = value.reshape(()).to(self.device, self.dtype)
        return torch.where(value > 0, value, math.nan) if positive else value

    def everywhere(self, local: Tensor, name: str | None = None) -> Tensor:
        """Every rank's rows of a tensor that is spread like input `name`, with gradient."""
        shards = self.shards.get(name or self.first)
        return shards.gather_with_grad(local) if shards else local

    def own(self, whole: Tensor) -> Tensor:
        """This rank's part of the last dimension, which runs over the whole batch."""
        shards = self.shards.get(self.first)
        return whole.narrow(-1, shards.start, shards.count) if shards else whole

    def total(self, local: Tensor) -> Tensor:
        """The sum of a tensor over the ranks, with gradient."""
        return self.shards[self.first].sum(local) if self.shards else local

    def dense(self, formula: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Evaluate a reference formula on the whole batch. Returns this rank's losses as [views, rows]."""
        whole = [self.everywhere(x.to(self.dtype), name) for name, x in self.inputs.items()]
        with self.no_autocast():
            return self.own(formula(*whole, *arguments).view(-1, self.batch))

    def no_autocast(self) -> contextlib.AbstractContextManager[Any]:
        kind = self.device.type
        return contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)

    def reduce(self, losses: Tensor, anchors: Tensor | None = None) -> Tensor:
        """Apply `reduction` to this rank's [views, rows] losses. `anchors` replaces the mean's divisor.

        A rank's share is multiplied by the number of ranks, because DDP averages their gradients.
        """
        if self.reduction == "none":
            return losses.reshape(-1)
        if self.reduction == "mean" and anchors is None and not self.shards:
            return losses.mean()
        total = losses.sum() * len(self.shards[self.first].counts) if self.shards else losses.sum()
        if self.reduction == "sum":
            return total
        return total / (losses.shape[0] * self.batch if anchors is None else anchors)


def _check(inputs: Mapping[str, Tensor], labels: Tensor | None) -> None:
    checks.embeddings(inputs)
    names = list(inputs)
    for index in range(1, len(names)):
        name = names[index]
        if name != "negatives":
            checks.same_size(inputs, names[0], name, 0)
        if name == "negatives" or index % 2:
            checks.same_size(inputs, names[index - 1], name, 1)
    if names[0] == "embeddings":
        checks.labels(labels, inputs["embeddings"])
