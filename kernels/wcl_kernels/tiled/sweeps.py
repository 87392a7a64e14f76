"""The order in which the torch back end visits its tiles, and what it does with each.

A `Cover` is the set of tiles that holds all pairs of a group of anchors. Their losses are known once it is done, so its
tiles can add to the grad_accs at once, from terms that were kept and need no second product.
"""

from typing import NamedTuple

from torch import Tensor

from wcl_kernels import workspace
from wcl_kernels.maths import Pass, RowMax
from wcl_kernels.problem import BySide, Problem, Side, Sweep
from wcl_kernels.tiled.accumulator import Accumulator, accumulator_of, joined, merged, shift_between
from wcl_kernels.tiled.tile import COLUMNS, ROWS, Area, Context, Terms, Tile

LEAST_ALLOWANCE = 64 * 2**20  # bytes, by default


class TileSizes(NamedTuple):
    """All are even. A CPU wants tiles that stay in its cache, and an accelerator wants few launches."""

    square: int  # where the columns are summed too
    strip_rows: int
    strip_columns: int


CPU_TILES = TileSizes(768, 256, 2048)
DEVICE_TILES = TileSizes(2048, 1024, 4096)


class Cover(NamedTuple):
    areas: list[Area]
    anchors: list[range]
    two_way: bool  # the tiles' columns are anchors of the group too


