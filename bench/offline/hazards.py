"""Two faults of ptxas that show only in sm_90 machine code, and so escape the PTX runner.

Before CUDA 13.3, it can reuse a register that a product in flight still reads (triton-lang/triton#9433). In 12.8, it
can build a product's descriptor from a uniform register that nothing has written (triton-lang/triton#11366). Both
scans follow every branch both ways.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from bench.offline.counts import Instruction, parse

Registers = frozenset[str]
NONE: Registers = frozenset()
MOST_GROUPS = 8  # no wait leaves more in flight, so older ones need not be told apart
_ONLY_READ = ("BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC")  # their first operand is no result
_PREDICATE_FIRST = ("ATOM", "ATOMG", "LOP3", "SHFL", "ULOP3")  # their result may follow a predicate
_SIZES = {"64": 2, "WIDE": 2, "F64": 2, "128": 4}  # registers in a result, by modifier


class _InFlight(NamedTuple):
    """The registers of some products."""

    factors: Registers = NONE
    accumulators: Registers = NONE

    def joined(self, other: "_InFlight") -> "_InFlight":
        return _InFlight(self.factors | other.factors, self.accumulators | other.accumulators)


def _span(operand: str, count: int, skipped: int = 0) -> Registers:
    """So many registers from the one that an operand starts with. RZ, a predicate and an address give none."""
    found = re.match(r"(U?R)(\d+)", operand)
    return frozenset(f"{found[1]}{int(found[2]) + n}" for n in range(skipped, count)) if found else NONE


def _written(each: Instruction) -> Registers:
    opcode, modifiers, operands = each.opcode, each.modifiers, each.operands
    if opcode in _ONLY_READ:
        return NONE
    if opcode == "HGMMA":  # 64 × N sums, over 128 threads
        count = int(modifiers[0].split("x")[1]) // 2
    elif opcode == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    elif opcode == "CS2R":
        count = 1 if "32" in modifiers else 2
    else:
        count = max((_SIZES.get(modifier, 1) for modifier in modifiers), default=1)
    after_predicate = opcode in _PREDICATE_FIRST and re.match(r"U?P", operands[0])
    return _span(operands[1 if after_predicate else 0], count)


def _factor(product: Instruction) -> Registers:
    """The left one, unless that is in shared memory."""
    return _span(product.operands[1], 4)


def _descriptors(product: Instruction) -> Registers:
    """Two registers for each factor in shared memory. The right one's come last."""
    first = next(operand for operand in product.operands if operand.startswith("gdesc[")).removeprefix("gdesc[")
    return _span(first, 4, skipped=2 if _factor(product) else 0)


def _following(code: list[Instruction], at: int) -> list[int]:
    each = code[at]
    ends = each.opcode in ("BRA", "EXIT", "RET") and not each.conditional
    return [place for place in (None if ends else at + 1, each.target) if place is not None and place < len(code)]


def _after(each: Instruction, groups: tuple[_InFlight, ...]) -> tuple[_InFlight, ...]:
    """The groups of products in flight, oldest first. The last is still open, and no wait covers it."""
    if each.opcode == "HGMMA":
        groups = (*groups[:-1], groups[-1].joined(_InFlight(_factor(each), _written(each))))
        groups += (_InFlight(),) if "gsb0" in each.operands else ()
        return groups if len(groups) <= MOST_GROUPS else (groups[0].joined(groups[1]), *groups[2:])
    if each.opcode == "WARPGROUP" and "DEPBAR" in each.modifiers:
        return groups[-1 - int(each.operands[1], 16) :]
    return groups


def _overwritten_in_flight(code: list[Instruction]) -> Iterator[str]:
    start = (0, (_InFlight(),))
    waiting: list[tuple[int, tuple[_InFlight, ...]]] = [start]
    seen = set(waiting)
    while waiting:
        at, groups = waiting.pop()
        each, written = code[at], _written(code[at])
        for group in groups:  # one product may add to another's accumulators
            if clash := written & (group.factors if each.opcode == "HGMMA" else group.factors | group.accumulators):
                yield f"{each.opcode} at {16 * at:#06x} overwrites {min(clash)} while a product in flight uses it"
        states = {(place, _after(each, groups)) for place in _following(code, at)}
        waiting += states - seen
        seen |= states


def _unwritten_descriptors(code: list[Instruction]) -> Iterator[str]:
    defined = {0: NONE}  # before each instruction, the uniform registers that every path to it has written
    waiting = [0]
    while waiting:
        at = waiting.pop()
        after = defined[at] | {name for name in _written(code[at]) if name.startswith("U")}
        for place in _following(code, at):
            if place not in defined or not defined[place] <= after:
                defined[place] = defined.get(place, after) & after
                waiting.append(place)
    for at, written in defined.items():
        if code[at].opcode == "HGMMA" and (missing := _descriptors(code[at]) - written):
            yield f"HGMMA at {16 * at:#06x} takes its descriptor from {min(missing)} before any write to it"


@functools.lru_cache(64)
def hazards(listing: str) -> tuple[str, ...]:
    code = parse(listing)
    return tuple(sorted({*_overwritten_in_flight(code), *_unwritten_descriptors(code)}))
