"""From a tile of dot products to a loss's terms: what the forward and the backward loop both do with each tile.

A tile can be read in two directions, with its rows or with its columns as the anchors. So the functions here take
the stats of an `anchor` and of a `candidate`, each already shaped to broadcast.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels import expression, maths
from wcl_kernels.expression import WeightInputs
from wcl_kernels.gpu.device.blocks import Halves, left_and_right, load_anchors, tile_dots
from wcl_kernels.gpu.device.records import Scalars, expanded, load_options, load_scalars
from wcl_kernels.maths import Pair, Record, RowMax, Value
from wcl_kernels.problem import Fingerprints, RowInfo, Target

LOG2E = tl.constexpr(maths.LOG2E)
LEAST_WEIGHT = tl.constexpr(expression.LEAST_WEIGHT)


class Source(NamedTuple):
    """Where a sweep reads its rows and columns."""

    operands: Value
    guides: Value
    ids: Value
    width: Value
    guide_width: Value
    column_start: Value


class RowBlock(NamedTuple):
    """What a program keeps of its rows."""

    main: Halves
    guide: Halves
    ids: Value


class Dots(NamedTuple):
    main: Value
    guide: Value
    same_id: Value
    columns: Value


class Stats(NamedTuple):
    info: RowInfo
    row_max: RowMax
    norms: Record
    fingerprints: Value  # the fields of `Fingerprints`, or none
    anchor_values: Value  # the weight function's, or a `Target`; a Triton tuple has a `values` of its own


class Constants(NamedTuple):
    scalars: Scalars
    options: Record
    of_weight: Value  # the weight function's


class Factors(NamedTuple):
    """What each encoder's dots are multiplied by."""

    main: Value
    guide: Value


class Rule(NamedTuple):
    """How a tile's pairs count."""

    candidate: Value  # whether a pair counts in N
    copies: Value  # how often
    summed: Value  # whether it counts in the sums
    weight: Value  # how much


@triton.jit
def load_row_block(source: Source, rows: tl.tensor, PAIRS: tl.constexpr) -> RowBlock:
    main = load_anchors(source.operands, rows, source.width, PAIRS.depth, PAIRS)
    guide, ids = main, rows
    if PAIRS.guide_depth > 0:
        guide = load_anchors(source.guides, rows, source.guide_width, PAIRS.guide_depth, PAIRS)
    if PAIRS.same_id != "":
        ids = tl.load(source.ids + rows)
    return RowBlock(main, guide, ids)


