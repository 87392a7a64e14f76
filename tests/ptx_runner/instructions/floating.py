"""Floating-point instructions. Most are worked out in float64, and then rounded."""

from collections.abc import Callable

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import FLOAT, Array, flush, narrow, widen
from tests.ptx_runner.instructions.integer import COMPARISONS

_Function = Callable[..., Array]
_EXACT: dict[str, tuple[_Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "min": (np.fmin, 2),
    "max": (np.fmax, 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "sqrt": (np.sqrt, 1),
    "rcp": (np.reciprocal, 1),
    "copysign": (lambda sign, size: np.copysign(size, sign), 2),
    "fma": (lambda a, b, c: a * b + c, 3),
}
# The function, its operands, and about the largest relative and absolute error that PTX documents.
_APPROXIMATE: dict[str, tuple[_Function, int, float, float]] = {
    "ex2.approx": (np.exp2, 1, 2**-22, 0),
    "lg2.approx": (np.log2, 1, 2**-23, 2**-22),
    "rcp.approx": (np.reciprocal, 1, 2**-23, 0),
    "rsqrt.approx": (lambda a: 1 / np.sqrt(a), 1, 2**-22.9, 0),
    "sqrt.approx": (np.sqrt, 1, 2**-23, 0),
    "tanh.approx": (np.tanh, 1, 2**-11, 0),
    "sin.approx": (np.sin, 1, 0, 2**-20.5),
    "cos.approx": (np.cos, 1, 0, 2**-20.5),
    "div.full": (np.divide, 2, 2**-22, 0),
    "div.approx": (lambda a, b: a * flush(1 / b, "f32"), 2, 2**-22, 0),
}


def _of_three(function: _Function) -> _Function:
    return lambda a, b, c: function(function(a, b), c)


def _rounded(function: _Function, kind: str, rounding: str | None, ftz: object, saturate: object = None) -> _Function:
    def apply(*operands: Array) -> Array:
        values = [widen(operand, kind) for operand in operands]
        result = flush(function(*[flush(value, kind) for value in values]), kind) if ftz else function(*values)
        return narrow(np.fmin(np.fmax(result, 0), 1) if saturate else result, kind, rounding)

    return apply


@form(rf"({'|'.join(_EXACT)})(?:\.(r[nzmp]))?(\.ftz)?(\.sat)?(\.NaN)?\.({FLOAT})")
def _exact(op: Op, name: str, rounding: str | None, ftz: str, saturate: str, keep_nan: str, kind: str) -> Step:
    function, count = _EXACT[name]
    if rounding not in (None, "rn") and kind != "f32":
        raise op.unknown("rounding")
    if keep_nan:
        function = np.minimum if name == "min" else np.maximum
    if name in ("min", "max") and len(op.operands) == 4:
        function, count = _of_three(function), 3
    if not kind.startswith("f32") or name == "fma" or ftz or saturate or rounding not in (None, "rn"):
        function = _rounded(function, kind, rounding, ftz, saturate)
    return op.lift(function, *[kind] * count)


def _scatter(x: Array) -> Array:
    """A number in [-1, 1) that depends only on `x`, as the error of a table look-up does."""
    mixed = x.astype(np.float32).view(np.uint32) * np.uint32(0x9E3779B1)
    return ((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)).view(np.int32) / 2.0**31


@form(rf"({'|'.join(_APPROXIMATE)})(\.ftz)?\.({FLOAT})")
def _approximate(op: Op, name: str, ftz: str, kind: str) -> Step:
    function, count, relative, absolute = _APPROXIMATE[name]
    relative = max(relative, 2**-7 if kind.startswith("bf16") else 2**-10 if kind.startswith("f16") else 0)

    def perturbed(*values: Array) -> Array:
        result = function(*values)
        special = ~np.isfinite(result) | (np.frexp(abs(result))[0] == 0.5) | (result == 0)  # exact on a GPU too
        return np.where(special, result, result + _scatter(result) * np.maximum(relative * abs(result), absolute))

    ideal, rough = (op.lift(_rounded(each, kind, None, ftz), *[kind] * count) for each in (function, perturbed))

    def step(block: Block) -> None:
        (rough if block.settings.rough else ideal)(block)

    return step


@form(r"setp\.(?:(eq|ne|lt|le|gt|ge)(u)?|(nan|num))(\.ftz)?\.(f32|f64|b?f16)")
def _compare(op: Op, name: str | None, unordered: str | None, test: str | None, ftz: str | None, kind: str) -> Step:
    def compare(a: Array, b: Array) -> Array:
        if ftz or kind == "bf16":
            a, b = (flush(widen(x, kind), kind) if ftz else widen(x, kind) for x in (a, b))
        nan = np.isnan(a) | np.isnan(b)
        if name is None:
            return nan if test == "nan" else ~nan
        return COMPARISONS[name](a, b) | nan if unordered else COMPARISONS[name](a, b) & ~nan

    return op.lift(compare, kind, kind)
