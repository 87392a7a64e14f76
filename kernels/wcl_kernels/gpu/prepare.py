"""The first kernel: from the inputs to the operands, the `RowInfo` of the stats, and the call's numbers.

Operands are float16, padded with zeros in both dimensions so that no load in a sweep needs a mask. An exact one has
its rounding error as a second float16 half to its right. The positive's cosine never passes through them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels import maths, tiles
from wcl_kernels.gpu.device.blocks import split_halves
from wcl_kernels.gpu.device.kept import lengths_of
from wcl_kernels.gpu.device.normalize import directions, is_finite, load_rows
from wcl_kernels.gpu.device.records import FACTOR, OPTIONS, SCALARS, TICKET, Scalars, store_fields
from wcl_kernels.gpu.host.launch import ROW_KERNEL, Launch, ceil_div
from wcl_kernels.gpu.host.tiling import Tiling, block_width, rows_per_block
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.maths import TeacherOptions, Value
from wcl_kernels.problem import RowInfo

LOG2E = tl.constexpr(maths.LOG2E)
# The length of an operand where the dots need not be logits. It is near the top of float16, so that the second
# half of a row that is short beside its neighbours still keeps its digits.
GAIN = tl.constexpr(2.0**14)
PADDING = tl.constexpr(tiles.ROW_PADDING)


@triton.jit
def _number(given: tl.tensor) -> tl.tensor:
    """A float, or a tensor with one element."""
    value = given
    if value.dtype.is_ptr():
        value = tl.load(value)
    return value.to(tl.float32)


@triton.jit
def _power_of_two_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


class Places(NamedTuple):
    """Rows of the operands."""

    rows: Value
    inside: Value  # their side, with its padding; None if all are


@triton.jit
def _store_operand(operands: tl.tensor, places: Places, values: tl.tensor, width: int, VARIANT: tl.constexpr) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    place = operands + places.rows.to(tl.int64)[:, None] * width * (2 if VARIANT.exact else 1) + dims
    halves, inside = split_halves(values), dims < width
    if places.inside is not None:
        inside &= places.inside[:, None]
    tl.store(place, halves.high, inside)
    if VARIANT.exact:
        tl.store(place + width, halves.low, inside)


@triton.jit
def _copies(weights: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    copies = live.to(tl.float32)
    if weights is not None:
        given = tl.load(weights + rows, live, 0.0)
        copies = tl.where((given >= 0) & is_finite(given), given, float("nan"))
    return copies


@triton.jit
def _store_stats(stats: tl.tensor, stride: int, places: Places, known: tl.tuple, VARIANT: tl.constexpr) -> None:
    """The `known` ones come first, and the rest start at 0."""
    store_fields(stats + places.rows, stride, known, places.inside)
    END: tl.constexpr = VARIANT.stats
    for n in tl.static_range(len(known), END):
        tl.store(stats + n * stride + places.rows, 0.0, places.inside)


@triton.jit
def _with_lengths(info: RowInfo, operands: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tuple:
    return info if NORMALIZE else info + lengths_of(operands)


@triton.jit(do_not_specialize=["count", "negative_count", "sample_blocks", "second_start", "first_sample", "size"])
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
    first_sample: tl.tensor,
    size: tl.tensor,
    width: int,
    padded_width: int,
    guide_width: int,
    padded_guide_width: int,
    VARIANT: tl.constexpr,
) -> None:
    """`largest` holds the largest element of the first input, the others and a teacher, if they are not normalised.

    With one rectangle, the first input holds only `size` samples from `first_sample` on. Otherwise both are None.
    """
    NORMALIZE: tl.constexpr = largest is None
    block = tl.program_id(0)
    given_scale = _number(scale)
    checked_scale = tl.where(given_scale > 0, given_scale, float("nan"))
    if VARIANT.inverted:
        checked_scale = tl.div_rn(1.0, checked_scale)
    guide_gain = tl.sqrt_rn(checked_scale * LOG2E) if VARIANT.bounded else tl.full((), GAIN, tl.float32)
    first_gain, other_gain = guide_gain, guide_gain
    if not NORMALIZE:  # a power of two takes half-precision inputs to float16 without rounding
        first_gain = _power_of_two_below(tl.div_rn(guide_gain, tl.load(largest)))
        other_gain = _power_of_two_below(tl.div_rn(guide_gain, tl.load(largest + 1)))
    NORMALIZE_GUIDE: tl.constexpr = NORMALIZE or not VARIANT.teacher
    if not NORMALIZE_GUIDE:
        guide_gain = _power_of_two_below(tl.div_rn(guide_gain, tl.load(largest + 2)))
    stretch = 1.0  # of the guide's rows, so that the main scale gives a teacher's logits too
    if VARIANT.teacher:
        teacher_scale = _number(TeacherOptions(*loss_options).teacher_scale)
        stretch = tl.sqrt_rn(tl.div_rn(tl.where(teacher_scale > 0, teacher_scale, float("nan")), checked_scale))

    if block == 0:
        found = Scalars(
            scale=checked_scale,
            bias=_number(bias),
            first_factor=tl.div_rn(1.0, first_gain),
            other_factor=tl.div_rn(1.0, other_gain),
            guide_factor=tl.div_rn(stretch, guide_gain),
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
        if first_sample is None:
            own, own_live = rows, live
            first_places = Places(rows * VARIANT.views, None)
            second_places = Places(first_places.rows + second_start, None)
        else:
            own = rows - first_sample
            own_live = live & (own >= 0) & (own < size)
            first_places = Places(own, (own >= 0) & (own < tl.cdiv(size, PADDING) * PADDING))
            second_places = Places(rows + second_start, rows < tl.cdiv(count, PADDING) * PADDING)

        first = directions(load_rows(inputs.first, own, own_live, width, VARIANT.block_d), NORMALIZE).unit
        _store_operand(operands, first_places, first * first_gain, padded_width, VARIANT)
        second = first
        if inputs.second is not None:
            second = directions(load_rows(inputs.second, rows, live, width, VARIANT.block_d), NORMALIZE).unit
            _store_operand(operands, second_places, second * other_gain, padded_width, VARIANT)
        positive = tl.sum(first * second, 1)

        guide_positive = tl.zeros_like(positive)
        if guides is not None:
            given = load_rows(inputs.guide_first, own, own_live, guide_width, VARIANT.guide_block_d)
            one = directions(given, NORMALIZE_GUIDE).unit
            two = one
            if inputs.second is not None:
                given = load_rows(inputs.guide_second, rows, live, guide_width, VARIANT.guide_block_d)
                two = directions(given, NORMALIZE_GUIDE).unit
            _store_operand(guides, first_places, one * guide_gain, padded_guide_width, VARIANT)
            if inputs.second is not None:
                _store_operand(guides, second_places, two * guide_gain, padded_guide_width, VARIANT)
            guide_positive = tl.sum(one * two, 1)
            if VARIANT.teacher:
                guide_positive *= stretch * stretch

        copies = _copies(inputs.weights, rows, live)
        positive = tl.where(is_finite(guide_positive + copies), positive, float("nan"))
        info = RowInfo(positive, guide_positive, copies, live.to(tl.float32))
        _store_stats(stats, stats_stride, first_places, _with_lengths(info, first * first_gain, NORMALIZE), VARIANT)
        if inputs.second is not None:
            _store_stats(
                stats, stats_stride, second_places, _with_lengths(info, second * other_gain, NORMALIZE), VARIANT
            )
        if inputs.ids is not None:
            sample_ids = tl.load(inputs.ids + rows, live, 0)
            tl.store(ids + first_places.rows, sample_ids, first_places.inside)
            if inputs.second is not None:
                tl.store(ids + second_places.rows, sample_ids, second_places.inside)

    elif inputs.negatives is not None:
        extra = (block - sample_blocks) * VARIANT.rows + tl.arange(0, VARIANT.rows)
        inside = extra < negative_count
        places = Places(negatives_start + extra, None)
        negative = directions(load_rows(inputs.negatives, extra, inside, width, VARIANT.block_d), NORMALIZE).unit
        _store_operand(operands, places, negative * other_gain, padded_width, VARIANT)
        if guides is not None:
            guide_rows = load_rows(inputs.guide_negatives, extra, inside, guide_width, VARIANT.guide_block_d)
            guide = directions(guide_rows, NORMALIZE_GUIDE)
            _store_operand(guides, places, guide.unit * guide_gain, padded_guide_width, VARIANT)
        no_positive = tl.zeros(extra.shape, tl.float32)
        extra_info = RowInfo(
            no_positive, no_positive, _copies(inputs.negative_weights, extra, inside), inside.to(tl.float32)
        )
        _store_stats(stats, stats_stride, places, _with_lengths(extra_info, negative * other_gain, NORMALIZE), VARIANT)
        if inputs.negative_ids is not None:
            tl.store(ids + places.rows, tl.load(inputs.negative_ids + extra, inside, 0))


def plan_prepare(tiling: Tiling) -> Launch:
    shapes, sides, views = tiling.shapes, tiling.sides, tiling.layout.views
    block_d, guide_block_d = block_width(shapes.width), block_width(shapes.guide_width)
    rows = rows_per_block(max(block_d, guide_block_d))
    negatives = sides.negatives.whole if sides.negatives else range(0)
    one_rectangle, first_sample = tiling.request.one_rectangle, sides.first.first_sample
    samples = first_sample + tiles.padded_rows(len(sides.first.whole)) // views  # with the padding
    samples = max(samples, tiles.padded_rows(len(sides.second.whole)) if sides.second else 1)
    sample_blocks = ceil_div(samples, rows)
    variant = Variant(views=views, bounded=tiling.bounded, exact=tiling.exact, inverted=tiling.request.inverted)
    variant = variant.but(teacher=tiling.loss.has_teacher)
    return Launch(
        wcl_prepare,
        (sample_blocks + tiles.padded_rows(len(negatives)) // rows,),
        stats_stride=tiling.height,
        count=shapes.samples.total,
        negative_count=len(negatives),
        sample_blocks=sample_blocks,
        second_start=sides.second.whole.start if sides.second else 1,
        negatives_start=negatives.start,
        first_sample=first_sample if one_rectangle else None,
        size=shapes.samples.size if one_rectangle else None,
        width=shapes.width,
        padded_width=tiling.width,
        guide_width=shapes.guide_width,
        padded_guide_width=tiling.guide_width,
        VARIANT=variant.but(stats=tiling.stats_rows.end, rows=rows, block_d=block_d, guide_block_d=guide_block_d),
        **ROW_KERNEL,
    )
