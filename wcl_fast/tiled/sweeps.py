"""The order in which the torch back end visits its tiles, and what it does with each.

A *group* is a set of tiles that holds all pairs of some anchors. Their losses are known once the group is done, so
the group's tiles can give their pulls at once, from terms that were kept and need no second product.
"""

from typing import NamedTuple

from torch import Tensor

from wcl_fast.tiled.tally import Tally, joined, merged, shift_between, tally_of
from wcl_fast.tiled.tile import COLUMNS, ROWS, Area, Terms, Tile, Work
from wcl_kernels.maths import Pass, Peaks
from wcl_kernels.problem import BySide, Problem, Side, Sweep

ALLOWANCE = 64 * 2**20  # bytes of tiles kept from one pass to the next; the rest are made again


class TileSizes(NamedTuple):
    """All are even. A CPU wants tiles that stay in its cache, and an accelerator wants few launches."""

    square: int  # where the columns are summed too
    strip_rows: int
    strip_columns: int


CPU_TILES = TileSizes(768, 256, 2048)
DEVICE_TILES = TileSizes(2048, 1024, 4096)


class Group(NamedTuple):
    areas: list[Area]
    anchors: list[range]
    two_way: bool  # the tiles' columns are anchors of the group too


def _pieces(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def _squares(sweep: Sweep, size: int) -> list[Area]:
    """They cover the pairs, or their upper triangle if the sweep is symmetric."""
    areas = [
        Area(sweep, rows, columns) for rows in _pieces(sweep.rows.own, size) for columns in _pieces(sweep.span, size)
    ]
    return [area for area in areas if not sweep.symmetric or area.rows.start <= area.columns.start]


def _strips(side: Side, sweeps: list[Sweep], sizes: TileSizes) -> list[Group]:
    longest = max([1, *(len(sweep.span) for sweep in sweeps)])
    height = max(sizes.strip_rows, sizes.strip_rows * sizes.strip_columns // longest // 2 * 2)
    return [
        Group(
            [Area(sweep, rows, columns) for sweep in sweeps for columns in _pieces(sweep.span, sizes.strip_columns)],
            [rows],
            False,
        )
        for rows in _pieces(side.own, height)
    ]


def forward_groups(problem: Problem, sizes: TileSizes) -> list[Group]:
    """Strips of whole rows, unless a square tile can serve its columns too.

    With two passes before the pulls, the upper triangle would be made three times, and strips are cheaper.
    """
    sweeps, layout = problem.forward_sweeps(), problem.layout
    triangle = layout.symmetric and not (problem.loss.first_pass and problem.request.early)
    if not problem.request.sharded and (triangle or layout.directions == 2):
        return [Group(_squares(sweeps[0], sizes.square), [side.own for side in problem.anchor_sides], True)]
    return [
        group
        for side in problem.anchor_sides
        for group in _strips(side, [sweep for sweep in sweeps if sweep.rows is side], sizes)
    ]


def backward_areas(problem: Problem, sizes: TileSizes) -> list[Area]:
    return [area for sweep in problem.backward_sweeps(share_blocks=True) for area in _squares(sweep, sizes.square)]


class Kept:
    """What one pass leaves for the next, as far as it fits."""

    def __init__(self) -> None:
        self.tiles: dict[Area, Tile] = {}
        self.terms: dict[Area, dict[int, Terms]] = {}
        self.free = ALLOWANCE

    def take_tile(self, work: Work, area: Area) -> Tile:
        if area not in self.tiles:
            return Tile(work, area)
        self.free += self.tiles[area].size
        return self.tiles.pop(area)

    def offer_tile(self, tile: Tile) -> None:
        if tile.size <= self.free:
            self.free -= tile.size
            self.tiles[tile.area] = tile

    def offer_terms(self, work: Work, area: Area, found: dict[int, Terms]) -> None:
        """Only the terms that have a slope are needed again."""
        sloped = work.problem.loss.slopes._fields
        unused = {name: None for name in found[ROWS].values._fields if name not in sloped}
        found = {dim: terms._replace(values=terms.values._replace(**unused)) for dim, terms in found.items()}
        held = [x for terms in found.values() for x in (*terms.values, *(terms.peaks or ()), terms.candidates)]
        size = sum({id(x): x.nbytes for x in held if x is not None}.values())
        if size <= self.free:
            self.free -= size
            self.terms[area] = found


def _terms_by_direction(tile: Tile, sweep_pass: Pass, dims: list[int], finds_peaks: bool) -> dict[int, Terms]:
    tile.leave_out_own_samples(sweep_pass)
    first = tile.terms(sweep_pass, dims[0], finds_peaks)
    others = {dim: first if first.undirected else tile.terms(sweep_pass, dim, finds_peaks) for dim in dims[1:]}
    return {dims[0]: first, **others}


def _on_diagonal(area: Area) -> bool:
    return area.sweep.symmetric and area.rows == area.columns


def tally_group(work: Work, group: Group, sweep_pass: Pass, kept: Kept) -> Tally | None:
    """One pass over a group, for all its anchors in order. None if they have no candidates."""
    problem = work.problem
    tallies: dict[int, Tally] = {}  # by their first anchor
    for area in group.areas:
        tile = kept.take_tile(work, area)
        dims = [ROWS, COLUMNS] if group.two_way and not _on_diagonal(area) else [ROWS]
        found = _terms_by_direction(tile, sweep_pass, dims, finds_peaks=True)
        for dim, terms in found.items():
            start, tally = area.anchors(dim).start, tally_of(terms, sweep_pass, dim)
            tallies[start] = (
                merged(tallies[start], tally, sweep_pass, work.numbers.options) if start in tallies else tally
            )
        if sweep_pass is not problem.loss.sums:
            kept.offer_tile(tile)
        elif problem.request.early:
            kept.offer_terms(work, area, found)
    return joined([tallies[start] for start in sorted(tallies)]) if tallies else None


def _slopes(work: Work, terms: Terms, anchors: range, dim: int) -> dict[str, Tensor]:
    """By the name of their term. Terms that were kept in units of their tile's own peaks get slopes to match."""
    problem = work.problem
    slopes = work.record(problem.loss.slopes, problem.stats_rows.slopes, anchors, dim)._asdict()
    if terms.peaks is None or problem.loss.sums.rescale is None:
        return slopes
    own = Peaks(*(peak.unsqueeze(dim) for peak in terms.peaks))
    shift = shift_between(own, work.record(Peaks, problem.stats_rows.peaks, anchors, dim))
    as_sums = type(terms.values)(*(slopes.get(name, 0.0) for name in terms.values._fields))
    rescaled = problem.loss.sums.rescale(as_sums, shift, work.numbers.options)
    return {name: getattr(rescaled, name) for name in slopes}


def _coefficients(work: Work, area: Area, found: dict[int, Terms]) -> Tensor:
    """Σ slope · term, over the directions. It uses the terms up."""
    slopes = {dim: _slopes(work, terms, area.anchors(dim), dim) for dim, terms in found.items()}
    parts = [(getattr(found[dim].values, name), slope) for dim in found for name, slope in slopes[dim].items()]
    (term, slope), *others = parts
    total = term * slope if any(other is term for other, _ in others) else term.mul_(slope)
    for term, slope in others:
        total.addcmul_(term, slope)
    return total.to(work.product_dtype)


def pull_area(work: Work, area: Area, dims: list[int], found: dict[int, Terms] | None, pulls: BySide) -> None:
    """Add to the pulls what the anchors in the directions `dims` owe to a tile's pairs."""
    sweep, pull_columns = area.sweep, area.sweep.mutual and area.sweep.columns.pulled
    both_ways = _on_diagonal(area) and COLUMNS in dims
    dims = [ROWS] if both_ways else dims
    found = found or _terms_by_direction(Tile(work, area), work.problem.loss.sums, dims, finds_peaks=False)
    if both_ways and found[ROWS].undirected:  # adding the second direction then costs less than a second product
        found, pull_columns = {ROWS: found[ROWS], COLUMNS: found[ROWS]}, False
    coefficients = _coefficients(work, area, found)

    def add(side: Side, own: range, matrix: Tensor, others: range) -> None:
        total = getattr(pulls, side.name)[0, own.start - side.own.start : own.stop - side.own.start]
        total.addmm_(matrix, work.block(work.operands.main, others))

    if sweep.rows.pulled:
        add(sweep.rows, area.rows, coefficients, area.columns)
    if pull_columns:
        add(sweep.columns, area.columns, coefficients.T, area.rows)
