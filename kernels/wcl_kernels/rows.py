"""The work for each anchor between the sweeps: merging a pass's parts, then the norms or the loss's last step."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from wcl_kernels import maths, problem
from wcl_kernels.launch import ROW_KERNEL, Launch, ceil_div, kernel_name
from wcl_kernels.maths import Anchor, Peaks
from wcl_kernels.normalize import is_finite
from wcl_kernels.pairs import sloped_terms, weighted_sum
from wcl_kernels.problem import Derivatives, Given
from wcl_kernels.records import (
    FACTOR,
    TICKET,
    is_last_block,
    load_fields,
    load_options,
    load_scalars,
    over_blocks,
    store_fields,
)
from wcl_kernels.shapes import Shapes
from wcl_kernels.tally import ROWS, Parts, TallyVariant, merged, tally_place, tally_variant
from wcl_kernels.translate import Variant, for_triton

LN2 = tl.constexpr(maths.LN2)
COEFFICIENT_RANGE = tl.constexpr(problem.COEFFICIENT_RANGE)
LEAST_CEILING = tl.constexpr(problem.LEAST_CEILING)
PARTIALS = 3  # numbers that each block leaves for the last one


@dataclass(frozen=True, repr=False)
class NormsVariant(Variant):
    tally: TallyVariant
    norms: Any
    peaks_row: int
    norms_row: int


def norms_variant(shapes: Shapes) -> NormsVariant:
    loss, rows = shapes.loss, shapes.stats_rows
    assert loss.first_pass and loss.norms
    return NormsVariant(tally_variant(shapes, loss.first_pass), for_triton(loss.norms), rows.peaks, rows.norms)


@triton.jit
def settle_norms(
    tallies: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    stride: int,
    rows: tl.tensor,
    row_count: int,
    parts: Parts,
    stores: tl.tensor,
    NORMS: tl.constexpr,
) -> tl.tuple:
    """The peaks and the norms of some anchors, from the first pass. A program that `stores` writes them as stats."""
    TALLY: tl.constexpr = NORMS.tally
    tally = merged(tallies, scalars, rows, row_count, parts, TALLY)
    norms = NORMS.norms(tally.sums)
    inside = stores & (rows < row_count)
    store_fields(stats + NORMS.norms_row * stride + rows, stride, norms, inside)
    if TALLY.rescale is not None:
        store_fields(stats + NORMS.peaks_row * stride + rows, stride, tally.peaks, inside)
    return tally.peaks, norms


@triton.jit(do_not_specialize=["row_count", "parts", "row_parts", "stair"])
def wcl_norms(
    tallies: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    stats_stride: int,
    row_count: int,
    span: int,
    parts: int,
    row_parts: int,
    stair: int,
    VARIANT: tl.constexpr,
) -> None:
    """A triangle reads its columns' norms too, so all must be stored before it starts."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    settle_norms(
        tallies, stats, scalars, stats_stride, rows, row_count, Parts(span, parts, row_parts, stair, 0), True, VARIANT
    )


def plan_norms(shapes: Shapes, parts: Parts) -> Launch:
    count = len(shapes.sides.first.own)
    return Launch(
        wcl_norms,
        (ceil_div(count, ROWS.value),),
        stats_stride=shapes.height,
        row_count=count,
        span=parts.span,
        parts=parts.size,
        row_parts=parts.of_rows,
        stair=parts.stair,
        VARIANT=norms_variant(shapes),
        **ROW_KERNEL,
    )


@dataclass(frozen=True, repr=False)
class RowsVariant(Variant):
    name: str
    tally: TallyVariant
    last_step: Any
    options: Any
    sloped_terms: tuple[int, ...]
    peaks_row: int
    derivatives_row: int
    slopes_row: int
    end_row: int
    reduction: str
    differentiates: bool
    fixed_unit: bool  # the pulls exist already, with the slopes times COEFFICIENT_RANGE


@triton.jit
def _sizes(record: tl.tuple) -> tl.tuple:
    sizes = ()
    for n in tl.static_range(len(record)):
        sizes = sizes + (tl.abs(record[n]),)
    return sizes


@triton.jit
def _store_live(
    place: tl.tensor, stride: int, record: tl.tuple, live: tl.tensor, sound: tl.tensor, inside: tl.tensor
) -> None:
    for n in tl.static_range(len(record)):
        tl.store(place + n * stride, tl.where(live, record[n] * sound, 0.0), inside)


@triton.jit
def _divide_derivatives(stats: tl.tensor, stride: int, end: int, unit: tl.tensor, VARIANT: tl.constexpr) -> None:
    """Coefficients pass through float16, in which those of a small loss would vanish."""
    FIELDS: tl.constexpr = VARIANT.end_row - VARIANT.derivatives_row
    inverse = 1 / unit
    for start in range(0, end, 8 * ROWS):
        places = start + tl.arange(0, 8 * ROWS)
        for n in tl.static_range(FIELDS):
            place = stats + (VARIANT.derivatives_row + n) * stride + places
            tl.store(place, tl.load(place, places < end, cache_modifier=".cg") * inverse, places < end)


