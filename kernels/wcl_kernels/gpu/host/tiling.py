"""How a problem is cut up for the GPU: its precision, its operands' sizes, and each sweep's tile and programs."""

import math
from typing import Any

from wcl_kernels import tiles
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import ceil_div
from wcl_kernels.maths import LOSSES, Pass
from wcl_kernels.problem import Problem, Regime, Request, Shapes, Sweep
from wcl_kernels.tiles import TileConfig

# Sizes change from call to call, and must not select another compiled kernel.
SWEEP_SIZES = ["row_start", "row_count", "lowest_column", "column_count", "diagonal", "views"]
SWEEP_SIZES += ["first_row", "first_column", "end_column"]
_NO_DIAGONAL = 2**30


def is_exact(request: Request, shapes: Shapes, regime: Regime) -> bool:
    """A "fast" call is exact too where float16's rounding would not average out: over few rows or few dimensions.

    Rounding errors grow with the logits, and those of rows that are not normalised have no limit.
    """
    rows = request.layout.views * shapes.samples.total
    if not request.layout.in_batch and shapes.negatives and shapes.pooled:
        rows = min(rows, shapes.negatives.total)
    few = rows < tiles.tuning.fast_from[regime.steep]
    return request.exact or not request.normalize or shapes.width <= 32 or few


def is_early(request: Request, shapes: Shapes, regime: Regime) -> bool:
    """Whether the forward sweep can store the dlogits, which saves wide rows one of four products.

    Their largest is not known yet, so they get a fixed scale. That is too coarse for exact precision, and
    a weight could pass it.
    """
    if not request.allows_early or LOSSES[request.loss].fixed_slopes is None or shapes.dtypes.weights is not None:
        return False
    return shapes.width > tiles.RESIDENT_WIDTHS[-1] and not is_exact(request, shapes, regime)


class Tiling(Problem):
    def __init__(self, request: Request, shapes: Shapes, regime: Regime) -> None:
        super().__init__(request, shapes, regime, tiles.ROW_PADDING, is_early(request, shapes, regime))
        self.exact = is_exact(request, shapes, regime)
        self.width, self.guide_width = tiles.padded_width(shapes.width), tiles.padded_width(shapes.guide_width)
        self.multiprocessors = runtime.multiprocessors(shapes.device)
        self.band_limit = tiles.tuning.band or self.multiprocessors
        self.slot_height = tiles.padded_rows(len(self.sides.first.own))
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

    def is_ruled(self, sweep: Sweep) -> bool:
        """Whether a mask, ids or weights can leave out any pair."""
        return self.has_copies or (sweep.ids and not self.loss.by_id) or bool(self.request.steps)

    def takes_one_encoder(self, direction: str, sweep_pass: Pass) -> bool:
        """Whether each program takes only one encoder. It then needs half the shared memory, and two run at once."""
        return self.modelled and direction == "two-way" and sweep_pass.per_encoder and self.width == self.guide_width

    def slices(self, direction: str, sweep: Sweep, tile: TileConfig) -> int:
        """In how many slices the maths takes a streamed tile's columns: the fewest that leave enough registers."""
        if not (self.modelled and tile.depth and tile.columns >= 128):
            return 1
        if self.early or self.loss.by_id:
            return 8
        return (2 if sweep.rows.anchors else 4) if direction == "backward" and tile.columns == 256 else 1

    def tile_keys(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> list[str]:
        widest = max(self.width, self.guide_width)
        encoders = 2 if self.guide_width and not self.takes_one_encoder(direction, sweep_pass) else 1
        ruled, laden = self.is_ruled(sweep), any(self.ties) or self.shapes.values > 0
        return tiles.keys(direction, sweep_pass.name, self.bounded, self.exact, widest, encoders, ruled, laden)

    def tile(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> TileConfig:
        return tiles.choose(runtime.architecture(), self.tile_keys(direction, sweep_pass, sweep))

    def kernel_name(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> str:
        words = ["wcl", direction.replace("-", "_"), sweep_pass.name, "bounded" if self.bounded else "shifted"]
        words += ["exact" if self.exact else "fast", *(["ruled"] if self.is_ruled(sweep) else [])]
        return "_".join(words)

    def splits(self, tile: TileConfig, row_blocks: int, columns: int, waves: int = 1) -> int:
        """How many programs share a row block's columns, so that a small batch still fills the chip."""
        programs = self.multiprocessors * max(1, 8 // tile.warps)
        most = min(ceil_div(columns, tile.columns), tiles.tuning.splits)
        return max(1, min(waves * programs // max(row_blocks, 1), most))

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
            "diagonal": rows.own.start - rows.whole.start if sweep.matched else _NO_DIAGONAL,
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
