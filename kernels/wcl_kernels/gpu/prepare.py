"""The first kernel: from the inputs to the operands, the `RowInfo` of the stats, and the call's numbers.

Operands are float16, padded with zeros in both dimensions so that no load in a sweep needs a mask. An exact one has
its rounding error as a second float16 half to its right. The positive's cosine never passes through them.
"""

import triton
import triton.language as tl

from wcl_kernels import maths, tiles
from wcl_kernels.gpu.device.blocks import split_halves
from wcl_kernels.gpu.device.normalize import directions, is_finite, load_rows
from wcl_kernels.gpu.device.records import FACTOR, OPTIONS, SCALARS, TICKET, Scalars, store_fields
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch
from wcl_kernels.gpu.host.tiling import Tiling, block_width, rows_per_block
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.problem import RowInfo

LOG2E = tl.constexpr(maths.LOG2E)
# The length of an operand where the dots need not be logits. It is near the top of float16, so that the second
# half of a row that is short beside its neighbours still keeps its digits.
GAIN = tl.constexpr(2.0**14)


@triton.jit
def _number(given: tl.tensor) -> tl.tensor:
    """A float, or a tensor with one element."""
    value = given
    if value.dtype.is_ptr():
        value = tl.load(value)
    return value.to(tl.float32)


@triton.jit
def _store_operand(
    operands: tl.tensor, places: tl.tensor, values: tl.tensor, width: int, VARIANT: tl.constexpr
) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    place = operands + places.to(tl.int64)[:, None] * width * (2 if VARIANT.exact else 1) + dims
    halves = split_halves(values)
    tl.store(place, halves.high, dims < width)
    if VARIANT.exact:
        tl.store(place + width, halves.low, dims < width)