@triton.jit(
    repr=kernel_name,
    do_not_specialize=["row_start", "row_count", "views", "parts", "row_parts", "stair", "second_parts", "candidates"],
)
def _rows(
    tallies: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    stats_stride: int,
    side_stride: int,
    row_start: int,
    row_count: int,
    views: int,
    span: int,
    parts: int,
    row_parts: int,
    stair: int,
    second_parts: int,
    candidates: int,
    VARIANT: tl.constexpr,
) -> None:
    """The grid's second axis is the direction."""
    TALLY: tl.constexpr = VARIANT.tally
    direction = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < row_count
    place = stats + direction * side_stride + row_start + tl.minimum(rows, row_count - 1)
    own_tallies = tally_place(tallies, direction * parts, span, 0, 0, TALLY)
    own_parts = Parts(span, tl.where(direction == 0, parts, second_parts), row_parts, stair, 0)
    tally = merged(own_tallies, scalars, rows, row_count, own_parts, TALLY)

    given = Given(*load_fields(place, stats_stride, len(Given._fields)))
    peaks_place = place + VARIANT.peaks_row * stats_stride
    if TALLY.rescale is not None:
        peaks = tally.peaks
        store_fields(peaks_place, stats_stride, peaks, inside)
    else:
        peaks = Peaks(*load_fields(peaks_place, stats_stride, len(Peaks._fields)))
    common = load_scalars(scalars)
    anchor = Anchor(
        positive=given.positive * common.scale + common.bias,
        peak=peaks.main * LN2,
        candidates=tally.candidates if TALLY.counts else candidates.to(tl.float32),
        scale=common.scale,
        options=load_options(scalars, VARIANT),
    )
    outcome = VARIANT.last_step(tally.sums, anchor)

    live = inside & (given.live != 0)
    sound = tl.where(is_finite(anchor.positive), 1.0, float("nan"))  # a last step could hide a NaN behind a `where`
    loss = tl.where(live, outcome.loss * sound, 0.0)
    ceiling = tl.zeros_like(loss)
    if VARIANT.differentiates:
        ceiling = weighted_sum(tally.sums, _sizes(outcome.slopes), VARIANT)
        ceiling = tl.where(live, ceiling + tl.abs(outcome.by_positive) + tl.abs(outcome.by_scale), 0.0)
        by_bias = weighted_sum(tally.sums, outcome.slopes, VARIANT) + outcome.by_positive
        derivatives = Derivatives(ceiling, outcome.by_positive, outcome.by_scale, by_bias)
        _store_live(place + VARIANT.derivatives_row * stats_stride, stats_stride, derivatives, live, sound, inside)
        _store_live(place + VARIANT.slopes_row * stats_stride, stats_stride, outcome.slopes, live, sound, inside)

    if VARIANT.reduction == "none":
        by_view = rows % views * (row_count // views) + rows // views
        tl.store(out + direction * row_count + by_view, loss, inside)
    else:
        blocks = tl.num_programs(0) * tl.num_programs(1)
        block = direction * tl.num_programs(0) + tl.program_id(0)
        losses, counts, ceilings = partials, partials + blocks, partials + 2 * blocks
        tl.store(losses + block, tl.sum(loss))
        tl.store(counts + block, tl.sum(tl.where(live, outcome.counted, 0.0)))
        tl.store(ceilings + block, tl.max(ceiling))
        if is_last_block(scalars + TICKET):
            divisor = tl.maximum(over_blocks(counts, False), 1.0) if VARIANT.reduction == "mean" else 1.0
            tl.store(out, tl.div_rn(over_blocks(losses, False), divisor))
            if VARIANT.differentiates:
                largest = 1.0 if VARIANT.fixed_unit else tl.maximum(over_blocks(ceilings, True), LEAST_CEILING)
                unit = largest / COEFFICIENT_RANGE
                tl.store(scalars + FACTOR, tl.div_rn(unit, divisor))
                _divide_derivatives(
                    stats, stats_stride, (tl.num_programs(1) - 1) * side_stride + row_count, unit, VARIANT
                )


def plan_rows(shapes: Shapes, parts: Parts, second_parts: int, fixed_unit: bool) -> Launch:
    loss, rows, own = shapes.loss, shapes.stats_rows, shapes.sides.first.own
    variant = RowsVariant(
        name=f"wcl_rows_{loss.name}",
        tally=tally_variant(shapes, loss.sums),
        last_step=for_triton(loss.last_step),
        options=loss.options,
        sloped_terms=sloped_terms(shapes),
        peaks_row=rows.peaks,
        derivatives_row=rows.derivatives,
        slopes_row=rows.slopes,
        end_row=rows.end,
        reduction=shapes.spec.reduction,
        differentiates=any(shapes.request.wanted),
        fixed_unit=fixed_unit,
    )
    return Launch(
        _rows,
        (ceil_div(len(own), ROWS.value), shapes.layout.directions),
        stats_stride=shapes.height,
        side_stride=shapes.anchor_sides[-1].whole.start,
        row_start=own.start,
        row_count=len(own),
        views=shapes.layout.views,
        span=parts.span,
        parts=parts.size,
        row_parts=parts.of_rows,
        stair=parts.stair,
        second_parts=second_parts,
        candidates=shapes.candidates,
        VARIANT=variant,
        **ROW_KERNEL,
    )
