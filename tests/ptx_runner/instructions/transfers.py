"""Loads, stores, asynchronous copies and atomics."""

from collections.abc import Callable

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import DTYPES, Array, bits, flush, narrow, unsigned, widen
from tests.ptx_runner.instructions.moves import fit
from tests.ptx_runner.parse import elements

_HINT = r"ca|cg|cs|cv|lu|wb|wt|nc|weak|L[12]::(?:evict_\w+|no_allocate|\d+B|cache_hint)"
_ORDER = r"global|shared(?:::cta)?|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys"
_DATA = r"[bsuf](?:8|16|32|64)"
_UPDATES: dict[str, Callable[..., Array]] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_UPDATES |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "exch": lambda old, new: new}
_UPDATES |= {"cas": lambda old, expected, new: old + (new - old) * (old == expected)}
_UPDATES |= {"inc": lambda old, most: (old + 1) * (old < most)}


def _space(op: Op, qualifiers: str) -> str:
    if ".shared" not in qualifiers and ".global" not in qualifiers:
        raise op.unknown("address space")
    return "shared" if ".shared" in qualifiers else "global"


def _reader(op: Op, operand: str, kind: str) -> Callable[[Block], Array]:
    """A reader of the active threads' values of a vector operand, as [threads, bytes]."""
    parts = [(op.source(text, kind), unsigned(op.kind(text, kind))) for text in elements(operand)]

    def read(block: Block) -> Array:
        values = np.empty((len(block.threads), len(parts)), unsigned(kind))
        for n, (slot, dtype) in enumerate(parts):
            values[:, n] = block.registers[slot].view(dtype)
        return values[block.active].view(np.uint8)

    return read


def _writer(op: Op, operand: str, kind: str) -> Callable[[Block, Array], None]:
    """The inverse of `_reader`."""
    parts = [(op.target(text), op.kind(text, kind)) for text in elements(operand)]
    dtype = DTYPES[kind] if kind[0] == "s" else unsigned(kind)

    def write(block: Block, payload: Array) -> None:
        values = np.zeros((len(parts), len(block.threads)), dtype)
        values[:, block.active] = payload.view(dtype).T
        for (slot, register), row in zip(parts, values, strict=True):
            block.registers[slot] = fit(row, register)

    return write


def _load(block: Block, space: str, addresses: Array, width: int, warps: Array, atomic: bool = False) -> Array:
    payload = np.empty((len(addresses), width), np.uint8)
    for allocation, part in block.space(space).split(addresses):
        payload[part] = allocation.load(addresses[part], width, warps[part], atomic)
    return payload


@form(r"createpolicy\.fractional\.L2::evict_\w+\.b64")
def _cache_policy(op: Op) -> Step:
    return lambda block: None


@form(rf"ld((?:\.(?:{_ORDER}|{_HINT}))+)(?:\.v([24]))?\.({_DATA})")
def _ld(op: Op, qualifiers: str, count: str | None, kind: str) -> Step:
    space, width = _space(op, qualifiers), int(count or 1) * bits(kind) // 8
    where, write = op.address(op.operands[1], space, width), _writer(op, op.operands[0], kind)
    atomic = any(word in qualifiers for word in (".volatile", ".gpu", ".sys"))

    def step(block: Block) -> None:
        addresses, warps = where(block), block.warps[block.active]
        if atomic:
            block.clocks.observe(addresses, warps, ".acquire" in qualifiers)
        write(block, _load(block, space, addresses, width, warps, atomic))

    return step


