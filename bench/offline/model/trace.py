"""The instructions that one warp runs, in order: every loop unrolled, and optional masking skipped."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from bench.offline.model.sass import Instruction, Unit

_NEEDED = (Unit.TENSOR, Unit.GLOBAL, Unit.COPY, Unit.TMA_EXPECT, Unit.BARRIER)


class Loop(NamedTuple):
    first: int
    last: int


def tensor_loops(code: Sequence[Instruction]) -> list[Loop]:
    """The loops with products, outermost first. After the last exit come only stubs that retry a wait."""
    end = max(at for at, each in enumerate(code) if each.unit is Unit.EXIT)
    if code[end].conditional:  # "exit if done, else jump back"
        end = next(at for at in range(end, len(code)) if code[at].unit is Unit.BRANCH)
    spans = {each.target: at for at, each in enumerate(code[: end + 1]) if each.unit is Unit.BRANCH}
    loops = [Loop(*span) for span in sorted(spans.items()) if span[0] >= 0]
    return [loop for loop in loops if any(each.unit is Unit.TENSOR for each in code[loop.first : loop.last])]


def _straight(code: Sequence[Instruction], first: int, end: int) -> list[Instruction]:
    """One pass. A branch is taken if it stays in the range and skips nothing that every tile needs."""
    path = []
    while first < end:
        each = code[first]
        path.append(each)
        if each.unit is Unit.EXIT and not each.conditional:
            break
        jumps = each.unit is Unit.BRANCH and first < each.target <= end
        if jumps and each.conditional:
            jumps = not any(other.unit in _NEEDED for other in code[first : each.target])
        first = each.target if jumps else first + 1
    return path


def one_pass(code: Sequence[Instruction]) -> list[Instruction]:
    """Through a kernel in which no loop repeats."""
    return _straight(code, 0, len(code))


def _requests(path: Sequence[Instruction]) -> int:
    return sum(each.unit in (Unit.COPY_COMMIT, Unit.TMA_EXPECT) for each in path)


def _without_traffic(path: Sequence[Instruction]) -> list[Instruction]:
    idle = {Unit.COPY: Unit.COPY, Unit.TMA_EXPECT: Unit.OTHER}
    return [each._replace(unit=idle[each.unit], l2_bytes=0) if each.unit in idle else each for each in path]


def outer_and_inner(code: Sequence[Instruction]) -> tuple[Loop, list[Loop]]:
    """The loop over the tiles, and any loops side by side within it, over the width."""
    loops = tensor_loops(code)
    if not loops:
        raise ValueError("the model needs a loop with tensor-core products, and the kernel has none")
    outer, *inner = loops
    if any(loop.last > outer.last for loop in inner) or any(b.first < a.last for a, b in pairwise(inner)):
        raise ValueError(f"the model follows one loop with others side by side within it, and found {loops}")
    return outer, inner


def unrolled(code: Sequence[Instruction], trips: int, inner_trips: int = 1, tma_bytes: int = 0) -> list[Instruction]:
    """The outer loop makes `trips`, and each inner one `inner_trips`. An mbarrier awaits `tma_bytes`."""
    outer, inner = outer_and_inner(code)
    code = [each._replace(l2_bytes=tma_bytes) if each.unit is Unit.TMA_EXPECT else each for each in code]

    def walk(first: int, end: int, loops: Sequence[Loop], count: int) -> list[Instruction]:
        path: list[Instruction] = []
        for loop in loops:
            before = _straight(code, first, loop.first)
            body = walk(loop.first, loop.last + 1, inner if loop == outer else (), inner_trips)
            # A pipelined loop loads some trips ahead, so its last loads are switched off.
            ahead = _requests(before) - sum(each.unit is Unit.TMA_WAIT for each in before)
            idle = min(ahead // max(_requests(body), 1), count)
            path += before + body * (count - idle) + _without_traffic(body) * idle
            first = loop.last + 1
        return path + _straight(code, first, end)

    return walk(0, len(code), [outer], trips)
