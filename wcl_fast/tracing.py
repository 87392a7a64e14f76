"""Hints for `torch.compile`. Its own decorators would import it, and Triton with it, along with this package."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