@triton.jit
def _copies(weights: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    copies = live.to(tl.float32)
    if weights is not None:
        given = tl.load(weights + rows, live, 0.0)
        copies = tl.where((given >= 0) & is_finite(given), given, float("nan"))
    return copies


@triton.jit
def _store_stats(stats: tl.tensor, stride: int, places: tl.tensor, info: RowInfo, VARIANT: tl.constexpr) -> None:
    store_fields(stats + places, stride, info, None)
    END: tl.constexpr = VARIANT.stats
    for n in tl.static_range(len(info), END):
        tl.store(stats + n * stride + places, 0.0)


@triton.jit(do_not_specialize=["count", "negative_count", "sample_blocks", "second_start"])
def wcl_prepare(
    inputs: tl.tuple,
    scale: tl.tensor,
    bias: tl.tensor,
    loss_options: tl.tuple,
    largest: tl.tensor,
    operands: tl.tensor,
    guides: tl.tensor,
    ids: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    stats_stride: int,
    count: int,
    negative_count: int,
    sample_blocks: int,
    second_start: int,
    negatives_start: int,
    width: int,
    padded_width: int,
    guide_width: int,
    padded_guide_width: int,
    VARIANT: tl.constexpr,
) -> None:
    """`largest` holds the largest element of the first input and of the others, for rows that are not normalised."""
    NORMALIZE: tl.constexpr = largest is None
    block = tl.program_id(0)
    given_scale = _number(scale)
    checked_scale = tl.where(given_scale > 0, given_scale, float("nan"))
    if VARIANT.inverted:
        checked_scale = tl.div_rn(1.0, checked_scale)
    guide_gain = tl.sqrt_rn(checked_scale * LOG2E) if VARIANT.bounded else tl.full((), GAIN, tl.float32)
    first_gain, other_gain = guide_gain, guide_gain
    if not NORMALIZE:
        first_gain, other_gain = tl.div_rn(guide_gain, tl.load(largest)), tl.div_rn(guide_gain, tl.load(largest + 1))

    if block == 0:
        found = Scalars(
            scale=checked_scale,
            bias=_number(bias),
            first_factor=tl.div_rn(1.0, first_gain),
            other_factor=tl.div_rn(1.0, other_gain),
            guide_factor=tl.div_rn(1.0, guide_gain),
        )
        tl.store(scalars + TICKET, 0.0)
        tl.store(scalars + FACTOR, 1.0)
        store_fields(scalars + SCALARS, 1, found, None)
        for n in tl.static_range(len(loss_options)):
            option = _number(loss_options[n])
            tl.store(scalars + OPTIONS + n, tl.where(option >= 0, option, float("nan")))

    if block < sample_blocks:
        rows = block * VARIANT.rows + tl.arange(0, VARIANT.rows)
        live = rows < count
        if inputs.mask is not None:
            live = live & (tl.load(inputs.mask + rows, live, 0) != 0)
        first_places = rows * VARIANT.views
        second_places = first_places + second_start

        first = directions(load_rows(inputs.first, rows, live, width, VARIANT.block_d), NORMALIZE).unit
        _store_operand(operands, first_places, first * first_gain, padded_width, VARIANT)
        second = first
        if inputs.second is not None:
            second = directions(load_rows(inputs.second, rows, live, width, VARIANT.block_d), NORMALIZE).unit
            _store_operand(operands, second_places, second * other_gain, padded_width, VARIANT)
        positive = tl.sum(first * second, 1)

        guide_positive = tl.zeros_like(positive)
        if guides is not None:
            one = directions(load_rows(inputs.guide_first, rows, live, guide_width, VARIANT.guide_block_d), True).unit
            two = one
            if inputs.second is not None:
                given = load_rows(inputs.guide_second, rows, live, guide_width, VARIANT.guide_block_d)
                two = directions(given, True).unit
            _store_operand(guides, first_places, one * guide_gain, padded_guide_width, VARIANT)
            if inputs.second is not None:
                _store_operand(guides, second_places, two * guide_gain, padded_guide_width, VARIANT)
            guide_positive = tl.sum(one * two, 1)

        copies = _copies(inputs.weights, rows, live)
        positive = tl.where(is_finite(guide_positive + copies), positive, float("nan"))
        info = RowInfo(positive, guide_positive, copies, live.to(tl.float32))
        _store_stats(stats, stats_stride, first_places, info, VARIANT)
        if inputs.second is not None:
            _store_stats(stats, stats_stride, second_places, info, VARIANT)
        if inputs.ids is not None:
            sample_ids = tl.load(inputs.ids + rows, live, 0)
            tl.store(ids + first_places, sample_ids)
            if inputs.second is not None:
                tl.store(ids + second_places, sample_ids)

    elif inputs.negatives is not None:
        extra = (block - sample_blocks) * VARIANT.rows + tl.arange(0, VARIANT.rows)
        inside = extra < negative_count
        places = negatives_start + extra
        negative = directions(load_rows(inputs.negatives, extra, inside, width, VARIANT.block_d), NORMALIZE).unit
        _store_operand(operands, places, negative * other_gain, padded_width, VARIANT)
        if guides is not None:
            guide = directions(
                load_rows(inputs.guide_negatives, extra, inside, guide_width, VARIANT.guide_block_d), True
            )
            _store_operand(guides, places, guide.unit * guide_gain, padded_guide_width, VARIANT)
        no_positive = tl.zeros(extra.shape, tl.float32)
        extra_info = RowInfo(
            no_positive, no_positive, _copies(inputs.negative_weights, extra, inside), inside.to(tl.float32)
        )
        _store_stats(stats, stats_stride, places, extra_info, VARIANT)
        if inputs.negative_ids is not None:
            tl.store(ids + places, tl.load(inputs.negative_ids + extra, inside, 0))


def plan_prepare(tiling: Tiling) -> Launch:
    shapes, sides, views = tiling.shapes, tiling.sides, tiling.layout.views
    block_d, guide_block_d = block_width(shapes.width), block_width(shapes.guide_width)
    rows = rows_per_block(max(block_d, guide_block_d))
    negatives = sides.negatives.whole if sides.negatives else range(0)
    sample_blocks = tiles.padded_rows(len(sides.first.whole)) // views // rows
    variant = Variant(views=views, bounded=tiling.bounded, exact=tiling.exact, inverted=tiling.request.inverted)
    return Launch(
        wcl_prepare,
        (sample_blocks + tiles.padded_rows(len(negatives)) // rows,),
        stats_stride=tiling.height,
        count=shapes.samples.total,
        negative_count=len(negatives),
        sample_blocks=sample_blocks,
        second_start=sides.second.whole.start if sides.second else 1,
        negatives_start=negatives.start,
        width=shapes.width,
        padded_width=tiling.width,
        guide_width=shapes.guide_width,
        padded_guide_width=tiling.guide_width,
        VARIANT=variant.but(stats=tiling.stats_rows.end, rows=rows, block_d=block_d, guide_block_d=guide_block_d),
        **ROW_KERNEL,
    )
