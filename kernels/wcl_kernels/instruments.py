"""What `check` and `tune` attach to the back ends while they run. No ordinary call sets any of it.

It is state, and not an argument, because it must reach a backward pass through the user's own code and autograd.
The only other state that changes what a back end does is `tiles.tuning`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Disturbance(NamedTuple):
    """Errors that the torch back end puts in on purpose, to show what rounding can do to a call."""

    operands: Callable[[Tensor], Tensor] = torch.clone
    first_slope: float = 1.0  # a factor


watchers: list[list[Any]] = []  # of the whole process, as a backward pass runs on a thread of its own
disturbance: ContextVar[Disturbance | None] = ContextVar("disturbance", default=None)  # of one thread only


@contextlib.contextmanager
def watched() -> Iterator[list[Any]]:
    """Yields a list that gains the `Launch` of every kernel."""
    watchers.append([])
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


@contextlib.contextmanager
def disturbed(errors: Disturbance) -> Iterator[None]:
    token = disturbance.set(errors)
    try:
        yield
    finally:
        disturbance.reset(token)
