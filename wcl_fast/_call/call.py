"""A checked call of a loss, and its two ways on: to a fast back end, or to the dense reference."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import autograd, keywords
from wcl_fast._call.distributed import Shards, Spread
from wcl_fast._call.pair_weight import Weight
from wcl_kernels.maths import Nothing, PairLoss, Record
from wcl_kernels.problem import Inputs, Layout, Numbers, PerInput, Request, Scalar, Shapes

NO_OPTIONS = Nothing()
# Up to this width the kernels keep a gradient on chip. Sending it to other ranks then costs more than a second sweep.
TWO_RECTANGLES_UP_TO = 128


class Kind(NamedTuple):
    """What is settled once for all calls with the same keywords, shapes and dtypes."""

    backend: str
    precision: str  # still "auto" if it depends on autocast and TF32
    reduction: str
    workspace: int | None
    dtype: torch.dtype  # of the result
    spread: Spread
    has_inference_tensors: bool
    shapes: Shapes | None  # None where they are worked out for each call

    def may_round(self, device: torch.device) -> bool:
        """Whether the precision comes to "fast" just now."""
        return self.precision == "fast" or (self.precision == "auto" and keywords.may_round(device))


class Logits(NamedTuple):
    """How a loss makes a pair's logit: cos / temperature, or else scale · cos + bias."""

    temperature: Scalar | None = None
    scale: Scalar = 1.0
    bias: Scalar = 0.0
    normalize: bool = True  # False takes dot products in place of cosines


