"""How a problem is cut up for the GPU: its precision, its operands' sizes, and each sweep's tile and programs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from wcl_kernels import tiles, workspace
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import ceil_div
from wcl_kernels.maths import LOSSES, Pass
from wcl_kernels.problem import Problem, Regime, Request, Shapes, Sweep
from wcl_kernels.tiles import TileConfig

# Sizes change from call to call, and must not select another compiled kernel.
SWEEP_SIZES = ["row_start", "row_count", "lowest_column", "column_count", "diagonal", "views"]
SWEEP_SIZES += ["first_row", "first_column", "end_column"]
_NO_DIAGONAL = 2**30
_COLUMNS_OF_A_SPLIT = 2048  # so many always repay a program of their own, which few anchors need to fill the chip
_WITHOUT_PRODUCT = TileConfig(32, 128, 64, 8, 1)  # memory limits such a sweep, so one tile serves every GPU


class Window(NamedTuple):
    """The kept cosines, as a sweep sees them. All are multiples of the padding, so they select no other kernel."""

    top: int  # the anchor of their first row
    rows: int
    left: int  # the column at which the sweep's side starts
    columns: int


def is_exact(request: Request, shapes: Shapes, regime: Regime) -> bool:
    """A "fast" call is exact too where float16's rounding would not average out: over few rows or few dimensions."""
    rows = request.layout.views * shapes.samples.total
    if request.layout.targeted:  # here few anchors can be much work, so count that wider rows round less
        rows *= min(shapes.width // 32, 4)
    if not request.layout.in_batch and shapes.negatives and shapes.pooled:
        rows = min(rows, shapes.negatives.total)
    few = rows < tiles.tuning.fast_from[regime.steep]
    return request.exact or shapes.width <= 32 or few


def stores_dlogits(request: Request, shapes: Shapes, regime: Regime) -> bool:
    """Whether the forward sweep can store the dlogits, so that wide rows need not even keep their cosines.

    Their largest is not known yet, so they get a fixed scale. That is too coarse for exact precision, and
    a weight could pass it.
    """
    if not request.allows_early or LOSSES[request.loss].fixed_slopes is None or shapes.dtypes.weights is not None:
        return False
    return shapes.width >= workspace.WIDE_FROM and shapes.samples.size > 0 and not is_exact(request, shapes, regime)


def kept_cosines(request: Request, shapes: Shapes, regime: Regime) -> workspace.Kept | None:
    """A kept cosine takes 16 bits, or 32 if it is exact. So does the dlogit that may take its place."""
    if stores_dlogits(request, shapes, regime):
        return None
    return workspace.what_fits(request, shapes, tiles.ROW_PADDING, 4 if is_exact(request, shapes, regime) else 2)


def is_early(request: Request, shapes: Shapes, regime: Regime) -> bool:
    if not request.allows_early or request.layout.directions == 2:
        return False
    return stores_dlogits(request, shapes, regime) or kept_cosines(request, shapes, regime) is not None


class Tiling(Problem):
    def __init__(self, request: Request, shapes: Shapes, regime: Regime) -> None:
        super().__init__(request, shapes, regime, tiles.ROW_PADDING, is_early(request, shapes, regime))
        self.exact = is_exact(request, shapes, regime)
        self.stores_dlogits = stores_dlogits(request, shapes, regime)
        self.kept = kept_cosines(request, shapes, regime)
        self.banded = self.early and self.kept is not None  # a band of anchors at a time goes forward and backward
        self.width, self.guide_width = tiles.padded_width(shapes.width), tiles.padded_width(shapes.guide_width)
        self.multiprocessors = runtime.multiprocessors(shapes.device)
        self.band_limit = tiles.tuning.band or self.multiprocessors
        self.slot_height = tiles.padded_rows(max(len(side.own) for side in self.anchor_sides))
        # Some refinements rest on the timing model, which knows only the H100. No other sweep takes them.
        self.modelled = runtime.architecture() == 90 and not self.exact
        self.triangle = self._takes_triangle()

    def _takes_triangle(self) -> bool:
        """It pays for terms whose exponentials and dots cost more than the extra sums down the columns."""
        if not (self.layout.symmetric and self.bounded) or self.exact or self.loss.by_id or self.shapes.sharded:
            return False
        sweep, passes = self.sweeps[0], self.loss.passes
        if not self.modelled and (self.is_ruled(sweep) or passes[0].rescale is None):
            return False
        if runtime.architecture() // 10 == 10:  # a thread holds a whole row there, so column sums cost too much
            return False
        for tile in (self.tile("two-way", each, sweep) for each in passes):
            rows = 256 if self.modelled else tile.rows  # so that a smaller tile keeps the same range
            most = tiles.tuning.triangle_bands * self.band_limit * rows
            if not tiles.tuning.triangle_from <= len(sweep.column_range) <= most or tile.rows % tile.columns:
                return False
        return True

    def bands(self) -> list[range]:
        """The anchors of each group, from the first own row."""
        anchors = range(len(self.sides.first.own))
        if not (self.banded and self.kept):
            return [anchors]
        size = tiles.padded_rows(ceil_div(len(anchors), ceil_div(len(anchors), self.kept.rows)))
        return [anchors[top : top + size] for top in anchors[::size]]

    def parts(self, sweep: Sweep, anchors: range) -> dict[Sweep, range]:
        """Some anchors of a sweep, divided into those whose cosines are kept and the rest."""
        if self.kept is None:
            return {sweep: anchors}
        parts = {sweep._replace(kept=True): anchors[: self.kept.rows], sweep: anchors[self.kept.rows :]}
        return {part: rows for part, rows in parts.items() if rows}

    def is_ruled(self, sweep: Sweep) -> bool:
        """Whether a mask, ids or weights can leave out any pair."""
        return self.has_copies or (sweep.ids and not self.loss.by_id) or bool(self.request.steps)

    def takes_one_encoder(self, direction: str, sweep_pass: Pass) -> bool:
        """Whether each program takes only one encoder. It then needs half the shared memory, and two run at once."""
        return self.modelled and direction == "two-way" and sweep_pass.per_encoder and self.width == self.guide_width

    def slices(self, direction: str, sweep: Sweep, tile: TileConfig) -> int:
        """In how many slices the maths takes a streamed tile's columns: the fewest that leave enough registers."""
        if not (self.modelled and tile.depth and tile.columns >= 128 and self.multiplies(direction, sweep)):
            return 1
        if self.stores_dlogits or self.loss.by_id:
            return 8
        if self.loss.sums.picks and tile.columns == 256:
            return 4
        if sweep.kept:
            return 8 if self.is_ruled(sweep) else 4
        return (2 if sweep.rows.anchors else 4) if direction == "backward" and tile.columns == 256 else 1

    def tile_keys(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> list[str]:
        if not self.multiplies(direction, sweep):
            return []
        widest = max(self.width, self.guide_width)
        encoders = 2 if self.guide_width and not self.takes_one_encoder(direction, sweep_pass) else 1
        ruled, laden = self.is_ruled(sweep), any(self.ties) or self.shapes.values > 0
        laden |= direction == "two-way" and self.has_copies and sweep.ids and not sweep.kept
        kinds = {"ruled": ruled, "laden": laden, "kept": sweep.kept, "targeted": self.layout.targeted}
        return tiles.keys(direction, sweep_pass.name, self.bounded, self.exact, widest, encoders, **kinds)

    def multiplies(self, direction: str, sweep: Sweep) -> bool:
        """A backward sweep over kept cosines has no product, unless there is a guide."""
        return direction != "backward" or not sweep.kept or self.guide_width > 0

    def tile(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> TileConfig:
        if not self.multiplies(direction, sweep):
            return _WITHOUT_PRODUCT
        return tiles.choose(runtime.architecture(), self.tile_keys(direction, sweep_pass, sweep))

    def kernel_name(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> str:
        words = ["wcl", direction.replace("-", "_"), sweep_pass.name, "bounded" if self.bounded else "shifted"]
        words += ["exact" if self.exact else "fast", *(["ruled"] if self.is_ruled(sweep) else [])]
        return "_".join([*words, "kept"] if sweep.kept else words)

    def splits(self, tile: TileConfig, row_blocks: int, columns: int, waves: int = 1) -> int:
        """How many programs share a row block's columns, so that a small batch still fills the chip."""
        most = min(ceil_div(columns, tile.columns), max(tiles.tuning.splits, columns // _COLUMNS_OF_A_SPLIT))
        return max(1, min(waves * self._programs(tile) // max(row_blocks, 1), most))

    def common_splits(self, launches: Sequence[tuple[TileConfig, int]], columns: int, waves: int = 1) -> int:
        """For launches with these tiles and row blocks, which write the same slots.

        Where some keep their cosines and some do not, their heights differ, and no choice suits each best.
        """
        if self.kept is None or len(launches) == 1:
            return self.splits(*launches[0], columns, waves)

        def time(splits: int) -> float:
            waves = [ceil_div(blocks * splits, self._programs(tile)) * tile.rows for tile, blocks in launches]
            return sum(waves) / splits

        most = min(tiles.tuning.splits, *(ceil_div(columns, tile.columns) for tile, _ in launches))
        times = {splits: time(splits) for splits in range(1, most + 1)}
        return next(splits for splits in times if times[splits] <= 1.05 * min(times.values()))

    def _programs(self, tile: TileConfig) -> int:
        """That run at once."""
        return self.multiprocessors * max(1, 8 // tile.warps)

    def kept_window(self, sweep: Sweep, top: int) -> Window | None:
        """Where a sweep's pairs lie in the kept cosines, which begin with the row `top`."""
        if not (self.kept and sweep.kept):
            return None
        left = sweep.columns.whole.start - self.sweeps[0].columns.whole.start
        return Window(top=top, rows=self.kept.rows, left=left, columns=self.kept.columns)

    def sweep_arguments(self, sweep: Sweep, tile: TileConfig) -> dict[str, Any]:
        """The arguments that the forward and the backward kernel have in common."""
        rows, origin = sweep.rows, sweep.columns.whole.start
        return {
            "stats_stride": self.height,
            "row_start": rows.own.start,
            "row_count": len(rows.own),
            "column_start": origin,
            "lowest_column": sweep.column_range.start - origin,
            "column_count": sweep.column_range.stop - origin,
            "diagonal": rows.own.start - rows.whole.start + rows.first_sample if sweep.matched else _NO_DIAGONAL,
            "views": self.layout.views,
            "width": self.width,
            "guide_width": self.guide_width,
            "BLOCK_M": tile.rows,
            "BLOCK_N": tile.columns,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "enable_fp_fusion": True,  # without it, WCL takes a fifth more instructions
        }


def visited_columns(sweep: Sweep) -> range:
    """From the start of their side, and from a multiple of any tile's width."""
    origin = sweep.columns.whole.start
    start, stop = sweep.column_range.start - origin, sweep.column_range.stop - origin
    return range(start // tiles.ROW_PADDING * tiles.ROW_PADDING, stop)


def block_width(width: int) -> int:
    """The block width of a kernel that holds whole rows of embeddings."""
    return 1 << math.ceil(math.log2(tiles.padded_width(width))) if width else 0


def rows_per_block(block_d: int) -> int:
    """For such a kernel. Two views of that many samples fit in the padding."""
    return max(1, min(tiles.tuning.row_elements // block_d, tiles.ROW_PADDING // 2))
