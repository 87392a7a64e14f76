"""Integer, bitwise and predicate instructions."""

from collections.abc import Callable

import numpy as np

from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import DTYPES, INTEGER, Array, bits


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # towards zero


_BINARY: dict[str, Callable[..., Array]] = {"add": np.add, "sub": np.subtract, "mul.lo": np.multiply}
_BINARY |= {"div": _quotient, "rem": np.fmod, "min": np.minimum, "max": np.maximum}
_BINARY |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UNARY: dict[str, Callable[..., Array]] = {"neg": np.negative, "abs": np.abs, "not": np.invert}
COMPARISONS: dict[str, Callable[..., Array]] = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater}
COMPARISONS |= {"le": np.less_equal, "ge": np.greater_equal}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@form(rf"(add|sub|mul\.lo|div|rem|min|max|and|or|xor)\.({INTEGER}|pred)")
def _binary(op: Op, name: str, kind: str) -> Step:
    return op.lift(_BINARY[name], kind, kind)


@form(rf"(neg|abs|not)\.({INTEGER}|pred)")
def _unary(op: Op, name: str, kind: str) -> Step:
    return op.lift(_UNARY[name], kind)


@form(rf"mad\.lo\.({INTEGER})")
def _multiply_add(op: Op, kind: str) -> Step:
    return op.lift(lambda a, b, c: a * b + c, kind, kind, kind)


@form(r"(mul|mad)\.wide\.([su](?:16|32))")
def _wide(op: Op, name: str, kind: str) -> Step:
    wide = f"{kind[0]}{2 * bits(kind)}"
    return op.lift(lambda a, b, c=0: a.astype(DTYPES[wide]) * b + c, kind, kind, *[wide] * (name == "mad"))


@form(rf"mul\.hi\.({INTEGER})")
def _high(op: Op, kind: str) -> Step:
    return op.lift(lambda a, b: (a.astype(object) * b.astype(object) >> bits(kind)).astype(a.dtype), kind, kind)


@form(rf"(shl|shr)\.({INTEGER})")
def _shift(op: Op, name: str, kind: str) -> Step:
    shift, most = np.left_shift if name == "shl" else np.right_shift, bits(kind)
    return op.lift(lambda a, n: shift(a, np.minimum(n, most).astype(a.dtype)), kind, "u32")


@form(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(op: Op, direction: str, mode: str) -> Step:
    def shift(low: Array, high: Array, count: Array) -> Array:
        both, count = high.astype(np.uint64) << 32 | low, count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (both << count >> 32 if direction == "l" else both >> count).astype(np.uint32)

    return op.lift(shift, "u32", "u32", "u32")


@form(r"bfe\.([su](?:32|64))")
def _extract(op: Op, kind: str) -> Step:
    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        spare = bits(kind) - np.minimum(length, bits(kind))
        return a >> start << spare >> spare

    return op.lift(extract, kind, "u32", "u32")


@form(r"bfi\.(b32|b64)")
def _insert(op: Op, kind: str) -> Step:
    def insert(a: Array, b: Array, start: Array, length: Array) -> Array:
        field = ((np.ones_like(a) << (length & 255)) - 1) << (start & 255)
        return b & ~field | a << (start & 255) & field

    return op.lift(insert, kind, kind, "u32", "u32")


@form(r"prmt\.b32")
def _permute(op: Op) -> Step:
    def permute(low: Array, high: Array, control: Array) -> Array:
        choices = control[:, None] >> np.arange(0, 16, 4) & 15
        chosen = np.take_along_axis(np.stack([low, high], 1).view(np.int8), choices & 7, 1)
        return np.where(choices & 8, chosen >> 7, chosen).ravel()

    return op.lift(permute, "u32", "u32", "u32")


@form(r"lop3\.b32")
def _logic(op: Op) -> Step:
    def apply(a: Array, b: Array, c: Array, table: Array) -> Array:
        terms = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8)]
        return np.bitwise_or.reduce([term * (table >> n & 1) for n, term in enumerate(terms)])

    return op.lift(apply, "u32", "u32", "u32", "u32")


@form(r"(popc|clz)\.(b32|b64)")
def _count_bits(op: Op, name: str, kind: str) -> Step:
    count = int.bit_count if name == "popc" else lambda value: bits(kind) - value.bit_length()
    return op.lift(lambda a: np.array([count(value) for value in a.tolist()], np.uint32), kind)


@form(rf"setp\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs)\.({INTEGER})")
def _compare(op: Op, name: str, kind: str) -> Step:
    return op.lift(COMPARISONS[_UNSIGNED.get(name, name)], kind, kind)
