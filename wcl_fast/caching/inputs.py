"""Splitting an encoder's inputs into micro-batches."""

import copy
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

Inputs = Tensor | Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass. A list of these is a batch that you have split yourself.

    Args:
        inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments, of any shapes.
        rows: How many rows the encoder returns for them.

    Example:
        >>> from wcl_fast.caching import MicroBatch
        >>> encoder = torch.nn.EmbeddingBag(10, 4)
        >>> short, long = torch.randint(10, (6, 3)), torch.randint(10, (2, 9))
        >>> batch = [MicroBatch(short, rows=6), MicroBatch(long, rows=2)]
        >>> wcl_fast.cached_loss(lambda z: z.square().mean(), [(encoder, batch)], micro_batch=6).backward()
    """

    inputs: Inputs
    rows: int


def is_split(inputs: Inputs) -> bool:
    return isinstance(inputs, list | tuple) and bool(inputs) and all(isinstance(x, MicroBatch) for x in inputs)


def lengths(inputs: Inputs) -> set[int]:
    """Of the tensors or, without any, of the lists."""
    found = values(inputs)
    of_tensors = {len(value) for value in found if isinstance(value, Tensor) and value.ndim}
    return of_tensors or {len(value) for value in found if _has_entries(value)}


def count_rows(inputs: Inputs) -> int:
    found = lengths(inputs)
    if not found:
        raise TypeError(
            "an encoder's inputs must hold a tensor with a batch dimension, or a list with an entry for each row, "
            "as in (texts,)"
        )
    if len(found) > 1:
        raise ValueError(
            f"an encoder's inputs must have equally many rows, got {sorted(found, reverse=True)}. "
            "Split any other layout yourself, into a list of wcl_fast.caching.MicroBatch"
        )
    return found.pop()


def split(inputs: Inputs, sizes: list[int]) -> list[MicroBatch]:
    """`sizes` add up to the batch's rows."""

    def parts(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor) and value.ndim:
            return value.split(sizes)
        if _has_entries(value) and len(value) == sum(sizes):
            return [value[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        return [value] * len(sizes)

    values_by_micro_batch = zip(*map(parts, values(inputs)), strict=True)
    return [MicroBatch(_with_values(inputs, own), size) for own, size in zip(values_by_micro_batch, sizes, strict=True)]


def tensors(inputs: Inputs) -> list[Tensor]:
    return [value for value in values(inputs) if isinstance(value, Tensor)]


def call(encoder: Callable[..., Any], inputs: Inputs, stand_ins: Mapping[Tensor, Tensor]) -> Any:
    """Run the encoder on a copy of the inputs, so that whatever it edits is as it was for the replay."""

    def fresh(value: Any) -> Any:
        if isinstance(value, Tensor):
            return stand_ins.get(value, value).clone()
        return _copy_entries(value)

    copies = _map_arguments(fresh, inputs)
    if isinstance(copies, Tensor):
        return encoder(copies)
    return encoder(**copies) if isinstance(copies, Mapping) else encoder(*copies)


def _copy_entries(value: Any) -> Any:
    """Copy lists, dicts and arrays at any depth, such as a list of lists of tokens. Other objects are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_entries, value))
    if type(value) is dict:
        return {key: _copy_entries(each) for key, each in value.items()}
    return copy.copy(value) if _has_entries(value) else value


def _has_entries(value: Any) -> bool:
    """A list, a tuple or an array with a first dimension."""
    return isinstance(value, list | tuple) or (hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0)


def values(inputs: Inputs) -> list[Any]:
    found: list[Any] = []
    _map_arguments(found.append, inputs)
    return found


def _with_values(inputs: Inputs, own: Sequence[Any]) -> Inputs:
    remaining = iter(own)
    return _map_arguments(lambda _: next(remaining), inputs)


def _map_arguments(function: Callable[[Any], Any], inputs: Inputs) -> Any:
    if isinstance(inputs, Tensor | Mapping):
        return _map(function, inputs)
    if not isinstance(inputs, Collection) or isinstance(inputs, str) or hasattr(inputs, "__array__"):
        raise TypeError(f"an encoder's inputs must be a tensor, a tuple or a mapping, got {type(inputs).__name__}")
    return tuple(_map(function, argument) for argument in inputs)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` inside mappings, and inside sequences that hold tensors. A list of strings is one value."""
    if isinstance(value, Mapping):
        mapped = {key: _map(function, each) for key, each in value.items()}
        return mapped if type(value) is dict else _like(value, mapped)
    if isinstance(value, list | tuple) and _holds_tensor(value):
        entries = [_map(function, each) for each in value]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    return function(value)


def _like(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Keep the class where it can be refilled, since an encoder may read a tokenizer's output by attribute."""
    if not isinstance(mapping, dict | UserDict):
        return items
    refilled = copy.copy(mapping)
    for key, value in items.items():
        refilled[key] = value
    return refilled


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensor, value.values()))
    return any(map(_holds_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)