def _pieces(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _squares(sweep: Sweep, size: int) -> list[Area]:
    """They cover the pairs, or their upper triangle if the sweep is symmetric."""
    areas = [
        Area(sweep, rows, columns)
        for rows in _pieces(sweep.rows.own, size)
        for columns in _pieces(sweep.column_range, size)
    ]
    return [area for area in areas if not sweep.symmetric or area.rows.start <= area.columns.start]


def _strips(side: Side, sweeps: list[Sweep], sizes: TileSizes) -> list[Cover]:
    longest = max([1, *(len(sweep.column_range) for sweep in sweeps)])
    height = max(sizes.strip_rows, sizes.strip_rows * sizes.strip_columns // longest // 2 * 2)
    return [
        Cover(
            [
                Area(sweep, rows, columns)
                for sweep in sweeps
                for columns in _pieces(sweep.column_range, sizes.strip_columns)
            ],
            [rows],
            False,
        )
        for rows in _pieces(side.own, height)
    ]


def covers(problem: Problem, sizes: TileSizes) -> list[Cover]:
    """Strips of whole rows, unless a square tile can serve its columns too.

    With two passes before the backward one, the upper triangle would be made three times, and strips are cheaper.
    """
    sweeps, layout = problem.forward_sweeps(), problem.layout
    triangle = layout.symmetric and not (problem.loss.first_pass and problem.early)
    if problem.mutual and (triangle or layout.directions == 2):
        return [Cover(_squares(sweeps[0], sizes.square), [side.own for side in problem.anchor_sides], True)]
    return [
        cover
        for side in problem.anchor_sides
        for cover in _strips(side, [sweep for sweep in sweeps if sweep.rows is side], sizes)
    ]


def backward_areas(problem: Problem, sizes: TileSizes) -> list[Area]:
    return [area for sweep in problem.backward_sweeps(share_blocks=True) for area in _squares(sweep, sizes.square)]


def allowance(problem: Problem) -> int:
    """The bytes of tiles that are kept from one pass to the next. The rest are made again."""
    request = problem.request
    if request.workspace is not None:
        return request.workspace
    columns = 0 if problem.layout.symmetric else workspace.candidate_columns(request, problem.shapes, 1)
    return max(LEAST_ALLOWANCE, workspace.workspace_bytes(request, columns))


class Kept:
    """What one pass leaves for the next, as far as it fits."""

    def __init__(self, allowance: int) -> None:
        self.tiles: dict[Area, Tile] = {}
        self.terms: dict[Area, dict[int, Terms]] = {}
        self.free = allowance

    def take_tile(self, context: Context, area: Area) -> Tile:
        if area not in self.tiles:
            return Tile(context, area)
        self.free += self.tiles[area].size
        return self.tiles.pop(area)

    def offer_tile(self, tile: Tile) -> None:
        if tile.size <= self.free:
            self.free -= tile.size
            self.tiles[tile.area] = tile

    def offer_terms(self, context: Context, area: Area, found: dict[int, Terms]) -> None:
        """Only the terms that have a slope are needed again."""
        sloped = context.problem.loss.slopes._fields
        unused = {name: None for name in found[ROWS].values._fields if name not in sloped}
        found = {dim: terms._replace(values=terms.values._replace(**unused)) for dim, terms in found.items()}
        held = [x for terms in found.values() for x in (*terms.values, *(terms.row_max or ()), terms.candidates)]
        size = sum({id(x): x.nbytes for x in held if x is not None}.values())
        if size <= self.free:
            self.free -= size
            self.terms[area] = found


def _terms_by_direction(tile: Tile, sweep_pass: Pass, dims: list[int], finds_max: bool) -> dict[int, Terms]:
    tile.leave_out_own_samples(sweep_pass)
    first = tile.terms(sweep_pass, dims[0], finds_max)
    others = {dim: first if first.undirected else tile.terms(sweep_pass, dim, finds_max) for dim in dims[1:]}
    return {dims[0]: first, **others}


def _on_diagonal(area: Area) -> bool:
    return area.sweep.symmetric and area.rows == area.columns


def accumulate(context: Context, cover: Cover, sweep_pass: Pass, kept: Kept) -> Accumulator | None:
    """One pass over a cover, for all its anchors in order. None if they have no candidates."""
    problem = context.problem
    accumulators: dict[int, Accumulator] = {}  # by their first anchor
    for area in cover.areas:
        tile = kept.take_tile(context, area)
        dims = [ROWS, COLUMNS] if cover.two_way and not _on_diagonal(area) else [ROWS]
        found = _terms_by_direction(tile, sweep_pass, dims, finds_max=True)
        for dim, terms in found.items():
            start, acc = area.anchors(dim).start, accumulator_of(terms, sweep_pass, dim)
            accumulators[start] = (
                merged(accumulators[start], acc, sweep_pass, context.numbers.options) if start in accumulators else acc
            )
        if sweep_pass is not problem.loss.sums:
            kept.offer_tile(tile)
        elif problem.early:
            kept.offer_terms(context, area, found)
    return joined([accumulators[start] for start in sorted(accumulators)]) if accumulators else None


def _slopes(context: Context, terms: Terms, anchors: range, dim: int) -> dict[str, Tensor]:
    """By the name of their term. Terms that were kept relative to their tile's own maxima get slopes to match."""
    problem = context.problem
    slopes = context.record(problem.loss.slopes, problem.stats_rows.slopes, anchors, dim)._asdict()
    if terms.row_max is None or problem.loss.sums.rescale is None:
        return slopes
    own = RowMax(*(row_max.unsqueeze(dim) for row_max in terms.row_max))
    shift = shift_between(own, context.record(RowMax, problem.stats_rows.row_max, anchors, dim))
    as_sums = type(terms.values)(*(slopes.get(name, 0.0) for name in terms.values._fields))
    rescaled = problem.loss.sums.rescale(as_sums, shift, context.numbers.options)
    return {name: getattr(rescaled, name) for name in slopes}


def _dlogits(context: Context, area: Area, found: dict[int, Terms]) -> Tensor:
    """Σ slope · term, over the directions. It uses the terms up."""
    slopes = {dim: _slopes(context, terms, area.anchors(dim), dim) for dim, terms in found.items()}
    products = [(getattr(found[dim].values, name), slope) for dim in found for name, slope in slopes[dim].items()]
    (term, slope), *others = products
    total = term * slope if any(other is term for other, _ in others) else term.mul_(slope)
    for term, slope in others:
        total.addcmul_(term, slope)
    return total


def backward_area(
    context: Context,
    area: Area,
    dims: list[int],
    found: dict[int, Terms] | None,
    grad_accs: BySide,
    bias_acc: Tensor | None = None,
) -> None:
    """Add to the grad_accs what the anchors in the directions `dims` owe to a tile's pairs."""
    sweep, columns_too = area.sweep, area.sweep.mutual and area.sweep.columns.needs_grad
    both_ways = _on_diagonal(area) and COLUMNS in dims
    dims = [ROWS] if both_ways else dims
    found = found or _terms_by_direction(Tile(context, area), context.problem.loss.sums, dims, finds_max=False)
    if both_ways and found[ROWS].undirected:  # adding the second direction then costs less than a second product
        found, columns_too = {ROWS: found[ROWS], COLUMNS: found[ROWS]}, False
    dlogits = _dlogits(context, area, found)
    if bias_acc is not None:
        start = area.columns.start - sweep.columns.whole.start
        bias_acc[start : start + len(area.columns), 0] += dlogits.sum(COLUMNS)

    def add(side: Side, own: range, matrix: Tensor, others: range) -> None:
        total = getattr(grad_accs, side.name)[0, own.start - side.own.start : own.stop - side.own.start]
        total.addmm_(matrix, context.operands.main[others.start : others.stop])

    if sweep.rows.needs_grad:
        add(sweep.rows, area.rows, dlogits, area.columns)
    if columns_too:
        add(sweep.columns, area.columns, dlogits.T, area.rows)
