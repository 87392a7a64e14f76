"""Moves, selections and conversions."""

from collections.abc import Callable

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import DTYPES, INTEGER, Array, bits, flush, narrow, unsigned, widen
from tests.ptx_runner.parse import elements

_WHOLE = r"[su](?:8|16|32|64)"
_SCALAR = r"f32|f64|b?f16"
_TO_WHOLE: dict[str, Callable[[Array], Array]] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def fit(values: Array, register: str) -> Array:
    """Values in a register that may be wider than their type: signed ones are extended by their sign."""
    return values if 8 * values.itemsize == bits(register) else values.astype(unsigned(register))


@form(rf"(?:mov|cvta(?:\.to)?\.global)\.({INTEGER}|f32|f64|pred)")
def _move(op: Op, kind: str) -> Step:
    into, out_of = map(elements, op.operands)
    if out_of[0] in op.program.entry.parameters:  # its address, for which its slot stands
        out_of = [str(op.program.slots[out_of[0]])]
    part = kind if len(into) == len(out_of) else f"u{bits(kind) // max(len(into), len(out_of))}"
    targets, sources = [op.target(x) for x in into], [op.source(x, kind if len(into) > 1 else part) for x in out_of]
    d, a, dtype = targets[0], sources[0], DTYPES[part]

    def copy(block: Block) -> None:
        block.registers[d] = block.registers[a]

    def pack(block: Block) -> None:
        block.registers[d] = np.stack([block.registers[slot].view(dtype) for slot in sources], 1).ravel()

    def unpack(block: Block) -> None:
        parts = block.registers[a].view(dtype).reshape(-1, len(targets)).T.copy()
        for slot, values in zip(targets, parts, strict=True):
            block.registers[slot] = values

    return unpack if len(into) > 1 else pack if len(out_of) > 1 else copy


@form(r"ld\.param(?:::entry)?\.([bsuf](?:8|16|32|64))")
def _parameter(op: Op, kind: str) -> Step:
    name = op.operands[1].strip("[]")
    d, a, register = op.target(op.operands[0]), op.source(name, "u64"), op.kind(op.operands[0], kind)

    def step(block: Block) -> None:
        value = block.registers[a]
        if name not in op.program.entry.parameters:  # a register with a parameter's address
            (slot,) = np.unique(value.view(unsigned(op.kind(name, "u64"))))
            value = block.registers[slot]
        block.registers[d] = fit(value.astype(unsigned(kind)).view(DTYPES[kind]), register)

    return step


@form(rf"selp\.({INTEGER}|f32|f64)")
def _select(op: Op, kind: str) -> Step:
    def select(a: Array, b: Array, chosen: Array) -> Array:
        return np.where(chosen, a, b)

    return op.lift(select, kind, kind, "pred")


@form(rf"cvt\.({_WHOLE})\.({_WHOLE})")
def _resize(op: Op, to: str, kind: str) -> Step:
    register, held = op.kind(op.operands[0], to), f"u{bits(op.kind(op.operands[1], kind))}"
    return op.lift(lambda a: fit(a.astype(DTYPES[kind]).astype(DTYPES[to]), register), held)


@form(rf"cvt\.(r[nz])\.({_SCALAR})\.({_WHOLE})")
def _from_integer(op: Op, rounding: str, to: str, kind: str) -> Step:
    held = f"u{bits(op.kind(op.operands[1], kind))}"
    return op.lift(lambda a: narrow(a.astype(DTYPES[kind]).astype(np.float64), to, rounding), held)


@form(rf"cvt\.(r[nzmp]i)(\.ftz)?(?:\.sat)?\.({_WHOLE})\.({_SCALAR})")
def _to_integer(op: Op, rounding: str, ftz: str | None, to: str, kind: str) -> Step:
    limits, register = np.iinfo(DTYPES[to]), op.kind(op.operands[0], to)

    def convert(a: Array) -> Array:
        whole = np.nan_to_num(_TO_WHOLE[rounding](flush(widen(a, kind), kind) if ftz else widen(a, kind)))
        inside = np.maximum(whole, limits.min).astype(DTYPES[to])
        return fit(np.where(whole >= limits.max, DTYPES[to].type(limits.max), inside), register)

    return op.lift(convert, kind)


@form(rf"cvt(?:\.(r[nz]|r[nzmp]i))?(\.ftz)?(\.sat)?\.({_SCALAR})\.({_SCALAR})")
def _between_floats(op: Op, rounding: str | None, ftz: str | None, saturate: str | None, to: str, kind: str) -> Step:
    def convert(a: Array) -> Array:
        value = flush(widen(a, kind), "f32") if ftz else widen(a, kind)
        if rounding in _TO_WHOLE:
            value = _TO_WHOLE[rounding](value)
        return narrow(np.fmin(np.fmax(value, 0), 1) if saturate else value, to, rounding)

    return op.lift(convert, kind)


@form(r"cvt\.(r[nz])(\.relu)?(\.satfinite)?\.(b?f16x2)\.f32")
def _to_pair(op: Op, rounding: str, relu: str | None, finite: str | None, to: str) -> Step:
    most = np.inf if not finite else 65504.0 if to == "f16x2" else 255 * 2.0**120

    def convert(high: Array, low: Array) -> Array:
        both = np.empty(2 * len(low))
        both[::2], both[1::2] = low, high
        return narrow(both.clip(0 if relu else -most, most) if relu or finite else both, to, rounding)

    return op.lift(convert, "f32", "f32")


@form(r"cvt\.rna\.tf32\.f32")
def _to_tf32(op: Op) -> Step:
    return op.lift(lambda a: np.where(np.isfinite(a.view(np.float32)), a + 0x1000 & 0xFFFFE000, a), "u32")
