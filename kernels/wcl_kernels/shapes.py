"""How a problem is cut up for the GPU: its precision, its operands' sizes, and each sweep's tile and programs."""

import math
from typing import Any

from wcl_kernels import runtime, tiles
from wcl_kernels.launch import ceil_div
from wcl_kernels.maths import Pass
from wcl_kernels.problem import Problem, Request, Spec, Sweep
from wcl_kernels.tiles import Tile

# Sizes change from call to call, and must not select another compiled kernel.
SWEEP_SIZES = ["row_start", "row_count", "lowest_column", "column_count", "diagonal", "views"]
SWEEP_SIZES += ["first_row", "first_column", "end_column"]
_NO_DIAGONAL = 2**30


def is_exact(spec: Spec, batch: int, width: int, steep: bool) -> bool:
    """Fast precision is declined where float16's rounding would not average out: over few anchors or few dimensions.

    Rounding errors grow with the logits, and those of rows that are not normalised have no limit.
    """
    few = spec.layout.views * batch < tiles.tuning.fast_from[steep]
    return spec.exact or not spec.normalize or width <= 32 or few


class Shapes(Problem):
    def __init__(self, request: Request) -> None:
        super().__init__(request, tiles.ROW_PADDING)
        self.exact = is_exact(self.spec, request.samples.total, request.width, request.steep)
        self.width, self.guide_width = tiles.padded_width(request.width), tiles.padded_width(request.guide_width)
        self.multiprocessors = runtime.multiprocessors(request.device)
        self.anchor_span = tiles.padded_rows(len(self.sides.first.own))
        # Some refinements rest on the timing model, which knows only the H100. No other sweep takes them.
        self.modelled = runtime.architecture() == 90 and not self.exact

    def is_ruled(self, sweep: Sweep) -> bool:
        """Whether a mask, ids or weights can leave out any pair."""
        return self.has_copies or (sweep.ids and not self.loss.by_id) or bool(self.spec.steps)

    def parts_encoders(self, direction: str, sweep_pass: Pass) -> bool:
        """Whether each program takes only one encoder. It then needs half the shared memory, and two fit on a chip."""
        return self.modelled and direction == "two-way" and sweep_pass.per_encoder and self.width == self.guide_width

    def tile_keys(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> list[str]:
        widest = max(self.width, self.guide_width)
        encoders = 2 if self.guide_width and not self.parts_encoders(direction, sweep_pass) else 1
        ruled = self.is_ruled(sweep)
        return tiles.keys(direction, sweep_pass.name, self.request.bounded, self.exact, widest, encoders, ruled)

    def tile(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> Tile:
        return tiles.choose(runtime.architecture(), self.tile_keys(direction, sweep_pass, sweep))

    def kernel_name(self, direction: str, sweep_pass: Pass, sweep: Sweep) -> str:
        words = ["wcl", direction.replace("-", "_"), sweep_pass.name, "bounded" if self.request.bounded else "shifted"]
        words += ["exact" if self.exact else "fast", *(["ruled"] if self.is_ruled(sweep) else [])]
        return "_".join(words)

    def splits(self, tile: Tile, row_blocks: int, columns: int, waves: int = 1) -> int:
        """How many programs share a row block's columns, so that a small batch still fills the chip."""
        slots = self.multiprocessors * max(1, 8 // tile.warps)
        most = min(ceil_div(columns, tile.columns), tiles.tuning.splits)
        return max(1, min(waves * slots // max(row_blocks, 1), most))

    def sweep_arguments(self, sweep: Sweep, tile: Tile) -> dict[str, Any]:
        """The arguments that the forward and the backward kernel have in common."""
        rows, origin = sweep.rows, sweep.columns.whole.start
        return {
            "stats_stride": self.height,
            "row_start": rows.own.start,
            "row_count": len(rows.own),
            "column_start": origin,
            "lowest_column": sweep.span.start - origin,
            "column_count": sweep.span.stop - origin,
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
    return range((sweep.span.start - origin) // tiles.ROW_PADDING * tiles.ROW_PADDING, sweep.span.stop - origin)


def whole_row_span(width: int) -> int:
    """The block width of a kernel that holds whole rows of embeddings."""
    return 1 << math.ceil(math.log2(tiles.padded_width(width))) if width else 0


def rows_per_block(span: int) -> int:
    """For such a kernel. Two views of that many samples fit in the padding."""
    return max(1, min(tiles.tuning.row_elements // span, tiles.ROW_PADDING // 2))
