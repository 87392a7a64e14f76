"""Hints for `torch.compile`. Its own decorators would import it, and Triton with it, along with this package."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!=", ">=": "<=", ">": "<"}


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

    originals = dict(compare_op_handlers)

    def compare(operator: str, translator: Any, operands: list[Any], keywords: Any) -> Any:
        on_left, on_right = (type(vars(operand).get("value")) is kind for operand in operands)
        if on_left or on_right:
            operands = [specialize_symnode(operand.realize()) for operand in operands]
        if on_right and not on_left:  # PyTorch 2.11 does not ask the right operand
            operator, operands = _MIRRORED[operator], operands[::-1]
        return originals[operator](translator, operands, keywords)

    for operator in _MIRRORED:
        compare_op_handlers[operator] = functools.partial(compare, operator)
