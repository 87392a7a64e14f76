"""The kernel after the forward sweeps: merge each anchor's slots, take the loss's epilogue, and reduce the losses."""

import triton
import triton.language as tl

from wcl_kernels import maths
from wcl_kernels.gpu.device import limits, records
from wcl_kernels.gpu.device.accumulator import ROWS, Slots, merged, slot_pointers
from wcl_kernels.gpu.device.normalize import is_finite
from wcl_kernels.gpu.device.pairs import weighted_sum
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch, ceil_div, kernel_name
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.gpu.host.translate import Variant, for_triton
from wcl_kernels.gpu.host.variants import accumulator_variant, sloped_terms
from wcl_kernels.maths import Anchor, RowMax
from wcl_kernels.problem import Derivatives, RowInfo, Target

LN2 = tl.constexpr(maths.LN2)
DLOGIT_RANGE = tl.constexpr(maths.DLOGIT_RANGE)
LEAST_CEILING = tl.constexpr(maths.LEAST_CEILING)
PARTIALS = 3  # numbers that each block leaves for the last one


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
def _divide_derivatives(stats: tl.tensor, stride: int, end: int, factor: tl.tensor, VARIANT: tl.constexpr) -> None:
    """The dlogits pass through float16, in which those of a small loss would vanish."""
    FIELDS: tl.constexpr = VARIANT.end_row - VARIANT.derivatives_row
    inverse = 1 / factor
    for start in range(0, end, 8 * ROWS):
        places = start + tl.arange(0, 8 * ROWS)
        for n in tl.static_range(FIELDS):
            place = stats + (VARIANT.derivatives_row + n) * stride + places
            tl.store(place, tl.load(place, places < end, cache_modifier=".cg") * inverse, places < end)


