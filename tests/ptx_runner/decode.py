"""Statements to closures. Each form of instruction is a pattern for the whole opcode, and a decoder."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.formats import DTYPES, Array, literal, unsigned
from tests.ptx_runner.memory import POISON, SHARED_BASE
from tests.ptx_runner.parse import Entry, Statement
from tests.ptx_runner.report import Unsupported

Step = Callable[[Block], None]
Decoder = Callable[..., Step]
_forms: list[tuple[re.Pattern[str], Decoder, bool]] = []

_SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"] + ["%laneid", "%warpid"]


def form(pattern: str, collective: bool = False) -> Callable[[Decoder], Decoder]:
    """Register a decoder, to be called with an `Op` and the pattern's groups. Collective forms need every thread."""

    def register(decoder: Decoder) -> Decoder:
        _forms.append((re.compile(pattern), decoder, collective))
        return decoder

    return register


@dataclass(frozen=True, slots=True)
class Instruction:
    step: Step | None  # None for a branch
    destination: int
    guard: tuple[int, bool] | None  # a slot, and whether it is negated
    targets: list[tuple[int, np.dtype[Any]]]
    collective: bool


class Program:
    """A kernel ready to run. Registers, constants, parameters and special registers each have a slot."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self.entry, self.threads = entry, threads
        self.kinds = entry.registers | dict.fromkeys(_SPECIAL, "u32") | dict.fromkeys(entry.parameters, "u64")
        self.kinds["_"] = "u32"
        self.slots = {name: slot for slot, name in enumerate(self.kinds)}
        poison = {kind: self._undefined(kind) for kind in set(self.kinds.values())}
        self.initial = [poison[kind] for kind in self.kinds.values()]
        self.narrowest = {"global": 8, "shared": 8}  # bytes, in any access
        self.code = [self._decode(statement) for statement in entry.statements]

    def _undefined(self, kind: str) -> Array:
        dtype = unsigned(kind)
        return np.full(self.threads * dtype.itemsize, 0 if kind == "pred" else POISON, np.uint8).view(dtype)

    def constant(self, value: int, kind: str) -> int:
        name = f"{value}:{unsigned(kind)}"
        if name not in self.slots:
            self.slots[name] = len(self.initial)
            self.initial.append(np.full(self.threads, value, unsigned(kind)))
        return self.slots[name]

    def _decode(self, statement: Statement) -> Instruction:
        op = Op(self, statement)
        guard = (op.source(statement.guard.lstrip("!"), "pred"), "!" in statement.guard) if statement.guard else None
        if statement.opcode in ("bra", "bra.uni"):
            return Instruction(None, self.entry.labels[statement.operands[0]], guard, [], False)
        if statement.opcode in ("ret", "exit"):
            return Instruction(None, len(self.entry.statements), guard, [], False)
        for pattern, decoder, collective in _forms:
            if match := pattern.fullmatch(statement.opcode):
                return Instruction(decoder(op, *match.groups()), 0, guard, op.targets, collective)
        raise op.unknown("instruction")


class Op:
    """What a decoder needs to know about its statement."""

    def __init__(self, program: Program, statement: Statement) -> None:
        self.program, self.statement, self.operands = program, statement, statement.operands
        self.targets: list[tuple[int, np.dtype[Any]]] = []

    def unknown(self, what: str) -> Unsupported:
        return Unsupported(f"{self.program.entry.name}: unknown {what} at {self.statement}")

    def kind(self, operand: str, otherwise: str) -> str:
        """The type that a register was declared with."""
        return self.program.kinds.get(operand, otherwise)

    def source(self, operand: str, kind: str) -> int:
        if operand in self.program.kinds:
            return self.program.slots[operand]
        value = SHARED_BASE if operand == "global_smem" else literal(operand, kind)
        if value is None:
            raise self.unknown(f"operand {operand}")
        return self.program.constant(value, kind)

    def target(self, operand: str) -> int:
        if operand not in self.program.kinds:
            raise self.unknown(f"destination {operand}")
        slot = self.program.slots[operand]
        if operand != "_":
            self.targets.append((slot, unsigned(self.program.kinds[operand])))
        return slot

    def address(self, operand: str, space: str, width: int) -> Callable[[Block], Array]:
        """A reader of the active threads' addresses."""
        self.program.narrowest[space] = min(self.program.narrowest[space], width)
        base, _, displacement = operand.strip("[]").partition("+")
        kind = self.kind(base, "u64")
        slot, dtype, offset = self.source(base, kind), unsigned(kind), int(displacement or "0", 0)
        wrap = 2**32 - 1 if space == "shared" else -1
        return lambda block: (block.registers[slot].view(dtype)[block.active].astype(np.int64) + offset) & wrap

    def lift(self, function: Callable[..., Array], *kinds: str) -> Step:
        """The step that sets the first operand to `function` of the others, viewed as `kinds`."""
        if len(self.operands) != 1 + len(kinds):
            raise self.unknown("number of operands")
        d = self.target(self.operands[0])
        sources = [(self.source(text, kind), DTYPES[kind]) for text, kind in zip(self.operands[1:], kinds, strict=True)]

        def step(block: Block) -> None:
            r = block.registers
            r[d] = function(*[r[slot].view(dtype) for slot, dtype in sources])

        return step
