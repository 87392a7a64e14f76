"""Handing a loss's maths, and other compile-time choices, to Triton."""

import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from wcl_kernels import expression, op
from wcl_kernels.gpu.device import op as triton_op


@functools.cache
def for_triton(function: Callable[..., Any]) -> Any:
    """The same source as a device function, in a scope where `op`, numbers and other such functions are Triton's."""
    # Triton evaluates annotations, and knows only its own types. Its interpreter looks for the language in the scope.
    scope = function.__globals__ | {"Value": tl.tensor, "Record": tl.tuple, "tl": tl}
    for name in function.__code__.co_names:
        value = scope.get(name)
        if value is op:
            scope[name] = triton_op
        elif isinstance(value, int | float):
            scope[name] = value if triton.knobs.runtime.interpret else tl.constexpr(value)
        elif isinstance(value, types.FunctionType):
            scope[name] = None if value is function else for_triton(value)  # its own name is an attribute of `op`
    return triton.jit(types.FunctionType(function.__code__, scope))


def operation_for_triton(name: str) -> Any:
    """The function of a step of a weight function. A leaf has none."""
    if name in expression.FROM_OP:
        return getattr(triton_op, name)
    return None if name == expression.LEAF else for_triton(expression.OPERATIONS[name])


class Variant:
    """Compile-time choices, by name, that a kernel takes as one constexpr argument.

    Triton tells compiled kernels apart by `cache_key` and by `repr`, so both cover the source of every function here.
    They also cover this package's source, because Triton does not look into the records that a kernel uses.
    """

    def __init__(self, **choices: Any) -> None:
        vars(self).update(choices)
        identity = [_source_digest(), *choices, *map(_identity, choices.values())]
        self.choices, self.cache_key = choices, hashlib.sha256(repr(identity).encode()).hexdigest()

    def but(self, **changes: Any) -> "Variant":
        return Variant(**self.choices | changes)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this variant has no choice {name!r}")

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __repr__(self) -> str:
        return f"Variant_{self.cache_key[:20]}"


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(op.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _identity(value: Any) -> Any:
    if isinstance(value, type):
        return value._fields  # type: ignore[attr-defined]
    if isinstance(value, tuple):
        return [_identity(each) for each in value]
    return getattr(value, "cache_key", value)
