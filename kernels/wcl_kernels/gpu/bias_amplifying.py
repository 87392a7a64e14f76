"""The kernels of the bias-amplifying loss, which needs only sums over the rows, and their launches.

A forward pass sums the rows to find their centre, sums their spreads about it, and then gives each its loss.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.gpu.device.normalize import Directions, directions, load_rows, store_rows, through_normalisation
from wcl_kernels.gpu.device.records import is_last_block, over_blocks
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch, aligned, ceil_div
from wcl_kernels.gpu.host.tiling import block_width, rows_per_block
from wcl_kernels.gpu.host.translate import Variant, for_triton
from wcl_kernels.losses import bias_amplifying
from wcl_kernels.maths import Value
from wcl_kernels.problem import Inputs

_weights, _loss = for_triton(bias_amplifying.weights), for_triton(bias_amplifying.loss)

# In memory, moments are a vector and then two numbers. This much room keeps the next ones aligned.
EXTRA = tl.constexpr(16)


class Numbers(NamedTuple):
    tau_plus: float
    averaged: float


class Moments(NamedTuple):
    """Sums over the rows b, each with a weight, about a centre c."""

    offset: Value  # of b − c
    weight: Value
    spread: Value


class Samples(NamedTuple):
    rows: Value
    inside: Value
    live: Value
    first: Directions
    second: Directions


@triton.jit
def _load_samples(inputs: tl.tuple, start: tl.tensor, count: int, width: int, VARIANT: tl.constexpr) -> Samples:
    BLOCK_D: tl.constexpr = VARIANT.block_d
    rows = start + tl.arange(0, VARIANT.rows)
    inside = rows < count
    live = inside
    if inputs.mask is not None:
        live = inside & (tl.load(inputs.mask + rows, inside, 0) != 0)
    first = directions(load_rows(inputs.first, rows, live, width, BLOCK_D), True)
    return Samples(rows, inside, live, first, directions(load_rows(inputs.second, rows, live, width, BLOCK_D), True))


@triton.jit
def _load_moments(place: tl.tensor, BLOCK_D: tl.constexpr) -> Moments:
    offset = tl.load(place + tl.arange(0, BLOCK_D), cache_modifier=".cg")
    return Moments(
        offset, tl.load(place + BLOCK_D, cache_modifier=".cg"), tl.load(place + BLOCK_D + 1, cache_modifier=".cg")
    )


@triton.jit
def _store_moments(place: tl.tensor, moments: Moments) -> None:
    BLOCK_D: tl.constexpr = moments.offset.shape[0]
    tl.store(place + tl.arange(0, BLOCK_D), moments.offset)
    tl.store(place + BLOCK_D, moments.weight)
    tl.store(place + BLOCK_D + 1, moments.spread)


@triton.jit
def _centre(sums: Moments) -> tl.tensor:
    return tl.div_rn(sums.offset, tl.maximum(sums.weight, 1.0))[None, :]


@triton.jit
def _is_zero(rows: Directions) -> tl.tensor:
    return tl.where(rows.inverse == 0, 1.0, 0.0)


@triton.jit
def _spread(rows: Directions, centre: tl.tensor) -> tl.tensor:
    return tl.sum((rows.unit - centre) * (rows.unit - centre), 1) + _is_zero(rows)


@triton.jit
def _add_rows(total: Moments, rows: Directions, weight: tl.tensor, centre: tl.tensor) -> Moments:
    offset = total.offset + tl.sum((rows.unit - centre) * weight[:, None], 0)
    return Moments(offset, total.weight + tl.sum(weight), total.spread + tl.sum(_spread(rows, centre) * weight))


@triton.jit(do_not_specialize=["count"])
def wcl_moments(
    inputs: tl.tuple,
    sums: tl.tensor,
    upstream: tl.tensor,
    partials: tl.tensor,
    ticket: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    VARIANT: tl.constexpr,
) -> None:
    """About the origin, or the centre that earlier `sums` give. The weights are 1, or the `upstream` gradients."""
    BLOCK_D: tl.constexpr = VARIANT.block_d
    centre = tl.zeros((1, BLOCK_D), tl.float32)
    if sums is not None:
        centre = _centre(_load_moments(sums, BLOCK_D))
    total = Moments(tl.zeros((BLOCK_D,), tl.float32), 0.0, 0.0)
    for start in range(tl.program_id(0) * VARIANT.rows, count, tl.num_programs(0) * VARIANT.rows):
        samples = _load_samples(inputs, start, count, width, VARIANT)
        first_weight = samples.live.to(tl.float32)
        second_weight = first_weight
        if upstream is not None:
            first_weight = tl.load(upstream + samples.rows, samples.live, 0.0)
            second_weight = tl.load(upstream + count + samples.rows, samples.live, 0.0)
        total = _add_rows(_add_rows(total, samples.first, first_weight, centre), samples.second, second_weight, centre)
    _store_moments(partials + tl.program_id(0) * (BLOCK_D + EXTRA), total)

    if is_last_block(ticket):
        merged = Moments(tl.zeros((BLOCK_D,), tl.float32), 0.0, 0.0)
        for block in tl.range(tl.num_programs(0), loop_unroll_factor=4):
            slot = _load_moments(partials + block * (BLOCK_D + EXTRA), BLOCK_D)
            merged = Moments(merged.offset + slot.offset, merged.weight + slot.weight, merged.spread + slot.spread)
        _store_moments(out, merged)


@triton.jit(do_not_specialize=["count"])
def wcl_bias_rows(
    inputs: tl.tuple,
    numbers: tl.tuple,
    sums: tl.tensor,
    spreads: tl.tensor,
    partials: tl.tensor,
    ticket: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    VARIANT: tl.constexpr,
) -> None:
    BLOCK_D: tl.constexpr = VARIANT.block_d
    plain = _load_moments(sums, BLOCK_D)
    centre, rows, total_spread = _centre(plain), plain.weight, _load_moments(spreads, BLOCK_D).spread
    weights = _weights(rows, numbers.tau_plus, numbers.averaged)
    total = 0.0
    for start in range(tl.program_id(0) * VARIANT.rows, count, tl.num_programs(0) * VARIANT.rows):
        samples = _load_samples(inputs, start, count, width, VARIANT)
        near = _spread(samples.first, samples.second.unit) + _is_zero(samples.second)
        first = _loss(near, _spread(samples.first, centre), _is_zero(samples.first), rows, total_spread, weights)
        second = _loss(near, _spread(samples.second, centre), _is_zero(samples.second), rows, total_spread, weights)
        first, second = tl.where(samples.live, first, 0.0), tl.where(samples.live, second, 0.0)
        if VARIANT.reduction == "none":
            tl.store(out + samples.rows, first, samples.inside)
            tl.store(out + count + samples.rows, second, samples.inside)
        total += tl.sum(first + second)

    if VARIANT.reduction != "none":
        tl.store(partials + tl.program_id(0), total)
        if is_last_block(ticket):
            tl.store(
                out,
                tl.div_rn(over_blocks(partials, False), tl.maximum(rows, 1.0) if VARIANT.reduction == "mean" else 1.0),
            )


@triton.jit(do_not_specialize=["count"])
def wcl_bias_finish(
    inputs: tl.tuple,
    numbers: tl.tuple,
    sums: tl.tensor,
    weighted: tl.tensor,
    upstream: tl.tensor,
    first_gradient: tl.tensor,
    second_gradient: tl.tensor,
    count: int,
    width: int,
    VARIANT: tl.constexpr,
) -> None:
    """With upstream gradients g, and `weighted` as the moments that they weight, the gradient of a unit row b_k is

        2·near·(g_k + g_k+)·(b_k − b_k+) − 2·far·((M·g_k + Σ g)·(b_k − c) − Σ_i g_i·(b_i − c)).

    A reduced loss has one g, which can wait until the end.
    """
    BLOCK_D: tl.constexpr = VARIANT.block_d
    plain, moments = _load_moments(sums, BLOCK_D), _load_moments(weighted, BLOCK_D)
    centre, rows = _centre(plain), plain.weight
    weights = _weights(rows, numbers.tau_plus, numbers.averaged)
    samples = _load_samples(inputs, tl.program_id(0) * VARIANT.rows, count, width, VARIANT)
    if VARIANT.reduction == "none":
        factor = 2.0
        first_upstream = tl.load(upstream + samples.rows, samples.live, 0.0)[:, None]
        second_upstream = tl.load(upstream + count + samples.rows, samples.live, 0.0)[:, None]
    else:
        factor = 2 * tl.load(upstream) / (tl.maximum(rows, 1.0) if VARIANT.reduction == "mean" else 1.0)
        first_upstream, second_upstream = 1.0, 1.0

    apart = weights.near * (first_upstream + second_upstream) * (samples.first.unit - samples.second.unit)
    first = (rows * first_upstream + moments.weight) * (samples.first.unit - centre) - moments.offset[None, :]
    second = (rows * second_upstream + moments.weight) * (samples.second.unit - centre) - moments.offset[None, :]
    first = through_normalisation(apart - weights.far * first, samples.first, factor)
    second = through_normalisation(-apart - weights.far * second, samples.second, factor)
    store_rows(first_gradient, samples.rows, samples.inside, width, tl.where(samples.live[:, None], first, 0.0))
    store_rows(second_gradient, samples.rows, samples.inside, width, tl.where(samples.live[:, None], second, 0.0))


Total = Callable[[Tensor], Tensor]  # the sum over the ranks


class Plan:
    def __init__(self, count: int, width: int, reduction: str, device: torch.device) -> None:
        variant = Variant(rows=rows_per_block(block_width(width)), block_d=block_width(width), reduction=reduction)
        sizes = {"count": count, "width": width, "VARIANT": variant, **ROW_KERNEL}
        blocks = ceil_div(count, variant.rows)
        self.programs = max(1, min(blocks, runtime.multiprocessors(device)))
        self.count, self.size, self.reduction, self.device = count, variant.block_d + EXTRA.value, reduction, device
        self.sums, self.spreads, self.weighted = (Launch(wcl_moments, (self.programs,), **sizes) for _ in range(3))
        self.rows = Launch(wcl_bias_rows, (self.programs,), **sizes)
        self.finish = Launch(wcl_bias_finish, (blocks,), **sizes)
        self.empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
        self.zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)

    def forward(self, inputs: Inputs, numbers: Numbers, total: Total) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the sums and the spreads."""
        inputs, partials = Inputs(*aligned(*inputs)), self.empty(self.programs, self.size)
        ticket, sums, spreads = self.zeros(3, self.size).unbind()
        out = self.empty((2 * self.count,) if self.reduction == "none" else ())
        with runtime.on_device(self.device):
            self.sums(inputs, None, None, partials, ticket, sums)
            sums = total(sums)
            self.spreads(inputs, sums, None, partials, ticket, spreads)
            spreads = total(spreads)
            self.rows(inputs, numbers, sums, spreads, partials, ticket, out)
        return out, sums, spreads

    def backward(self, saved: Sequence[Any], numbers: Numbers, upstream: Tensor, total: Total) -> list[Tensor]:
        """`saved` holds the two views and the mask, and the sums and spreads of `forward`."""
        b1, b2, mask, sums, weighted, upstream = aligned(*saved, upstream)
        inputs, gradients = Inputs(b1, b2, mask=mask), [b1.new_empty(b1.shape), b2.new_empty(b2.shape)]
        with runtime.on_device(self.device):
            if self.reduction == "none":
                ticket, weighted = self.zeros(2, self.size).unbind()
                self.weighted(inputs, sums, upstream, self.empty(self.programs, self.size), ticket, weighted)
                weighted = total(weighted)
            self.finish(inputs, numbers, sums, weighted, upstream, *gradients)
        return gradients


def plan_for(b1: Tensor, b2: Tensor, mask: Tensor | None, reduction: str) -> Plan:
    with runtime.on_device(b1.device):
        compiled_for = (b1.dtype, b2.dtype, mask is None, runtime.current_device(), tiles.tuning)
        return _cached_plan(*b1.shape, reduction, b1.device, compiled_for)


@functools.lru_cache(64)
def _cached_plan(count: int, width: int, reduction: str, device: torch.device, compiled_for: Any) -> Plan:
    return Plan(count, width, reduction, device)
