"""The compile-time choices that several kernels share. Device functions take them as PAIRS, ACC and NORMS."""

from wcl_kernels import maths
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.gpu.host.translate import Variant, for_triton, operation_for_triton
from wcl_kernels.maths import Nothing, Pass, RowMax, returned_type
from wcl_kernels.problem import Sweep
from wcl_kernels.tiles import TileConfig


def pairs_variant(tiling: Tiling, sweep: Sweep, sweep_pass: Pass, tile: TileConfig, direction: str) -> Variant:
    loss, resident_backward = tiling.loss, direction == "backward" and not tile.depth
    two_threads_a_column = tiling.modelled and resident_backward and tile.columns == 16 * tile.warps
    steps = tuple(Variant(function=operation_for_triton(name), operands=of) for name, of in tiling.request.steps)
    return Variant(
        terms=for_triton(sweep_pass.terms),
        options=loss.options_of(sweep_pass),
        norms=loss.norms_type if sweep_pass is loss.sums else Nothing,
        ignored_at=sweep_pass.ignored_at,
        lengths_row=None if tiling.request.normalize else tiling.stats_rows.lengths,
        fingerprints_row=tiling.stats_rows.fingerprints,
        values_row=tiling.stats_rows.values,
        row_max_row=tiling.stats_rows.row_max,
        norms_row=tiling.stats_rows.norms,
        bounded=tiling.bounded,  # the dots are base-2 logits already, and there are no maxima
        exact=tiling.exact,
        reads_kept=direction == "backward" and sweep.kept,  # the main encoder's dots are loaded, and not multiplied
        streamed=tile.depth > 0,  # the rows are too wide to stay on chip
        depth=min(tile.depth or tiling.width, tiling.width),  # dimensions in one product
        guide_depth=min(tile.depth or tiling.guide_width, tiling.guide_width),  # 0 without a guide
        same_id=("alike" if loss.by_id else "skip") if sweep.ids else "",
        copies=tiling.has_copies,
        targeted=tiling.layout.targeted,
        biased=tiling.shapes.dtypes.candidate_bias is not None,
        weight_steps=steps,
        ties=tiling.ties.main,  # the stats hold fingerprints
        guide_ties=tiling.ties.guide,
        ruled=tiling.is_ruled(sweep),  # any pair may be left out, and not only those on the diagonal or past an edge
        # every pair's terms are finite, so a weight of 0 is enough to leave it out
        finite=tiling.modelled and tiling.bounded and not loss.by_id,
        slices=tiling.slices(direction, sweep, tile),
        stats_in_pairs=two_threads_a_column or (resident_backward and tile.columns == 128),  # see `load_vectors`
        ids_in_pairs=two_threads_a_column and tile.warps == 4,
        turned=False,  # see `device.turned`
    )


def sloped_terms(tiling: Tiling) -> tuple[int, ...]:
    """For each slope, which of the terms has its name."""
    names = returned_type(tiling.loss.sums.terms)._fields
    return tuple(names.index(name) for name in tiling.loss.slopes._fields)


def accumulator_variant(tiling: Tiling, sweep_pass: Pass) -> Variant:
    sums, counts = returned_type(sweep_pass.terms), tiling.counts(sweep_pass)
    finds_max = sweep_pass.rescale is not None and not tiling.bounded
    guide_max = finds_max and "guide_e" in tiling.loss.reads
    return Variant(
        sums=sums,
        options=tiling.loss.options_of(sweep_pass),
        rescale=for_triton(sweep_pass.rescale) if finds_max else None,
        guide_max=guide_max,
        counts=counts,
        picks=sweep_pass.picks,
        empty=maths.NO_MAX if sweep_pass.picks else 0.0,  # the sums over no pair
        fields=len(sums._fields) + (len(RowMax._fields) + 1 if counts else finds_max + guide_max),
    )


def norms_variant(tiling: Tiling) -> Variant:
    loss, rows = tiling.loss, tiling.stats_rows
    assert loss.first_pass and loss.norms
    acc = accumulator_variant(tiling, loss.first_pass)
    return Variant(acc=acc, norms=for_triton(loss.norms), row_max_row=rows.row_max, norms_row=rows.norms)
