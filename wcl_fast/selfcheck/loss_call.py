"""A recorded call of a loss, which can be run again on copies of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast._call.call import Kind
from wcl_fast.caching.state import Autocast
from wcl_fast.selfcheck.accuracy import LEAST_SIZE
from wcl_kernels.gpu.host.launch import Launch
from wcl_kernels.instruments import watched

_NUMBERS = ("temperature", "logit_scale", "logit_bias", "beta")  # arguments that may be tensors of one element
_PER_CANDIDATE = ("ids", "candidate_weight", "sampling_probability")  # they may go on over the extra negatives
_RUN = 4  # of neighbouring rows, in a sample of a batch


class Result(NamedTuple):
    loss: Tensor  # the sum, if the call reduces nothing
    anchors: Tensor  # each one's loss
    gradients: dict[str, Tensor]  # by the name of the argument
    # Errors are relative to at least these. An error in a logarithm matters no more for its being near 0.
    least_loss: float = LEAST_SIZE
    least_anchor: float = LEAST_SIZE
    launches: Sequence[Launch] = ()  # of the forward and backward pass


@dataclass(frozen=True)
class LossCall:
    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    backend: str  # that "auto" came to
    may_round: bool  # its `precision` came to "fast"
    autocast: Autocast
    gathers: bool  # from other ranks, all of which must then make the same calls
    upstream: float = 1.0  # multiplies the loss in the backward pass
    counted: Tensor | None = None  # the only anchors that count, in a call that reduces nothing

    @staticmethod
    def of(function: Callable[..., Tensor], arguments: dict[str, Any], kind: Kind) -> "LossCall":
        """With copies of the tensors, which have no history and which nobody else can change."""
        grad_enabled, device = torch.is_grad_enabled(), next(iter(arguments.values())).device
        if device.type == "meta":
            raise ValueError("the embeddings must hold values, got tensors on the meta device")
        with torch.inference_mode(False):
            copies = _mapped(
                arguments, lambda _, x: x.detach().clone().requires_grad_(grad_enabled and x.requires_grad)
            )
        gathers = kind.spread.samples is not None
        return LossCall(function, copies, kind.backend, kind.may_round(device), Autocast({device}), gathers)

    @property
    def first(self) -> Tensor:
        return next(iter(self.arguments.values()))

    @property
    def sums_only(self) -> bool:
        return self.function.__name__ == "logsumexp"

    @property
    def temperature(self) -> float:
        """The one that sets the errors. A loss without any has cosines for logits."""
        numbers = {
            name: x.item() if isinstance(x, Tensor) else x
            for name in _NUMBERS
            if (x := self.arguments.get(name)) is not None
        }
        temperature = numbers.get("temperature", 1.0) / (numbers.get("logit_scale") or 1.0)
        return round(temperature / (1 + numbers.get("beta", 0.0)), 6)

    def with_arguments(self, **changes: Any) -> "LossCall":
        return replace(self, arguments=self.arguments | changes)

    def with_embeddings(self, change: Callable[[Tensor], Tensor]) -> "LossCall":
        def changed(name: str, x: Tensor) -> Tensor:
            return change(x.detach()).requires_grad_(x.requires_grad) if _is_embedding(name, x) else x

        return replace(self, arguments=_mapped(self.arguments, changed))

    def in_float64(self, backend: str = "torch") -> "LossCall":
        device = torch.device("cpu") if self.first.is_mps else self.first.device  # Apple's GPUs have no float64

        def widened(name: str, x: Tensor) -> Tensor:
            moved = x.detach().to(device)
            return moved.double().requires_grad_(x.requires_grad) if x.is_floating_point() else moved

        arguments = _mapped(self.arguments, widened) | {"backend": backend, "precision": "exact"}
        return replace(self, arguments=arguments, backend=backend, may_round=False)

    def over(self, anchors: Tensor) -> "LossCall":
        return replace(self.with_arguments(reduction="none"), counted=anchors)

    def sampled(self, count: int) -> "LossCall":
        """On this rank alone, with at most `count` samples from all over the batch, and about as many candidates."""
        given, rows = self.arguments, _telling_rows(self.arguments, count)
        batch, candidates = len(self.first), len(given.get("candidates", ()))
        columns, named = _spread(candidates, count, rows.device), given.get("target", given.get("positive"))
        if named is not None:  # the candidates that these rows name must stay
            named = named.long()[rows]
            counts = named != given.get("ignore_index", -1)
            columns = torch.cat([columns, named[counts]]).unique()
            named = torch.searchsorted(columns, named).where(counts, named)
        elif candidates == batch:
            columns = rows

        def cut(name: str, x: Tensor) -> Tensor:
            if name in _NUMBERS or not x.dim():
                return x
            if name in ("positive", "target") and named is not None:
                return named
            if "candidates" in given and name.startswith(("candidate", "guide[1]", "teacher[1]")):
                return x.detach()[columns].requires_grad_(x.requires_grad)
            if name in _PER_CANDIDATE:
                return torch.cat([x[rows], x[batch:][_spread(len(x) - batch, count, x.device)]])
            chosen = rows if len(x) == batch else _spread(len(x), count, x.device)
            return x.detach()[chosen].requires_grad_(x.requires_grad)

        alone = _mapped(given, cut) | {"gather_distributed": False, "process_group": None}
        return replace(self, arguments=alone, gathers=False)

    def largest(self, value: float) -> float:
        """Over the ranks of the call, so that all take the same next step."""
        if not self.gathers:
            return value
        shared = torch.tensor(float(value), device=self.first.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.arguments.get("process_group"))
        return shared.item()

    def _forward(self, **changes: Any) -> Tensor:
        with self.autocast.resumed():
            value = self.function(**self.arguments | changes)
        return value.masked_fill(value.isneginf(), 0) if self.sums_only and value.dim() else value  # empty sums

    def step(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The call as it stands, and its backward pass if it has one."""
        value = self._forward()
        if not value.requires_grad:
            return value, {}
        trained = {name: x for name, x in self.arguments.items() if isinstance(x, Tensor) and x.requires_grad}
        found = torch.autograd.grad(value, list(trained.values()), self._upstream(value), allow_unused=True)
        return value.detach(), {name: x for name, x in zip(trained, found, strict=True) if x is not None}

    def _upstream(self, value: Tensor) -> Tensor:
        """Uneven over the anchors, so that mixing them up shows. Powers of two are the same in every dtype."""
        if not value.dim():
            return torch.full_like(value, self.upstream)
        weights = torch.exp2(-(torch.arange(len(value), device=value.device) % 3).to(value.dtype)) * self.upstream
        return weights if self.counted is None else weights * self.counted.to(value.device)

    def _wanting_gradient(self, name: str, x: Tensor) -> Tensor:
        if not _is_embedding(name, x):
            return x.detach()
        is_refused = self.sums_only and not self.may_round and x.element_size() == 2
        return (x.float() if is_refused else x).detach().requires_grad_()

    def result(self) -> Result:
        """A call that needs no gradient is run again with one for its embeddings."""
        with watched() as launches:
            value, gradients = self.step()
            if not gradients:
                _, gradients = replace(self, arguments=_mapped(self.arguments, self._wanting_gradient)).step()
        if value.dim():
            anchors = value if self.counted is None else value[self.counted.to(value.device)]
            value = anchors.sum()
        else:
            with torch.no_grad():
                anchors = self._forward(reduction="none")
        count = max(1, len(anchors))
        added = 1 if self.arguments.get("reduction", "mean") == "mean" else count
        if self.sums_only:
            return Result(value, anchors, gradients, least_loss=added, least_anchor=1.0, launches=launches)
        # Losses of both signs can cancel in their sum, and their errors do not.
        cancelled = float(anchors.clamp_max(0).abs().sum()) * added / count
        return Result(value, anchors, gradients, least_loss=max(cancelled, LEAST_SIZE), launches=launches)


