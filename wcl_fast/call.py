"""One call of a loss: its checked inputs, its resolved options and its place among the ranks."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast import agreement, autograd, checks, distributed, options
from wcl_fast.checks import EMBEDDINGS
from wcl_fast.distributed import Shards
from wcl_fast.pair_weight import NO_WEIGHT, trace
from wcl_fast.schedule import Job
from wcl_kernels.maths import Nothing, PairLoss, Record
from wcl_kernels.problem import Inputs, Layout, Numbers, Scalar, Spec, Trained

_NO_OPTIONS = Nothing()


def input_names(**names: str) -> Any:
    """What a loss's users call its `Inputs`."""
    return Inputs(**{"mask": "mask", "ids": "ids", "weights": "candidate_weight"} | names)  # type: ignore[arg-type]


class Call:
    """Checks the `inputs` that have `names`, the loss's `own_options` and the `common` keywords."""

    def __init__(
        self,
        loss: str,
        names: Any,
        inputs: Inputs,
        own_options: dict[str, Any],
        common: Mapping[str, Any],
        with_views: bool = False,
    ) -> None:
        chosen = options.complete(common)
        self.names, self.inputs, self.options, self.with_views = names, inputs, own_options, with_views
        self.reduction: str = chosen["reduction"]
        self.samples: Shards | None = None
        self.negatives: Shards | None = None
        self.covering: tuple[str, ...] = ()  # of the ids and the weights, those that go on over any rank's negatives
        if chosen["gather_distributed"] and distributed.spans_ranks(chosen["process_group"]):
            self._join_ranks(loss, chosen)
        else:
            self._check()

        self.batch = self.inputs.first.shape[0] if self.samples is None else self.samples.total
        checks.row_count(names.first, self.batch)
        if self.inputs.negatives is not None:
            rows = self.inputs.negatives.shape[0] if self.negatives is None else self.negatives.total
            checks.row_count(names.negatives, rows, least=0)
        embeddings = [x for field in EMBEDDINGS if (x := getattr(self.inputs, field)) is not None]
        double = any(x.dtype == torch.float64 for x in embeddings)
        self.dtype = torch.float64 if double else torch.float32
        self.device = self.inputs.first.device
        self.backend = options.resolve_backend(chosen["backend"], self.device, double)
        self.exact = options.is_exact(chosen["precision"], embeddings)
        if self.inputs.ids is not None or self.inputs.weights is not None:
            self._split_samples_from_negatives()

    def _check(self) -> None:
        checks.embeddings(self.names, self.inputs, self.with_views)
        checks.samples(self.names, self.inputs)
        device, checked = self.inputs.first.device, {}
        for name, given in self.options.items():
            value = checked[name] = checks.OPTIONS[name](name, given)
            if isinstance(value, Tensor) and value.device != device and not value.is_cpu:
                raise ValueError(f"{name} must be on the CPU or on {device}, got {value.device}")
        self.options, function = checked, checked.get("pair_weight")
        self.weight = NO_WEIGHT if function is None else trace(function, self.inputs.guide_first is not None)

    def _join_ranks(self, loss: str, chosen: Mapping[str, Any]) -> None:
        def check_and_describe() -> dict[str, Any]:
            self._check()
            compared = self.options | {name: chosen[name] for name in ("reduction", "backend", "precision")}
            compared["pair_weight"] = self.weight
            return agreement.describe(loss, self.names, self.inputs, compared)

        group = chosen["process_group"]
        if chosen["even_batches"]:
            self._check()
            world, negatives = dist.get_world_size(group), self.inputs.negatives
            rows = (self.inputs.first.shape[0],) * world
            negative_rows = (0 if negatives is None else negatives.shape[0],) * world
        else:
            agreed = agreement.agree(check_and_describe, self.names, self.inputs, group)
            rows, negative_rows, self.covering = agreed.rows, agreed.negative_rows, agreed.covering
            given = {field: x for field in EMBEDDINGS if (x := getattr(self.inputs, field)) is not None}
            self.inputs = self.inputs._replace(**{field: x.to(agreed.dtypes[field]) for field, x in given.items()})
        self.samples = distributed.shards_of(group, rows)
        if self.inputs.negatives is not None and (self.options["gather_negatives"] or self.inputs.negatives.dim() == 3):
            self.negatives = distributed.shards_of(group, negative_rows)

    def _split_samples_from_negatives(self) -> None:
        inputs, rows, changes = self.inputs, self.inputs.first.shape[0], {}
        for field, dtype in (("ids", torch.int64), ("weights", self.dtype)):
            if (x := getattr(inputs, field)) is not None:
                x = x.detach().to(dtype)
                changes[field] = x[:rows]
                if x.shape[0] > rows or field in self.covering:
                    changes[f"negative_{field}"] = x[rows:]
        self.inputs = inputs._replace(**changes)

    def scalar(self, name: str) -> Scalar:
        """An option as PyTorch code takes it. A tensor out of its range, which no check could read, becomes NaN."""
        value = self.options[name]
        if not isinstance(value, Tensor):
            return value
        value = value.reshape(()).to(self.device, self.dtype)
        return (
            value if name == "logit_bias" else torch.where(value >= 0 if name == "beta" else value > 0, value, math.nan)
        )

    def widened(self, x: Tensor) -> Tensor:
        """An embedding of this rank's samples in the dtype of the result, with zeros in place of its masked rows."""
        mask = self.inputs.mask
        return x.to(self.dtype) if mask is None else x.to(self.dtype).where(mask.view(-1, *[1] * (x.dim() - 1)), 0)

    def everywhere(self, local: Tensor) -> Tensor:
        """Every rank's entries of a tensor with one for each sample, with gradient."""
        return self.samples.gather_with_grad(local) if self.samples else local

    def total(self, local: Tensor) -> Tensor:
        """The sum of a tensor over the ranks, with gradient."""
        return self.samples.sum(local) if self.samples else local

    def _gathered(self, inputs: Inputs, gather: Callable[[Shards, Tensor], Tensor]) -> Inputs:
        def whole(field: str, x: Tensor | None) -> Tensor | None:
            shards = self.negatives if "negative" in field else self.samples
            return x if x is None or shards is None else gather(shards, x)

        return Inputs(*[whole(field, x) for field, x in zip(Inputs._fields, inputs, strict=True)])  # type: ignore[arg-type]

    def dense(self, formula: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Evaluate a reference formula on the whole batch. Returns this rank's losses as [views, rows]."""
        changes = {}
        for field in EMBEDDINGS:
            if (x := getattr(self.inputs, field)) is not None:
                x = x.detach() if field.startswith("guide") else x
                changes[field] = x.to(self.dtype) if "negatives" in field and x.dim() == 2 else self.widened(x)
        whole = self._gathered(self.inputs._replace(**changes), Shards.gather_with_grad)
        with self.no_autocast():
            losses = formula(whole, *arguments).view(-1, self.batch)
        return self.masked(losses.narrow(1, self.samples.start, self.samples.size) if self.samples else losses)

    def masked(self, losses: Tensor) -> Tensor:
        return losses if self.inputs.mask is None else losses.where(self.inputs.mask, 0)

    def no_autocast(self) -> contextlib.AbstractContextManager[Any]:
        kind = self.device.type
        return contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)

    def fused(self, loss: PairLoss, layout: Layout, loss_options: Record = _NO_OPTIONS) -> Tensor:
        """The reduced loss, from a fast back end."""
        if self.samples is None:
            return self._evaluate(loss, layout, loss_options, self.reduction)
        return self.reduce(self.per_anchor(loss, layout, loss_options))

    def per_anchor(self, loss: PairLoss, layout: Layout, loss_options: Record = _NO_OPTIONS) -> Tensor:
        """This rank's losses as [views, rows], from a fast back end."""
        losses = self._evaluate(loss, layout, loss_options, "none")
        return losses.view(layout.views * layout.directions, self.inputs.first.shape[0])

    def _evaluate(self, loss: PairLoss, layout: Layout, loss_options: Record, reduction: str) -> Tensor:
        own, inverted, device = self.inputs, "temperature" in self.options, self.device

        def placed(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) and value.device != device else value

        scale = placed(self.options["temperature"] if inverted else self.options.get("logit_scale", 1.0))
        bias = placed(self.options.get("logit_bias", 0.0))
        numbers = Numbers(scale, bias, loss.options(*[placed(value) for value in loss_options]), self.weight.constants)
        learnt = [value if isinstance(value, Tensor) else None for value in (scale, bias)]
        trained, grad_enabled = Trained(own.first, own.second, own.negatives, *learnt), torch.is_grad_enabled()
        wanted = Trained(*[grad_enabled and x is not None and x.requires_grad for x in trained])
        normalize = self.options.get("normalize", True)
        spec = Spec(loss.name, layout, self.backend, self.exact, reduction, normalize, inverted, self.weight.steps)
        whole = own if self.samples is None else self._gathered(own, Shards.gather)
        return autograd.evaluate(Job(spec, whole, numbers, wanted, self.samples, self.negatives), trained)

    def reduce(self, losses: Tensor, anchors: Tensor | None = None) -> Tensor:
        """Apply `reduction` to this rank's [views, rows] losses. `anchors` replaces the mean's divisor.

        A rank's share is multiplied by the number of ranks, because DDP averages their gradients.
        """
        if self.reduction == "none":
            return losses.reshape(-1)
        total = losses.sum() * len(self.samples.counts) if self.samples else losses.sum()
        if self.reduction == "sum":
            return total
        if anchors is None and self.inputs.mask is not None:
            anchors = losses.shape[0] * self.total(self.inputs.mask.sum())
        return total / (losses.shape[0] * self.batch if anchors is None else anchors.clamp_min(1))