@triton.jit(
    repr=kernel_name,
    do_not_specialize=[
        *("side_stride", "row_start", "row_count", "views"),
        *("slots", "row_slots", "stair", "second_slots", "candidates", "band"),
    ],
)
def _epilogue(
    accumulators: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    band_limits: tl.tensor,
    stats_stride: int,
    side_stride: int,
    row_start: int,
    row_count: int,
    views: int,
    slot_height: int,
    slots: int,
    row_slots: int,
    stair: int,
    second_slots: int,
    candidates: int,
    band: tl.tensor,
    first_row: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """The grid's second axis is the direction. With `band_limits`, it takes one band and reduces all so far."""
    ACC: tl.constexpr = VARIANT.acc
    direction = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if band_limits is not None:
        rows += first_row
    inside = rows < row_count
    place = stats + direction * side_stride + row_start + tl.minimum(rows, row_count - 1)
    own_accumulators = slot_pointers(accumulators, direction * slots, slot_height, 0, 0, ACC)
    own_slots = Slots(slot_height, tl.where(direction == 0, slots, second_slots), row_slots, stair, 0)
    acc = merged(own_accumulators, scalars, rows, row_count, own_slots, ACC)

    info = RowInfo(*records.load_fields(place, stats_stride, len(RowInfo._fields)))
    row_max_place = place + VARIANT.row_max_row * stats_stride
    if ACC.rescale is not None:
        row_max = acc.row_max
        records.store_fields(row_max_place, stats_stride, row_max, inside)
    else:
        row_max = RowMax(*records.load_fields(row_max_place, stats_stride, len(RowMax._fields)))
    common = records.load_scalars(scalars)
    bias = common.bias
    if VARIANT.target_row is not None:
        bias = Target(*records.load_fields(place + VARIANT.target_row * stats_stride, stats_stride, 2)).bias
    anchor = Anchor(
        positive=info.positive * common.scale + bias,
        row_max=row_max.main * LN2,
        candidates=acc.candidates if ACC.counts else candidates.to(tl.float32),
        scale=common.scale,
        options=records.load_options(scalars, VARIANT),
        guide_positive=info.guide_positive * common.scale,
        guide_row_max=row_max.guide * LN2,
    )
    outcome = VARIANT.epilogue(acc.sums, anchor)

    live = inside & (info.live != 0)
    sound = tl.where(is_finite(anchor.positive), 1.0, float("nan"))  # an epilogue could hide a NaN behind a `where`
    loss = tl.where(live, outcome.loss * sound, 0.0)
    ceiling = tl.zeros_like(loss)
    if VARIANT.differentiates:
        ceiling = weighted_sum(acc.sums, _sizes(outcome.slopes), VARIANT)
        ceiling = tl.where(live, ceiling + tl.abs(outcome.by_positive) + tl.abs(outcome.by_scale), 0.0)
        by_bias = weighted_sum(acc.sums, outcome.slopes, VARIANT) + outcome.by_positive
        derivatives = Derivatives(ceiling, outcome.by_positive, outcome.by_scale, by_bias)
        _store_live(place + VARIANT.derivatives_row * stats_stride, stats_stride, derivatives, live, sound, inside)
        _store_live(place + VARIANT.slopes_row * stats_stride, stats_stride, outcome.slopes, live, sound, inside)

    if VARIANT.reduction == "none":
        by_view = rows % views * (row_count // views) + rows // views
        tl.store(out + direction * row_count + by_view, loss, inside)
    else:
        blocks = tl.num_programs(0) * tl.num_programs(1)
        block = direction * tl.num_programs(0) + tl.program_id(0)
        earlier = None  # blocks, in other launches
        if band_limits is not None:
            blocks, earlier = tl.cdiv(row_count, ROWS), first_row // ROWS
            block += earlier
        losses, counts, ceilings = partials, partials + blocks, partials + 2 * blocks
        tl.store(losses + block, tl.sum(loss))
        tl.store(counts + block, tl.sum(tl.where(live, outcome.counted, 0.0)))
        tl.store(ceilings + block, tl.max(ceiling))
        if records.is_last_block(scalars + records.TICKET):
            divisor = 1.0
            if VARIANT.reduction == "mean":
                divisor = tl.maximum(records.over_blocks(counts, False, earlier), 1.0)
            tl.store(out, tl.div_rn(records.over_blocks(losses, False, earlier), divisor))
            if VARIANT.differentiates:
                largest = 1.0
                if not VARIANT.stored_dlogits:
                    largest = tl.maximum(records.over_blocks(ceilings, True, earlier), LEAST_CEILING)
                first, end = stats, (tl.num_programs(1) - 1) * side_stride + row_count
                if band_limits is not None:
                    before, largest = limits.raise_to(band_limits, band, largest)
                    if before != largest:
                        _divide_derivatives(stats, stats_stride, first_row, largest / before, VARIANT)
                    first, end = stats + first_row, tl.minimum(tl.num_programs(0) * ROWS, row_count - first_row)
                factor = largest / DLOGIT_RANGE
                tl.store(scalars + records.FACTOR, tl.div_rn(factor, divisor))
                _divide_derivatives(first, stats_stride, end, factor, VARIANT)


def plan_epilogue(tiling: Tiling, slots: Slots, second_slots: int, band: int, anchors: range) -> Launch:
    """`anchors` count from the first side's first own row."""
    loss, rows, own = tiling.loss, tiling.stats_rows, tiling.sides.first.own
    variant = Variant(
        name=f"wcl_epilogue_{loss.name}",
        acc=accumulator_variant(tiling, loss.sums),
        epilogue=for_triton(loss.epilogue),
        options=loss.options,
        sloped_terms=sloped_terms(tiling),
        target_row=None if tiling.shapes.dtypes.candidate_bias is None else rows.values,  # if a target has a bias
        row_max_row=rows.row_max,
        derivatives_row=rows.derivatives,
        slopes_row=rows.slopes,
        end_row=rows.end,
        reduction=tiling.request.reduction,
        differentiates=any(tiling.request.wanted),
        stored_dlogits=tiling.stores_dlogits,  # the grad_accs exist already, with the slopes times DLOGIT_RANGE
    )
    return Launch(
        _epilogue,
        (ceil_div(len(anchors), ROWS.value), tiling.layout.directions),
        stats_stride=tiling.height,
        side_stride=tiling.anchor_sides[-1].home.start - own.start,
        row_start=own.start,
        row_count=len(own),
        views=tiling.layout.views,
        **slots.arguments(),
        second_slots=second_slots,
        candidates=tiling.candidates,
        band=band if tiling.banded else None,
        first_row=anchors.start if tiling.banded else None,
        VARIANT=variant,
        **ROW_KERNEL,
    )