@triton.jit
def multiply(
    rows: RowBlock, source: Source, left: tl.tensor, kept: tl.tensor, BLOCK_N: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    """The tile of the rows and the columns from `left` of their side, and those columns' operands.

    A sweep that reads kept cosines passes the main encoder's dots as `kept`.
    """
    columns = tl.multiple_of(left, BLOCK_N) + tl.arange(0, BLOCK_N)
    first = source.column_start + left
    if PAIRS.reads_kept:
        main, candidates = kept, rows.main
    else:
        main, candidates = tile_dots(rows.main, source.operands, first, source.width, BLOCK_N, PAIRS)
    guide, same_id = main, main
    if PAIRS.guide_depth > 0:
        guide, _ = tile_dots(rows.guide, source.guides, first, source.guide_width, BLOCK_N, PAIRS)
    if PAIRS.same_id != "":
        same_id = _same_ids(rows, source, left, BLOCK_N, PAIRS)
    return Dots(main, guide, same_id, columns), candidates


@triton.jit
def _same_ids(rows: RowBlock, source: Source, left: tl.tensor, COLUMNS: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    own, first = rows.ids[:, None], source.ids + source.column_start + tl.multiple_of(left, COLUMNS)
    if PAIRS.ids_in_pairs:  # as two words each, for the reason that `load_vectors` gives
        words = first.to(tl.pointer_type(tl.int32), bitcast=True) + 2 * tl.arange(0, COLUMNS)[:, None]
        low, high = tl.split(tl.load(words + tl.arange(0, 2)[None, :]))
        same = (own.to(tl.int32) == low[None, :]) & ((own >> 32).to(tl.int32) == high[None, :])
    else:
        same = own == tl.load(first + tl.arange(0, COLUMNS))[None, :]
    return same


@triton.jit
def _columns_of(tile: tl.tensor, N: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """The Nth of so many slices."""
    return tile if SLICES == 1 else left_and_right(_columns_of(tile, N // 2, SLICES // 2))[N % 2]


@triton.jit
def slice_of(dots: Dots, N: tl.constexpr, rows: RowBlock, source: Source, left: tl.tensor, PAIRS: tl.constexpr) -> Dots:
    """The Nth slice of a tile. It starts at the column `left`."""
    if PAIRS.slices > 1:
        main = _columns_of(dots.main, N, PAIRS.slices)
        COLUMNS: tl.constexpr = main.shape[1]
        same_id = _same_ids(rows, source, left, COLUMNS, PAIRS) if PAIRS.same_id != "" else main
        dots = Dots(main, _columns_of(dots.guide, N, PAIRS.slices), same_id, left + tl.arange(0, COLUMNS))
    return dots


@triton.jit
def load_constants(scalars: tl.tensor, of_weight: tl.tuple, PAIRS: tl.constexpr) -> Constants:
    return Constants(load_scalars(scalars), load_options(scalars, PAIRS), of_weight)


@triton.jit
def load_vectors(
    first: tl.tensor, index: tl.tensor, stride: int, COUNT: tl.constexpr, AXIS: tl.constexpr, IN_PAIRS: tl.constexpr
) -> tl.tuple:
    """COUNT rows of stats at `first + index`, shaped to broadcast along AXIS. The compiler drops the unused ones.

    IN_PAIRS is for tiles in which two rows make a load with an entry for each thread. Triton 3.6
    prefetches a smaller load in the layout of the dots, with 32 copy instructions in place of one.
    """
    vectors = ()
    if IN_PAIRS:
        for n in tl.static_range(0, COUNT, 2):
            which = tl.minimum(n + tl.arange(0, 2), COUNT - 1)
            one, two = tl.split(tl.load(first + which[None, :] * stride + index[:, None]))
            vectors = vectors + (one,)
            if n + 1 < COUNT:
                vectors = vectors + (two,)
    else:
        for n in tl.static_range(COUNT):
            vectors = vectors + (tl.load(first + n * stride + index),)
    return expanded(vectors, AXIS)


@triton.jit
def load_stats(
    first: tl.tensor, index: tl.tensor, stride: int, AXIS: tl.constexpr, IN_PAIRS: tl.constexpr, PAIRS: tl.constexpr
) -> Stats:
    info = load_vectors(first, index, stride, len(RowInfo._fields), AXIS, IN_PAIRS)
    row_max = load_vectors(first + PAIRS.row_max_row * stride, index, stride, len(RowMax._fields), AXIS, IN_PAIRS)
    norms = load_vectors(first + PAIRS.norms_row * stride, index, stride, len(PAIRS.norms._fields), AXIS, IN_PAIRS)
    PRINTS: tl.constexpr = PAIRS.values_row - PAIRS.fingerprints_row
    VALUES: tl.constexpr = PAIRS.row_max_row - PAIRS.values_row
    fingerprints = load_vectors(first + PAIRS.fingerprints_row * stride, index, stride, PRINTS, AXIS, IN_PAIRS)
    values = load_vectors(first + PAIRS.values_row * stride, index, stride, VALUES, AXIS, IN_PAIRS)
    return Stats(RowInfo(*info), RowMax(*row_max), PAIRS.norms(*norms), fingerprints, values)


@triton.jit
def leave_out(dots: Dots, kept: tl.tensor, PAIRS: tl.constexpr) -> Dots:
    """Give the other pairs the cosine at which their terms are 0."""
    main = tl.where(kept, dots.main, PAIRS.ignored_at)
    guide = tl.where(kept, dots.guide, PAIRS.ignored_at) if PAIRS.guide_depth > 0 else main
    return Dots(main, guide, dots.same_id, dots.columns)


@triton.jit
def cosine_factors(scalars: Scalars) -> Factors:
    return Factors(scalars.first_factor * scalars.other_factor, scalars.guide_factor * scalars.guide_factor)


@triton.jit
def logit_factors(scalars: Scalars) -> Factors:
    """For base-2 logits."""
    factors = cosine_factors(scalars)
    return Factors(factors.main * scalars.scale * LOG2E, factors.guide * scalars.scale * LOG2E)


@triton.jit
def adjusted(dots: Dots, anchor: Stats, candidate: Stats, constants: Constants, PAIRS: tl.constexpr) -> Dots:
    """The dots as the loss's maths must see them."""
    if PAIRS.targeted:
        target, other = Target(*anchor.anchor_values), Target(*candidate.anchor_values)
        if PAIRS.biased:
            to_dots = tl.div_rn(LOG2E, logit_factors(constants.scalars).main)
            dots = Dots(dots.main + other.bias * to_dots, dots.guide, dots.same_id, dots.columns)
        dots = leave_out(dots, other.place != target.place, PAIRS)
    return dots


@triton.jit
def _weight_step(results: tl.tuple, leaves: tl.tuple, N: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = PAIRS.weight_steps[N]
    if STEP.function is None:
        result = leaves[STEP.operands[0]]
    else:
        operands = ()
        for n in tl.static_range(len(STEP.operands)):
            operands = operands + (results[STEP.operands[n]],)
        result = STEP.function(*operands)
    return result


@triton.jit
def _own_weight(dots: Dots, anchor: Stats, candidate: Stats, constants: Constants, PAIRS: tl.constexpr) -> tl.tensor:
    """The user's function. A negative weight becomes NaN."""
    factors = cosine_factors(constants.scalars)
    cos, guide_cos = dots.main * factors.main, dots.guide * factors.guide
    if PAIRS.ties or PAIRS.guide_ties:
        wanted, found = Fingerprints(*anchor.fingerprints), Fingerprints(*candidate.fingerprints)
        if PAIRS.ties:
            cos = tl.where(found.own == wanted.positive, anchor.info.positive, cos)
        if PAIRS.guide_ties:
            guide_cos = tl.where(found.guide_own == wanted.guide_positive, anchor.info.guide_positive, guide_cos)
    inputs = WeightInputs(cos, anchor.info.positive, guide_cos, anchor.info.guide_positive)
    leaves = inputs + anchor.anchor_values + constants.of_weight
    results = ()
    for n in tl.static_range(len(PAIRS.weight_steps)):
        results = results + (_weight_step(results, leaves, n, PAIRS),)
    weight = results[len(results) - 1]
    return tl.where(weight < 0, float("nan"), weight)


@triton.jit
def rule_for(dots: Dots, anchor: Stats, candidate: Stats, constants: Constants, PAIRS: tl.constexpr) -> Rule:
    counts = dots.main != PAIRS.ignored_at
    copies = 1.0
    if PAIRS.same_id == "skip":
        counts = counts & (dots.same_id == 0)
    if PAIRS.copies:
        copies = candidate.info.copies
        if PAIRS.same_id == "alike":
            copies = tl.where(dots.same_id, candidate.info.live, copies)
        counts = counts & (copies != 0)
    summed, weight = counts, copies
    if PAIRS.finite:
        summed = dots.same_id == 0 if PAIRS.same_id == "skip" else tl.full(counts.shape, True, tl.int1)
    if len(PAIRS.weight_steps) > 0:
        weighed = counts
        if PAIRS.copies:  # the function need not be defined at a masked anchor's cosines of 0
            weighed = counts & (anchor.info.live != 0)
        weight = tl.where(weighed, copies * _own_weight(dots, anchor, candidate, constants, PAIRS), 0.0)
        summed = ~(weight < LEAST_WEIGHT)  # a NaN counts
    return Rule(counts, copies, summed, weight)


@triton.jit
def terms_of(dots: Dots, anchor: Stats, candidate: Stats, constants: Constants, PAIRS: tl.constexpr) -> tl.tuple:
    """The compiler drops the fields of the pair that the loss does not read, and shares those of two directions."""
    scalars = constants.scalars
    to_cos = cosine_factors(scalars)
    exponent, guide_exponent = dots.main, dots.guide
    if not PAIRS.bounded:
        to_logit = logit_factors(scalars)
        exponent = dots.main * to_logit.main - anchor.row_max.main
        if PAIRS.guide_depth > 0:
            guide_exponent = dots.guide * to_logit.guide - anchor.row_max.guide
    cos, e = dots.main * to_cos.main, tl.exp2(exponent)
    guide_cos, guide_e, alike = cos, e, dots.same_id
    if PAIRS.guide_depth > 0:
        guide_cos, guide_e = dots.guide * to_cos.guide, tl.exp2(guide_exponent)
    if PAIRS.same_id == "alike":
        alike = tl.where(dots.same_id & (dots.main != PAIRS.ignored_at), 1.0, 0.0)
    is_copy = dots.same_id
    if PAIRS.ties:
        is_copy = Fingerprints(*candidate.fingerprints).own == Fingerprints(*anchor.fingerprints).positive
    pair = Pair(
        cos=cos,
        guide_cos=guide_cos,
        positive=anchor.info.positive,
        logit=dots.main * (to_cos.main * scalars.scale) + scalars.bias,
        exponent=exponent,
        e=e,
        guide_e=guide_e,
        alike=alike,
        is_copy=is_copy,
        column=dots.columns.to(tl.float32)[None, :],
        norms=anchor.norms,
        options=constants.options,
    )
    return PAIRS.terms(pair)  # the function from `wcl_kernels.losses`


@triton.jit
def weighted_sum(terms: tl.tuple, slopes: tl.tuple, VARIANT: tl.constexpr) -> tl.tensor:
    """Σ slopes.x · terms.x."""
    total = slopes[0] * terms[VARIANT.sloped_terms[0]]
    for n in tl.static_range(1, len(slopes)):
        total += slopes[n] * terms[VARIANT.sloped_terms[n]]
    return total
