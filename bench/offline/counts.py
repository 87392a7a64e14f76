"""Counting the instructions that a warp executes for one tile, from a kernel's disassembly."""

import re
from collections import Counter
from typing import NamedTuple

_LINE = re.compile(r"^(?:(\.L_\w+):|\s*/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([A-Z]\w*)(\S*)([^;]*);)", re.MULTILINE)
_TENSOR = re.compile(r"HG?MMA|UTC\w*MMA")


class Instruction(NamedTuple):
    opcode: str
    target: int | None  # position that a branch jumps to
    conditional: bool
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]


def parse(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    found: list[tuple[str, str, str, str]] = []
    for label, guard, opcode, suffix, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(found)
        else:
            found.append((guard, opcode, suffix, operands))
    code = []
    for guard, opcode, suffix, operands in found:
        label = re.search(r"\.L_\w+", operands) if opcode == "BRA" else None
        conditional = bool(guard or re.search(r"\bU?P\d|\.DIV", suffix + operands))
        modifiers, parts = tuple(suffix.split(".")[1:]), tuple(operands.replace(" ", "").split(","))
        code.append(Instruction(opcode, labels[label[0]] if label else None, conditional, modifiers, parts))
    return code


def tensor_instructions(counts: Counter[str]) -> int:
    return sum(n for opcode, n in counts.items() if _TENSOR.match(opcode))


def _trip(code: list[Instruction], first: int, last: int) -> Counter[str]:
    """One pass from `first` to `last` that does all the tensor work and otherwise as little as it can."""
    cost, step = {last + 1: (0, 0)}, {}
    for at in range(last, first - 1, -1):
        opcode, target, conditional, *_ = code[at]
        ways = [at + 1]
        if target is not None and at < target <= last:
            ways = [target, at + 1] if conditional else [target]
        step[at] = min(ways, key=cost.__getitem__)
        tensor, total = cost[step[at]]
        cost[at] = (tensor - bool(_TENSOR.match(opcode)), total + 1)
    counts: Counter[str] = Counter()
    while first <= last:
        counts[code[first].opcode] += 1
        first = step[first]
    return counts


def per_tile(listing: str, inner_trips: int = 1) -> Counter[str]:
    """Opcodes on the unmasked path through the loop over tiles. Empty for a kernel with no tensor-core loop.

    A loop inside it, over the width, counts `inner_trips` times.
    """
    code = parse(listing)
    # A kernel that needs more tensor memory than there is compiles to a lone trap, with no EXIT.
    end = max((at for at, instruction in enumerate(code) if instruction.opcode == "EXIT"), default=0)
    if code[end].conditional:  # a loop may end with "exit if done, else jump back"
        end = next(at for at in range(end, len(code)) if code[at].target is not None and not code[at].conditional)
    spans: dict[int, int] = {}
    for at, (_, target, conditional, *_) in enumerate(code):
        # After the last EXIT come stubs that retry a barrier and jump back. They are not loops.
        if target is not None and target < at and (conditional or at <= end):
            spans[target] = at
    loops = {span: trip for span in spans.items() if tensor_instructions(trip := _trip(code, *span))}

    def within(inner: tuple[int, int], outer: tuple[int, int]) -> bool:
        return inner != outer and outer[0] <= inner[0] and inner[1] <= outer[1]

    outermost = [span for span in loops if not any(within(span, other) for other in loops)]
    if not outermost:
        return Counter()
    tiles = max(outermost, key=lambda span: (tensor_instructions(loops[span]), -loops[span].total()))
    counts = loops[tiles].copy()
    for span, trip in loops.items():
        if within(span, tiles):
            counts.update({opcode: n * (inner_trips - 1) for opcode, n in trip.items()})
    return counts