def _spread(total: int, count: int, device: torch.device) -> Tensor:
    """At most `count` indices below `total`, in evenly spaced runs of neighbours."""
    steps = torch.arange(min(total, count), device=device)
    return steps + steps // _RUN * (max(0, total - count) // max(1, (count - 1) // _RUN))


def _telling_rows(arguments: dict[str, Any], count: int) -> Tensor:
    """Rows of which some share a label or an id and others do not, in any order of the batch. Few are padding."""
    first = next(iter(arguments.values()))
    order, counted = torch.arange(len(first), device=first.device), torch.ones(len(first), device=first.device) > 0
    for name, x in arguments.items():
        if name in ("labels", "ids", "anchor_ids") and x is not None:
            order = x[: len(first)].long().argsort(stable=True)
        elif name in ("mask", "target") and x is not None:
            counted = x if name == "mask" else x != arguments["ignore_index"]
    kept, padding = order[counted[order]], order[~counted[order]]
    kept = kept[_spread(len(kept), count - min(len(padding), _RUN), first.device)]
    return torch.cat([kept, padding[: count - len(kept)]]).sort().values


def _is_embedding(name: str, x: Tensor) -> bool:
    return x.dim() > 1 and x.is_floating_point() and name not in _NUMBERS


def _mapped(arguments: dict[str, Any], change: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    def mapped(name: str, value: Any) -> Any:
        if name in ("guide", "values", "teacher") and value is not None:
            return [change(f"{name}[{n}]", x) for n, x in enumerate(value)]
        return change(name, value) if isinstance(value, Tensor) else value

    return {name: mapped(name, value) for name, value in arguments.items()}
