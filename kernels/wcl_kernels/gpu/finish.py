"""The last kernel: from the grad_accs to the gradients of the inputs, the scale and the bias."""

import triton
import triton.language as tl

from wcl_kernels import tiles
from wcl_kernels.gpu.device.normalize import Directions, directions, load_rows, store_rows, through_normalisation
from wcl_kernels.gpu.device.records import FACTOR, TICKET, is_last_block, load_fields, load_scalars, over_blocks
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch, ceil_div
from wcl_kernels.gpu.host.tiling import Tiling, block_width, rows_per_block
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.problem import BySide, Derivatives, RowInfo

PARTIALS = 2  # numbers that each block leaves for the last one


@triton.jit
def _summed(
    grad_acc: tl.tensor, shape: tl.tuple, rows: tl.tensor, live: tl.tensor, width: int, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Some rows of a grad_acc, over its slots."""
    slots, height, stride = shape
    place = grad_acc + rows.to(tl.int64)[:, None] * stride + tl.arange(0, BLOCK_D)[None, :]
    slot_stride = tl.cast(height, tl.int64) * stride
    inside = live[:, None] & (tl.arange(0, BLOCK_D)[None, :] < width)
    total = tl.zeros(place.shape, tl.float32)
    for slot in range(slots):
        total += tl.load(place + slot * slot_stride, inside, 0.0)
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
        *("first_slots", "second_slots", "negative_slots"),
    ]
)
def wcl_finish(
    trained: tl.tuple,
    grad_accs: tl.tuple,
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
    first_slots: int,
    second_slots: int,
    negative_slots: int,
    acc_height: int,
    negative_acc_height: int,
    width: int,
    padded_width: int,
    VARIANT: tl.constexpr,
) -> None:
    """`total` below is ∂loss/∂(a unit row) over the scale, so its part along the row is the scale's gradient."""
    BLOCK_D: tl.constexpr = VARIANT.block_d
    block = tl.program_id(0)
    common = load_scalars(scalars)
    factor = tl.load(upstream) * tl.load(scalars + FACTOR)
    by_scale, by_bias = 0.0, 0.0
    from_candidates, from_anchors = common.other_factor, common.first_factor  # a grad_acc's units
    if VARIANT.one_rectangle:  # the candidates' grad_accs have their factors already
        own_factor, factor = factor, 1.0
        from_candidates, from_anchors = from_candidates * own_factor, 1.0

    if block < sample_blocks:
        rows = block * VARIANT.rows + tl.arange(0, VARIANT.rows)
        inside = rows < count
        places = tl.minimum(rows, count - 1) * VARIANT.views
        info = RowInfo(*load_fields(stats + first_start + places, stats_stride, len(RowInfo._fields)))
        live = inside & (info.live != 0)
        derivatives = stats + VARIANT.derivatives_row * stats_stride + places
        found = Derivatives(*load_fields(derivatives + first_start, stats_stride, len(Derivatives._fields)))
        if VARIANT.second_anchors:
            more = Derivatives(*load_fields(derivatives + second_start, stats_stride, len(Derivatives._fields)))
            by_positive, of_scale = found.by_positive + more.by_positive, found.by_scale + more.by_scale
            found = Derivatives(found.ceiling, by_positive, of_scale, found.by_bias + more.by_bias)
        if VARIANT.one_rectangle:
            by_positive, of_scale = found.by_positive * own_factor, found.by_scale * own_factor
            found = Derivatives(found.ceiling, by_positive, of_scale, found.by_bias * own_factor)

        first = directions(load_rows(trained.first, rows, live, width, BLOCK_D), VARIANT.normalize)
        second = first
        if trained.second is not None:
            second = directions(load_rows(trained.second, rows, live, width, BLOCK_D), VARIANT.normalize)
        first_total = second.unit * found.by_positive[:, None]
        second_total = first.unit * found.by_positive[:, None]
        if grad_accs.first is not None:
            shape = (first_slots, acc_height, padded_width)
            first_total += _summed(grad_accs.first, shape, places, live, width, BLOCK_D) * from_candidates
            if VARIANT.views == 2:
                second_total += _summed(grad_accs.first, shape, places + 1, live, width, BLOCK_D) * from_anchors
        if grad_accs.second is not None:
            shape = (second_slots, acc_height, padded_width)
            second_total += _summed(grad_accs.second, shape, places, live, width, BLOCK_D) * from_anchors
        _store_gradient(gradients.first, rows, inside, width, first_total, first, factor * common.scale, VARIANT)
        _store_gradient(gradients.second, rows, inside, width, second_total, second, factor * common.scale, VARIANT)

        if gradients.scale is not None:
            along = tl.sum(first_total * first.unit if grad_accs.first is not None else second_total * second.unit, 1)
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
        negative = directions(load_rows(trained.negatives, extra, present, width, BLOCK_D), VARIANT.normalize)
        negatives_shape = (negative_slots, negative_acc_height, padded_width)
        total = _summed(grad_accs.negatives, negatives_shape, extra, present, width, BLOCK_D) * from_anchors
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


def plan_finish(tiling: Tiling, grad_acc_shapes: BySide) -> Launch:
    shapes, layout, sides = tiling.shapes, tiling.layout, tiling.sides
    block_d = block_width(shapes.width)
    rows = rows_per_block(block_d)
    negatives = len(sides.negatives.home) if tiling.request.wanted.negatives else 0
    sample_blocks = ceil_div(shapes.samples.size, rows)
    slots = BySide(*(shape[0] if shape else 0 for shape in grad_acc_shapes))
    if tiling.request.one_rectangle:  # the slots were added up on their way home
        slots = slots._replace(second=1, negatives=1)
    variant = Variant(
        views=layout.views,
        symmetric=layout.symmetric,
        second_anchors=2 in (layout.views, layout.directions),  # the second input's rows have losses
        one_rectangle=tiling.request.one_rectangle,
        normalize=tiling.request.normalize,
        inverted=tiling.request.inverted,
        derivatives_row=tiling.stats_rows.derivatives,
        rows=rows,
        block_d=block_d,
    )
    return Launch(
        wcl_finish,
        (max(1, sample_blocks + ceil_div(negatives, rows)),),  # a rank with no rows still writes its scale's gradient
        stats_stride=tiling.height,
        first_start=sides.first.own.start,
        second_start=sides.second.home.start if sides.second else sides.first.own.start + 1,
        count=shapes.samples.size,
        negative_count=negatives,
        sample_blocks=sample_blocks,
        first_slots=slots.first,
        second_slots=slots.second,
        negative_slots=slots.negatives,
        acc_height=tiles.padded_rows(len(sides.first.own)),
        negative_acc_height=tiles.padded_rows(negatives),
        width=shapes.width,
        padded_width=tiling.width,
        VARIANT=variant,
        **ROW_KERNEL,
    )
