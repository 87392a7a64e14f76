"""The forward loop: sum a pass's terms over each anchor's candidates, and in a two-way sweep down the columns too.

A program holds a block of rows, and walks along the columns a tile at a time. `passes` lays out its launches.
The loss's maths comes in as `PAIRS.terms`, which `host.variants` sets and `pairs.terms_of` calls.
"""

import triton
import triton.language as tl

from wcl_kernels import maths
from wcl_kernels.gpu.device import accumulator, blocks, kept, pairs, turned
from wcl_kernels.gpu.device.accumulator import Accumulator, Slots, slot_pointers
from wcl_kernels.gpu.device.pairs import Constants, Dots, Source, Stats
from wcl_kernels.gpu.device.records import as_mask, expanded
from wcl_kernels.gpu.host.launch import Launch, kernel_name
from wcl_kernels.gpu.host.tiling import SWEEP_SIZES, Tiling
from wcl_kernels.gpu.host.translate import Variant
from wcl_kernels.gpu.host.variants import accumulator_variant, norms_variant, pairs_variant, sloped_terms
from wcl_kernels.maths import Pass, RowMax
from wcl_kernels.problem import Sweep
from wcl_kernels.tiles import TileConfig

DLOGIT_RANGE = tl.constexpr(maths.DLOGIT_RANGE)


@triton.jit
def _sum_along(values: tl.tensor, AXIS: tl.constexpr, VARIANT: tl.constexpr) -> tl.tensor:
    in_threads: tl.constexpr = VARIANT.pairs.turned and AXIS == 1
    return turned.thread_sums(values, VARIANT.column_warps) if in_threads else tl.sum(values, AXIS)


