"""The last kernel: from the pulls to the gradients of the inputs, the scale and the bias."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels import tiles
from wcl_kernels.launch import ROW_KERNEL, Launch, ceil_div
from wcl_kernels.maths import Value
from wcl_kernels.normalize import Directions, directions, load_rows, store_rows, through_normalisation
from wcl_kernels.problem import BySide, Derivatives, Given
from wcl_kernels.records import FACTOR, TICKET, is_last_block, load_fields, load_scalars, over_blocks
from wcl_kernels.shapes import Shapes, rows_per_block, whole_row_span
from wcl_kernels.translate import Variant

PARTIALS = 2  # numbers that each block leaves for the last one


@dataclass(frozen=True, repr=False)
class FinishVariant(Variant):
    views: int
    symmetric: bool
    second_anchors: bool  # the second input's rows have losses
    normalize: bool
    inverted: bool
    derivatives_row: int
    rows: int
    span: int


class PullRows(NamedTuple):
    """Some rows of a pull, in its first part."""

    place: Value
    parts: Value
    part_stride: Value


@triton.jit
def _pull_rows(pull: tl.tensor, rows: tl.tensor, parts: int, height: int, width: int, SPAN: tl.constexpr) -> PullRows:
    place = pull + rows.to(tl.int64)[:, None] * width + tl.arange(0, SPAN)[None, :]
    return PullRows(place, parts, tl.cast(height, tl.int64) * width)


@triton.jit
def _summed(pull: PullRows, live: tl.tensor, width: int) -> tl.tensor:
    inside = live[:, None] & (tl.arange(0, pull.place.shape[1])[None, :] < width)
    total = tl.zeros(pull.place.shape, tl.float32)
    for part in range(pull.parts):
        total += tl.load(pull.place + part * pull.part_stride, inside, 0.0)
    return total


@triton.jit
def _store_gradient(
    gradient: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    width: int,
    total: tl.tensor,
    given: Directions,
    factor: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    if gradient is not None:
        values = through_normalisation(total, given, factor) if VARIANT.normalize else total * factor
        store_rows(gradient, rows, inside, width, values)


@triton.jit(
    do_not_specialize=[
        *("first_start", "second_start", "count", "negative_count", "sample_blocks"),
        *("first_parts", "second_parts", "negative_parts"),
    ]
)
def wcl_finish(
    trained: tl.tuple,
    pulls: tl.tuple,
    gradients: tl.tuple,
    stats: tl.tensor,
    scalars: tl.tensor,
    upstream: tl.tensor,
    partials: tl.tensor,
    stats_stride: int,
    first_start: int,
    second_start: int,
    count: int,
    negative_count: int,
    sample_blocks: int,
    first_parts: int,
    second_parts: int,
    negative_parts: int,
    pull_height: int,
    negative_pull_height: int,
    width: int,
    padded_width: int,
    VARIANT: tl.constexpr,
) -> None:
    """`total` below is ∂loss/∂(a unit row) over the scale, so its part along the row is the scale's gradient."""
    block = tl.program_id(0)
    common = load_scalars(scalars)
    factor = tl.load(upstream) * tl.load(scalars + FACTOR)
    by_scale, by_bias = 0.0, 0.0

    if block < sample_blocks:
        rows = block * VARIANT.rows + tl.arange(0, VARIANT.rows)
        inside = rows < count
        places = tl.minimum(rows, count - 1) * VARIANT.views
        live = inside & (Given(*load_fields(stats + first_start + places, stats_stride, len(Given._fields))).live != 0)
        derivatives = stats + VARIANT.derivatives_row * stats_stride + places
        found = Derivatives(*load_fields(derivatives + first_start, stats_stride, len(Derivatives._fields)))
        if VARIANT.second_anchors:
            more = Derivatives(*load_fields(derivatives + second_start, stats_stride, len(Derivatives._fields)))
            found = Derivatives(
                found.ceiling,
                found.by_positive + more.by_positive,
                found.by_scale + more.by_scale,
                found.by_bias + more.by_bias,
            )

        first = directions(load_rows(trained.first, rows, live, width, VARIANT.span), VARIANT.normalize)
        second = first
        if trained.second is not None:
            second = directions(load_rows(trained.second, rows, live, width, VARIANT.span), VARIANT.normalize)
        first_total = second.unit * found.by_positive[:, None]
        second_total = first.unit * found.by_positive[:, None]
        if pulls.first is not None:
            own = _pull_rows(pulls.first, places, first_parts, pull_height, padded_width, VARIANT.span)
            first_total += _summed(own, live, width) * common.other_unit
            if VARIANT.views == 2:
                other_view = _pull_rows(pulls.first, places + 1, first_parts, pull_height, padded_width, VARIANT.span)
                second_total += _summed(other_view, live, width) * common.first_unit
        if pulls.second is not None:
            partner = _pull_rows(pulls.second, places, second_parts, pull_height, padded_width, VARIANT.span)
            second_total += _summed(partner, live, width) * common.first_unit
        _store_gradient(gradients.first, rows, inside, width, first_total, first, factor * common.scale, VARIANT)
        _store_gradient(gradients.second, rows, inside, width, second_total, second, factor * common.scale, VARIANT)

        if gradients.scale is not None:
            along = tl.sum(first_total * first.unit if pulls.first is not None else second_total * second.unit, 1)
            if VARIANT.views == 2:
                along += tl.sum(second_total * second.unit, 1)
            if VARIANT.symmetric:  # both rows of each pair have counted it
                along *= 0.5
            by_scale = tl.sum(tl.where(live, along + found.by_scale, 0.0))
        if gradients.bias is not None:
            by_bias = tl.sum(tl.where(live, found.by_bias, 0.0))

    elif gradients.negatives is not None:
        extra = (block - sample_blocks) * VARIANT.rows + tl.arange(0, VARIANT.rows)
        present = extra < negative_count
        negative = directions(load_rows(trained.negatives, extra, present, width, VARIANT.span), VARIANT.normalize)
        pulled = _pull_rows(pulls.negatives, extra, negative_parts, negative_pull_height, padded_width, VARIANT.span)
        total = _summed(pulled, present, width) * common.first_unit
        _store_gradient(gradients.negatives, extra, present, width, total, negative, factor * common.scale, VARIANT)

    if partials is not None:
        by_scales, by_biases = partials, partials + tl.num_programs(0)
        tl.store(by_scales + block, by_scale)
        tl.store(by_biases + block, by_bias)
        if is_last_block(scalars + TICKET):
            if gradients.scale is not None:
                chain = -common.scale * common.scale if VARIANT.inverted else 1.0
                tl.store(gradients.scale, over_blocks(by_scales, False) * factor * chain)
            if gradients.bias is not None:
                tl.store(gradients.bias, over_blocks(by_biases, False) * factor)


