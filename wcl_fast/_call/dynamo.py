"""Hints for `torch.compile`. Its own decorators would import it, and Triton with it, along with this package."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
_MIRRORED = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.eq: operator.eq,
    operator.ne: operator.ne,
    operator.ge: operator.le,
    operator.gt: operator.lt,
}


def constant_when_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.assume_constant_result`: called once while tracing, and not traced into."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`: the graph breaks here, and the function runs eagerly."""
    return torch._disable_dynamo(function)


@constant_when_compiled
def specialise_numbers_compared_with(kind: type) -> bool:
    """Call while compiling, so that a number compared with an instance of `kind` is a constant of the graph.

    Dynamo makes a symbol of a number that has changed. It then fails on `instance > symbol`, and takes
    `instance == symbol` for False, without asking the instance. So this wraps one of its methods, for the whole
    process. No other comparison is touched. It returns False if this PyTorch lacks the private names that it needs.
    """
    try:
        _wrap_comparisons(kind)
    except (ImportError, AttributeError):
        return False
    return True


@functools.cache
def _wrap_comparisons(kind: type) -> None:
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.utils import specialize_symnode
    from torch._dynamo.variables.builtin import BuiltinVariable
    from torch._dynamo.variables.tensor import supported_comparison_ops

    original = BuiltinVariable.call_function

    def call_function(builtin: BuiltinVariable, tx: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn in _MIRRORED and len(args) == 2:
            on_left, on_right = (type(vars(operand).get("value")) is kind for operand in args)
            if on_left or on_right:
                args = [specialize_symnode(operand.realize()) for operand in args]
            if on_right and not on_left:  # PyTorch 2.11 does not ask the right operand
                builtin, args = BuiltinVariable(_MIRRORED[builtin.fn]), args[::-1]
        return original(builtin, tx, args, kwargs)

    BuiltinVariable.call_function = call_function  # type: ignore[method-assign,assignment]
    # `operator.lt(a, b)` now reaches the wrapper. For `a < b`, Dynamo has kept the original method in a table.
    for sign, comparison in supported_comparison_ops.items():
        if comparison in _MIRRORED:
            compare_op_handlers[sign] = BuiltinVariable(comparison).call_function