@form(rf"st((?:\.(?:global|shared(?:::cta)?|{_HINT}))+)(?:\.v([24]))?\.({_DATA})")
def _st(op: Op, qualifiers: str, count: str | None, kind: str) -> Step:
    space = _space(op, qualifiers)
    where = op.address(op.operands[0], space, int(count or 1) * bits(kind) // 8)
    read = _reader(op, op.operands[1], kind)

    def step(block: Block) -> None:
        addresses, payload, warps = where(block), read(block), block.warps[block.active]
        for allocation, part in block.space(space).split(addresses):
            allocation.store(addresses[part], payload[part], warps[part])

    return step


@form(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16", collective=True)
def _matrices(op: Op, direction: str, number: str, transposed: str | None) -> Step:
    """Lanes 8m to 8m + 7 point at the rows of matrix m. Lane l has elements 2l and 2l + 1 of it in register m."""
    count, threads = int(number), np.arange(op.program.threads)
    pointing = threads[threads % 32 < 8 * count]
    in_memory = np.arange(len(pointing) * 8).reshape(-1, count, 8, 8)
    order = (in_memory.swapaxes(2, 3) if transposed else in_memory).reshape(-1, count, 32, 2).swapaxes(1, 2).ravel()
    registers, address = op.operands if direction == "ld" else reversed(op.operands)
    where, warps = op.address(address, "shared", 16), pointing // 32
    if direction == "ld":
        write = _writer(op, registers, "b32")

        def load(block: Block) -> None:
            halves = block.shared.load(where(block)[pointing], 16, warps).view(np.uint16)
            write(block, halves.take(order).reshape(len(threads), -1))

        return load
    read, inverse = _reader(op, registers, "b32"), order.argsort()

    def store(block: Block) -> None:
        halves = read(block).view(np.uint16).take(inverse)
        block.shared.store(where(block)[pointing], halves.view(np.uint8).reshape(-1, 16), warps)

    return store


@form(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::\d+B)?")
def _copy(op: Op) -> Step:
    width = int(op.operands[2], 0)
    into, out_of = op.address(op.operands[0], "shared", width), op.address(op.operands[1], "global", width)
    size = op.source(op.operands[-1], "u32")

    def step(block: Block) -> None:
        warps, sizes = block.warps[block.active], block.registers[size].view(np.uint32)[block.active]
        payload, whole = np.zeros((len(warps), width), np.uint8), sizes == width
        if sizes[~whole].any():
            block.reporter.refuse("a copy of part of its size")
        if whole.any():
            payload[whole] = _load(block, "global", out_of(block)[whole], width, warps[whole])
        cells, owners = block.shared.start_copy(into(block), width, warps)
        block.copies.open.append(lambda: block.shared.finish_copy(cells, payload, owners))

    return step


@form(rf"(atom|red)((?:\.(?:{_ORDER}|noftz|v[248]|{'|'.join(_UPDATES)}))+)\.({_DATA}|b?f16(?:x2)?)")
def _atomic(op: Op, family: str, qualifiers: str, kind: str) -> Step:
    words, space = set(qualifiers.split(".")), _space(op, qualifiers)
    (name,) = words & set(_UPDATES)
    address, *inputs = op.operands[family == "atom" :]
    width = len(elements(inputs[0])) * bits(kind) // 8
    where, readers = op.address(address, space, width), [_reader(op, text, kind) for text in inputs]
    write = _writer(op, op.operands[0], kind) if family == "atom" else None
    if "cta" in words and space == "global":
        raise op.unknown("scope for a global atomic")

    def combine(*values: Array) -> Array:
        if "f" not in kind:
            return _UPDATES[name](*values)
        wide = [flush(widen(value, kind), kind) if kind == "f32" else widen(value, kind) for value in values]
        return narrow(_UPDATES[name](*wide), kind)

    def step(block: Block) -> None:
        addresses, warps = where(block), block.warps[block.active]
        operands = [read(block).view(DTYPES[kind]) for read in readers]
        before = np.empty_like(operands[0])
        if write:
            block.clocks.observe(addresses, warps, bool(words & {"acquire", "acq_rel"}))
        for allocation, part in block.space(space).split(addresses):
            rows, cells, owners = allocation.locate(addresses[part], width, warps[part])
            allocation.shadow.update(cells, owners)
            table, waiting = (
                allocation.data.view(DTYPES[kind]).reshape(-1, before.shape[1]),
                np.arange(len(warps))[part],
            )
            while len(waiting):  # threads with the same address take turns
                distinct, first = np.unique(rows, return_index=True)
                turn = waiting[first]
                before[turn] = table[distinct]
                table[distinct] = combine(before[turn], *[operand[turn] for operand in operands])
                rows, waiting = np.delete(rows, first), np.delete(waiting, first)
        block.clocks.publish(addresses, warps, bool(words & {"release", "acq_rel"}))
        if write:
            write(block, before)

    return step
