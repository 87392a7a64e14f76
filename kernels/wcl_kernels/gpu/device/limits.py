"""The scale of the dlogits in a call that goes a band at a time.

Dlogits pass through float16, in units of a *limit* that none of them exceeds. A band cannot know those of later bands,
and cuBLAS adds them all to one grad_acc. So the limit has room to spare, and if a band passes it all the same, what the
earlier ones have added is scaled down.
"""

import triton
import triton.language as tl

HEADROOM = tl.constexpr(4.0)
PIECE = tl.constexpr(1024)  # elements; a grad_acc's size is a multiple


@triton.jit
def raise_to(limits: tl.tensor, band: int, largest: tl.tensor) -> tl.tuple:
    """Store a band's limit. Returns the one before, which is 0 for the first band, and the new one."""
    before = tl.load(limits + band - 1, band > 0, 0.0)
    limit = tl.where(largest > before, HEADROOM * largest, before)
    tl.store(limits + band, limit)
    return before, limit


@triton.jit
def rescale(grad_accs: tl.tuple, heights: tl.tuple, width: int, limits: tl.tensor, band: int) -> None:
    """If a band has raised the limit, the programs of a launch take the grad_accs to the new one together."""
    before, limit = tl.load(limits + tl.maximum(band - 1, 0)), tl.load(limits + band)
    if before != limit:
        program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        programs = tl.num_programs(0) * tl.num_programs(1)
        for n in tl.static_range(len(grad_accs)):
            for piece in range(program, heights[n] // 16 * (width // 64), programs):
                places = grad_accs[n] + tl.cast(piece, tl.int64) * PIECE + tl.arange(0, PIECE)
                tl.store(places, tl.load(places) * (before / limit))
