"""InfoNCE with [B, K, D] negatives. They take no more work than reading them, so they join in plain PyTorch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call.call import Call, Logits
from wcl_fast._call.distributed import Spread
from wcl_kernels import expression, op
from wcl_kernels.lengths import unit_rows
from wcl_kernels.losses import softmax
from wcl_kernels.problem import TOWERS, BySide

LEFT_OUT = -1e30  # a logarithm of 0 that keeps every gradient finite


class _Cosines(NamedTuple):
    negatives: Tensor  # [B, K]
    positive: Tensor  # [B, 1]


def _widened(call: Call, rows: BySide) -> BySide:
    return BySide(call.widened(rows.first), call.widened(rows.second), call.own_negatives(rows.negatives))


def _cosines(rows: BySide, normalize: bool) -> _Cosines:
    query, key, negatives = [unit_rows(x) if normalize else x for x in rows]
    return _Cosines((query[:, None] * negatives).sum(2), (query * key).sum(1, keepdim=True))


def _tied(cos: _Cosines, rows: BySide) -> _Cosines:
    """A copy of the positive gets the positive's cosine."""
    return _Cosines(cos.positive.where((rows.negatives == rows.second[:, None]).all(2), cos.negatives), cos.positive)


@torch.no_grad()
def _log_weights(call: Call, rows: BySide, cos: _Cosines) -> Tensor:
    inputs, guided = call.inputs, (None, None)
    if inputs.guide_first is not None:
        guide = _widened(call, inputs.guides())
        guided = _tied(_cosines(guide, normalize=True), guide)  # type: ignore[assignment]
    pair = expression.WeightInputs(*_tied(cos, rows), *guided)
    constants = [cos.positive.new_full((), value) for value in call.weight.constants]
    live = torch.ones_like(cos.positive, dtype=torch.bool) if inputs.mask is None else inputs.mask[:, None]
    weights = expression.usable_weights(expression.evaluate(call.weight.steps, pair, (), constants), live)
    return weights.log().clamp_min(LEFT_OUT)


def with_own_negatives(call: Call, logits: Logits, in_batch: bool) -> Tensor:
    """This rank's losses as [1, rows]."""
    inputs: Any = call.inputs
    # Both parts of the query's gradient, which nearly cancel, are added before it is rounded to the query's dtype.
    rows = _widened(call, inputs.main())
    cos = _cosines(rows, logits.normalize)
    log_ratios = (cos.negatives - cos.positive) / call.number(call.options["temperature"])
    if call.weight.steps:
        log_ratios = log_ratios + _log_weights(call, rows, cos)
    if inputs.negative_mask is not None:
        log_ratios = log_ratios.where(inputs.negative_mask, LEFT_OUT)

    over_keys = torch.zeros_like(cos.positive.T).where(cos.positive.T.isfinite(), math.nan)
    if in_batch:
        keys_only = inputs._replace(
            first=rows.first, second=rows.second, negatives=None, guide_negatives=None, negative_mask=None
        )
        over_keys = call.with_inputs(keys_only, Spread(call.samples, None)).per_anchor(softmax.SOFTMAX, TOWERS, logits)
    return call.masked(over_keys + op.softplus(log_ratios.logsumexp(1) - over_keys))