@triton.jit
def _add_tile(
    acc: Accumulator,
    dots: Dots,
    anchor: Stats,
    candidate: Stats,
    constants: Constants,
    AXIS: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """The accumulator with a tile summed along AXIS, and the tile's terms."""
    PAIRS: tl.constexpr = VARIANT.pairs
    ACC: tl.constexpr = VARIANT.acc
    candidates = 0.0
    dots = pairs.adjusted(dots, anchor, candidate, constants, PAIRS)
    if PAIRS.ruled:
        rule = pairs.rule_for(dots, anchor, candidate, constants, PAIRS)
        dots = pairs.leave_out(dots, rule.summed, PAIRS)
        copies = tl.where(rule.candidate, rule.copies, 0.0)
        if ACC.counts:
            candidates = _sum_along(copies, AXIS, VARIANT)

    if ACC.rescale is not None:
        factors = pairs.logit_factors(constants.scalars)
        guide_max = acc.row_max.guide
        if ACC.guide_max:
            guide_max = tl.max(dots.guide, AXIS) * factors.guide
        if len(PAIRS.weight_steps) > 0:  # a heavy pair can make up the sum from far below the largest logit
            binary_exponent = (rule.weight.to(tl.int32, bitcast=True) >> 23) - 127
            main_max = tl.max(dots.main * factors.main + binary_exponent.to(tl.float32), AXIS)
        else:
            main_max = tl.max(dots.main, AXIS) * factors.main
        acc = accumulator.raised(acc, RowMax(main_max, guide_max), constants.options, ACC)
        row_max = RowMax(*expanded(acc.row_max, AXIS))
        anchor = Stats(anchor.info, row_max, anchor.norms, anchor.fingerprints, anchor.anchor_values)

    terms = pairs.terms_of(dots, anchor, candidate, constants, PAIRS)
    if ACC.picks:
        key = tl.max(terms.key, AXIS)
        column = tl.min(tl.where(terms.key == tl.expand_dims(key, AXIS), terms.column, float("inf")), AXIS)
        sums = ACC.sums(key=key, column=column)
    else:
        sums = ()
        for n in tl.static_range(len(terms)):
            sums = sums + (_sum_along(terms[n] * rule.weight if PAIRS.ruled else terms[n], AXIS, VARIANT),)
    return accumulator.added(acc, sums, candidates, ACC), terms


@triton.jit
def _store(place: tl.tensor, acc: Accumulator, wanted: tl.tensor, VARIANT: tl.constexpr) -> None:
    ACC: tl.constexpr = VARIANT.acc
    if VARIANT.per_encoder:
        tl.store(place + tl.program_id(2), acc.sums[0], wanted)
    else:
        accumulator.store(place, acc, wanted, ACC)


@triton.jit(repr=kernel_name, do_not_specialize=[*SWEEP_SIZES, "first_slot", "first_column_slot", "earlier_slots"])
def _forward(
    operands: tl.tensor,
    guides: tl.tensor,
    ids: tl.tensor,
    stats: tl.tensor,
    scalars: tl.tensor,
    weight_constants: tl.tuple,
    earlier: tl.tensor,
    accumulators: tl.tensor,
    block: tl.tensor,
    cosines: tl.tensor,
    stats_stride: int,
    row_start: int,
    row_count: int,
    column_start: int,
    lowest_column: int,
    column_count: int,
    diagonal: int,
    views: int,
    first_row: int,
    first_column: int,
    end_column: int,
    width: int,
    guide_width: int,
    slot_height: int,
    first_slot: int,
    first_column_slot: int,
    earlier_slots: int,
    block_stride: int,
    window: tl.tuple,
    VARIANT: tl.constexpr,
    TRIANGLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`earlier` holds the first pass's accumulators, and `block` and `cosines` take tiles. Any may be None."""
    PAIRS: tl.constexpr = VARIANT.pairs
    ACC: tl.constexpr = VARIANT.acc
    # What stays on chip: the rows, their stats and their running sums.
    top = first_row + tl.program_id(0) * BLOCK_M
    rows = top + tl.arange(0, BLOCK_M)
    own = row_start + tl.minimum(rows, row_count - 1)
    if VARIANT.per_encoder:
        operands = tl.where(tl.program_id(2) == 0, operands, guides)
    source = Source(operands, guides, ids, width, guide_width, column_start)
    row_block = pairs.load_row_block(source, own, PAIRS)
    constants = pairs.load_constants(scalars, weight_constants, PAIRS)
    extent = blocks.Extent(row_count, lowest_column, column_count, diagonal, views)
    row_stats = pairs.load_stats(stats, own, stats_stride, 1, False, PAIRS)
    if VARIANT.norms is not None:
        NORMS: tl.constexpr = VARIANT.norms
        slots = Slots(slot_height, earlier_slots, earlier_slots, 0, 0)
        stores = as_mask(tl.program_id(1) == 0)
        row_max, norms = accumulator.settle_norms(
            earlier, stats + row_start, scalars, stats_stride, rows, row_count, slots, stores, NORMS
        )
        row_max, norms = RowMax(*expanded(row_max, 1)), PAIRS.norms(*expanded(norms, 1))
        row_stats = Stats(row_stats.info, row_max, norms, row_stats.fingerprints, row_stats.anchor_values)

    if cosines is not None:
        lengths = kept.row_lengths(stats, own, stats_stride, constants.scalars, PAIRS)
    fixed_slopes = ()
    for n in tl.static_range(len(VARIANT.fixed_slopes)):
        fixed_slopes = fixed_slopes + (tl.full((), VARIANT.fixed_slopes[n], tl.float32) * DLOGIT_RANGE,)

    acc = turned.empty(BLOCK_M, VARIANT.column_warps, ACC) if PAIRS.turned else accumulator.empty((BLOCK_M,), ACC)
    SLICES: tl.constexpr = PAIRS.slices
    SLICE: tl.constexpr = BLOCK_N // SLICES
    across = tl.arange(0, SLICE)

    # For each tile: multiply, leave out the diagonal and the padding, and add the loss's terms.
    start, stop = blocks.column_range(top if TRIANGLE else first_column, end_column, BLOCK_N)
    for tile_left in tl.range(start, stop, BLOCK_N, num_stages=VARIANT.stages):
        tile, _ = pairs.multiply(row_block, source, tile_left, None, BLOCK_N, PAIRS)
        for n in tl.static_range(SLICES):
            left = tile_left + n * SLICE if n > 0 else tile_left
            dots = pairs.slice_of(tile, n, row_block, source, left, PAIRS)
            if cosines is not None:
                place = cosines + kept.corner_of(window, top, left)
                columns = stats + tl.multiple_of(column_start + left, SLICE)
                dots = kept.keep(dots, place, window, lengths, columns, stats_stride, PAIRS)
            if blocks.needs_mask(top, left, extent, BLOCK_M, SLICE):
                dots = pairs.leave_out(dots, blocks.inside_extent(top, left, extent, BLOCK_M, SLICE), PAIRS)
            first = stats + column_start + tl.multiple_of(left, SLICE)
            column_stats = pairs.load_stats(first, across, stats_stride, 0, False, PAIRS)
            acc, terms = _add_tile(acc, dots, row_stats, column_stats, constants, 1, VARIANT)
            if VARIANT.two_way:
                # On the triangle's diagonal, the rows have already counted each pair both ways.
                wanted = as_mask(left >= top + BLOCK_M) if TRIANGLE else True
                down = accumulator.empty((SLICE,), ACC)
                down, terms = _add_tile(down, dots, column_stats, row_stats, constants, 0, VARIANT)
                slot = first_column_slot + tl.program_id(0)
                _store(slot_pointers(accumulators, slot, slot_height, left, across, ACC), down, wanted, VARIANT)
            if block is not None:
                corner = block + (top - first_row) * block_stride + tl.multiple_of(left - first_column, SLICE)
                blocks.store_dlogits(corner, block_stride, 0, pairs.weighted_sum(terms, fixed_slopes, VARIANT), False)

    if PAIRS.turned:
        acc = turned.across_threads(acc, ACC)
    _store(slot_pointers(accumulators, first_slot + tl.program_id(1), slot_height, 0, rows, ACC), acc, None, VARIANT)


def _is_turned(tiling: Tiling, sweep_pass: Pass, tile: TileConfig) -> bool:
    """A turned tile's threads keep sums for a quarter of the rows, and have no room for maxima, norms or labels."""
    has_norms = tiling.loss.first_pass is not None and sweep_pass is tiling.loss.sums
    only_sums = tiling.bounded and not (has_norms or tiling.loss.by_id)
    return tiling.modelled and only_sums and not tile.depth and tile.rows <= 128 and tile.columns >= 64


def launch(
    tiling: Tiling, sweep: Sweep, sweep_pass: Pass, direction: str, grid: tuple[int, int], **placing: int
) -> Launch:
    """`placing` sets those of the kernel's arguments that differ from a plain sweep's."""
    tile, two_way = tiling.tile(direction, sweep_pass, sweep), direction == "two-way"
    choices = pairs_variant(tiling, sweep, sweep_pass, tile, direction)
    per_encoder = tiling.takes_one_encoder(direction, sweep_pass)
    choices = choices.but(turned=two_way and _is_turned(tiling, sweep_pass, tile))
    variant = Variant(
        name=tiling.kernel_name(direction, sweep_pass, sweep),
        pairs=choices.but(guide_depth=0) if per_encoder else choices,
        acc=accumulator_variant(tiling, sweep_pass),
        two_way=two_way,
        per_encoder=per_encoder,  # the grid's third axis chooses an encoder, and the program stores only that one's sum
        column_warps=min(tile.warps, tile.columns // turned.WARP_COLUMNS.value),  # that share a turned tile's columns
        stages=None if tile.depth else tile.stages,  # if set, the loop prefetches the columns' stats too
        norms=norms_variant(tiling) if placing.get("earlier_slots") else None,  # if it merges the first pass's sums
        fixed_slopes=tuple(tiling.loss.fixed_slopes) if tiling.stores_dlogits else (),  # if it stores the dlogits too
        sloped_terms=sloped_terms(tiling) if tiling.stores_dlogits else (),
    )
    fixed = tiling.sweep_arguments(sweep, tile) | {"VARIANT": variant, "TRIANGLE": tiling.triangle}
    fixed |= dict.fromkeys(("first_row", "first_column", "first_slot", "first_column_slot", "earlier_slots"), 0)
    fixed |= {"end_column": len(sweep.column_range), "slot_height": tiling.slot_height, "block_stride": 0}
    fixed["window"] = tiling.kept_window(sweep, placing["first_row"] if tiling.banded else 0)
    if tiling.stores_dlogits and choices.slices > 1 and tile.warps == 8 and not (choices.ruled or choices.same_id):
        fixed["maxnreg"] = 128  # so that two programs fit on a multiprocessor
    keys = tiling.tile_keys(direction, sweep_pass, sweep)
    return Launch(_forward, (*grid, 1 + per_encoder), keys, **fixed | placing)