def plan_finish(shapes: Shapes, pull_shapes: BySide) -> Launch:
    request, layout, sides = shapes.request, shapes.layout, shapes.sides
    span = whole_row_span(request.width)
    rows = rows_per_block(span)
    negatives = len(sides.negatives.own) if request.wanted.negatives else 0
    sample_blocks = ceil_div(request.samples.size, rows)
    parts = BySide(*(shape[0] if shape else 0 for shape in pull_shapes))
    variant = FinishVariant(
        views=layout.views,
        symmetric=layout.symmetric,
        second_anchors=2 in (layout.views, layout.directions),
        normalize=shapes.spec.normalize,
        inverted=shapes.spec.inverted,
        derivatives_row=shapes.stats_rows.derivatives,
        rows=rows,
        span=span,
    )
    return Launch(
        wcl_finish,
        (max(1, sample_blocks + ceil_div(negatives, rows)),),  # a rank with no rows still writes its scale's gradient
        stats_stride=shapes.height,
        first_start=sides.first.own.start,
        second_start=sides.second.own.start if sides.second else sides.first.own.start + 1,
        count=request.samples.size,
        negative_count=negatives,
        sample_blocks=sample_blocks,
        first_parts=parts.first,
        second_parts=parts.second,
        negative_parts=parts.negatives,
        pull_height=shapes.anchor_span,
        negative_pull_height=tiles.padded_rows(negatives),
        width=request.width,
        padded_width=shapes.width,
        VARIANT=variant,
        **ROW_KERNEL,
    )
