"""Hints for `torch.compile`. Its own decorators would import it, and Triton with it, along with this package."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def constant_when_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.assume_constant_result`: called once while tracing, and not traced into."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`: the graph breaks here, and the function runs eagerly."""
    return torch._disable_dynamo(function)


@constant_when_compiled
def specialise_numbers_compared_with(kind: type) -> None:
    """Call while compiling, so that a number compared with an instance of `kind` is a constant of the graph.

    Dynamo makes a symbol of a number that has changed. It then fails on `instance > symbol`, and takes
    `instance == symbol` for False, without asking the instance. No other comparison is touched.
    """
    _wrap_comparisons(kind)


@functools.cache
def _wrap_comparisons(kind: type) -> None:
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.utils import specialize_symnode

    def compare(original: Callable[..., Any], translator: Any, operands: list[Any], keywords: Any) -> Any:
        if any(type(vars(operand).get("value")) is kind for operand in operands):
            operands = [specialize_symnode(operand.realize()) for operand in operands]
        return original(translator, operands, keywords)

    for operator in ("<", "<=", "==", "!=", ">", ">="):
        compare_op_handlers[operator] = functools.partial(compare, compare_op_handlers[operator])