class Call(NamedTuple):
    inputs: Inputs  # this rank's
    options: dict[str, Any]
    weight: Weight
    kind: Kind

    @property
    def backend(self) -> str:
        return self.kind.backend

    @property
    def samples(self) -> Shards | None:
        return self.kind.spread.samples

    @property
    def batch(self) -> int:
        """Over all ranks."""
        return self.inputs.first.shape[0] if self.samples is None else self.samples.total

    def with_inputs(self, inputs: Inputs, spread: Spread) -> "Call":
        """The same call on other rows."""
        return Call(inputs, self.options, self.weight, self.kind._replace(spread=spread, shapes=None))

    def fused(self, loss: PairLoss, layout: Layout, logits: Logits, loss_options: Record = NO_OPTIONS) -> Tensor:
        """The reduced loss, from a fast back end."""
        if self.kind.spread.samples is None:
            return self._evaluate(loss, layout, logits, loss_options, self.kind.reduction)
        if self.kind.reduction != "none" and layout.directions == 1 and self._has_one_rectangle(layout):
            return self.reduce(self._evaluate(loss, layout, logits, loss_options, "sum").view(1, 1))
        return self.reduce(self.per_anchor(loss, layout, logits, loss_options))

    def per_anchor(self, loss: PairLoss, layout: Layout, logits: Logits, loss_options: Record = NO_OPTIONS) -> Tensor:
        """This rank's losses as [views, rows], from a fast back end."""
        losses = self._evaluate(loss, layout, logits, loss_options, "none")
        return losses.view(layout.views * layout.directions, self.inputs.first.shape[0])

    def _has_one_rectangle(self, layout: Layout) -> bool:
        """Whether a rank sweeps only its own anchors against all candidates, whose gradients it sends home."""
        if self.kind.spread.samples is None or layout.symmetric:
            return False
        first, *candidates = self.inputs.main()
        has_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in candidates)
        return self.backend == "torch" or not has_gradient or bool(first.shape[1] > TWO_RECTANGLES_UP_TO)

    def _evaluate(self, loss: PairLoss, layout: Layout, logits: Logits, loss_options: Record, reduction: str) -> Tensor:
        own, kind, inverted = self.inputs, self.kind, logits.temperature is not None
        scale = logits.scale if logits.temperature is None else logits.temperature
        learnt_scale, learnt_bias = [value if isinstance(value, Tensor) else None for value in (scale, logits.bias)]
        trained = PerInput(own.first, own.second, own.negatives, learnt_scale, learnt_bias, own.candidate_bias)
        grad_enabled = torch.is_grad_enabled()
        wanted = PerInput(*[grad_enabled and x is not None and x.requires_grad for x in trained])
        exact = not kind.may_round(own.first.device)
        steps, constants = self.weight
        request = Request(
            loss=loss.name,
            layout=layout,
            backend=kind.backend,
            exact=exact,
            reduction=reduction,
            normalize=logits.normalize,
            inverted=inverted,
            steps=steps,
            wanted=wanted,
            workspace=kind.workspace,
            one_rectangle=self._has_one_rectangle(layout),
        )
        whole = own if kind.spread.samples is None else kind.spread.gathered(own, anchors=not request.one_rectangle)
        numbers = Numbers(scale, logits.bias, loss_options, constants)
        return autograd.evaluate(request, whole, numbers, trained, kind.spread, kind.shapes)

    def dense(self, formula: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Evaluate a reference formula on the whole batch. Returns this rank's losses as [views, rows]."""

        def ready(first: Any, second: Any, negatives: Any) -> list[Any]:
            if negatives is not None:  # shared ones belong to no sample, so no mask applies
                negatives = negatives.to(self.kind.dtype) if negatives.dim() == 2 else self.own_negatives(negatives)
            return [*[x if x is None else self.widened(x) for x in (first, second)], negatives]

        guides = [x if x is None else x.detach() for x in self.inputs.guides()]
        own = self.inputs.with_embeddings(ready(*self.inputs.main()), ready(*guides))
        whole = self.kind.spread.gathered(own, Shards.gather_with_grad)
        if keywords.rounds_float32_products(own.first.device.type):  # as it would in autograd's backward pass too
            floats = {name: x for name, x in whole._asdict().items() if x is not None and x.is_floating_point()}
            whole = whole._replace(**{name: x.double() for name, x in floats.items()})
        with self.no_autocast():
            losses = formula(whole, *arguments).to(self.kind.dtype).view(-1 if self.batch else 1, self.batch)
        return self.masked(losses.narrow(1, self.samples.start, self.samples.size) if self.samples else losses)

    def reduce(self, losses: Tensor, anchors: Tensor | None = None) -> Tensor:
        """Apply `reduction` to this rank's [views, rows] losses. `anchors` replaces the mean's divisor.

        A rank's share is multiplied by the number of ranks, because DDP averages their gradients.
        """
        if self.kind.reduction == "none":
            return losses.reshape(-1)
        total = losses.sum() * len(self.samples.counts) if self.samples else losses.sum()
        if self.kind.reduction == "sum":
            return total
        if anchors is None and self.inputs.mask is not None:
            anchors = losses.shape[0] * self.total(self.inputs.mask.sum())
        return total / (losses.shape[0] * self.batch if anchors is None else anchors.clamp_min(1))

    # The rest serves the parts of a loss that are written in PyTorch.

    def number(self, value: Scalar, in_range: Callable[[Tensor, float], Tensor] | None = torch.gt) -> Scalar:
        """An option as PyTorch code takes it. A tensor not `in_range` beside 0, which no check could read, is NaN."""
        if not isinstance(value, Tensor):
            return value
        value = value.reshape(()).to(self.kind.dtype)
        return value if in_range is None else value.where(in_range(value, 0), math.nan)

    def widened(self, x: Tensor) -> Tensor:
        """An embedding of this rank's samples in the dtype of the result, with zeros in place of its masked rows."""
        mask, x = self.inputs.mask, x.to(self.kind.dtype)
        return x if mask is None else x.where(mask.view(-1, *[1] * (x.dim() - 1)), 0)

    def own_negatives(self, x: Tensor) -> Tensor:
        """The same for [B, K, D] negatives, which have a mask of their own too."""
        real = self.inputs.negative_mask
        return self.widened(x if real is None else x.where(real[:, :, None], 0))

    def nan_unless_finite(self, result: Tensor, negatives: Tensor) -> Tensor:
        """A negative that every anchor leaves out is still multiplied in the backward pass, so its NaN must show."""
        return result + result.new_zeros(()).where(negatives.isfinite().all(), math.nan)

    def masked(self, losses: Tensor) -> Tensor:
        return losses if self.inputs.mask is None else losses.where(self.inputs.mask, 0)

    def everywhere(self, local: Tensor) -> Tensor:
        """Every rank's entries of a tensor with one for each sample, with gradient."""
        return self.samples.gather_with_grad(local) if self.samples else local

    def total(self, local: Tensor) -> Tensor:
        """The sum of a tensor over the ranks, with gradient."""
        return self.samples.sum(local) if self.samples else local

    def no_autocast(self) -> contextlib.AbstractContextManager[Any]:
        device = self.inputs.first.device.type
        return contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False)
