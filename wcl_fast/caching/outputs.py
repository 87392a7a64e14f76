"""Joining the outputs of an encoder's micro-batches into those of the whole batch.

Only what the loss function uses must fit together. It gets an `Unusable` in place of anything else.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from wcl_fast.caching import scalars

# All that one forward pass returned, by paths such as "output['logits'][0]".
Run = dict[str, Any]
_ROOT = "output"


class _Container(NamedTuple):
    """One level of a tuple, a list or a mapping."""

    structure: pytree.TreeSpec
    paths: list[str]  # those of its entries


class _Kept(NamedTuple):
    """A tensor of the first run."""

    tensor: Tensor
    had_graph: bool


def unpack(result: Any, path: str = _ROOT) -> Run:
    if isinstance(result, Mapping) and pytree.tree_is_leaf(result):
        result = dict(result)
    if pytree.tree_is_leaf(result):
        return {path: result}
    outermost = id(result)  # pytree keeps `is_leaf` in a reference cycle, which must not hold the result's graph
    entries, structure = pytree.tree_flatten(result, is_leaf=lambda each: id(each) != outermost)
    paths = [f"{path}[{key!r}]" for key in (result if isinstance(result, Mapping) else range(len(entries)))]
    run = {path: _Container(structure, paths)}
    for entry, entry_path in zip(entries, paths, strict=True):
        run |= unpack(entry, entry_path)
    return run


def _pack(run: Run, path: str) -> Any:
    value = run[path]
    if isinstance(value, _Container):
        return value.structure.unflatten([_pack(run, entry_path) for entry_path in value.paths])
    return value


def without_graph(run: Run) -> Run:
    def keep(value: Any) -> Any:
        if isinstance(value, Tensor):
            # The copy lets go of whatever an output is a view of, such as all tokens behind a class token.
            return _Kept(value.detach().clone(), value.requires_grad)
        # Any other object, such as a decoder's cache, may hold the graph.
        return value if isinstance(value, _Container | str | int | float | None) else type(value)

    return {path: keep(value) for path, value in run.items()}


def tensors(run: Run) -> dict[str, Tensor]:
    """The tensors of a run without a graph. Python's numbers become tensors too."""
    numbers = {path: torch.tensor(x, device="cpu") for path, x in run.items() if isinstance(x, int | float)}
    return numbers | {path: value.tensor for path, value in run.items() if isinstance(value, _Kept)}


def had_graph(run: Run, path: str) -> bool:
    return isinstance(run[path], _Kept) and run[path].had_graph


@dataclass(frozen=True)
class Output:
    """A tensor that the loss function can use."""

    path: str
    name: str  # for messages
    has_rows: bool  # if not, it is one number for the whole batch
    had_graphs: list[bool]  # in each micro-batch of the first run


class Layout:
    """How the runs of one pass fit together. `rows` has an entry for each run.

    `refusals` holds, by path, the reasons against outputs that the runs alone do not show to be wrong.
    """

    def __init__(
        self, encoder_name: str, runs: Sequence[Run], rows: Sequence[int], refusals: Mapping[str, str]
    ) -> None:
        if not any(isinstance(value, _Kept) for value in runs[0].values()):
            first = runs[0][_ROOT]
            got = first.structure.type if isinstance(first, _Container) else first
            raise TypeError(
                f"an encoder must return a tensor, or a tuple or a mapping that holds one, but {encoder_name} "
                f"returned {got!r}"
            )
        self.encoder_name, self.rows, self.refusals = encoder_name, rows, refusals
        self.outputs: list[Output] = []
        self.ambiguous: list[str] = []  # the names of outputs that may be rows or one number
        self._others: dict[str, Any] = {}
        self._add(_ROOT, runs)

    def _add(self, path: str, runs: Sequence[Run]) -> None:
        name, parts = f"{path} of {self.encoder_name}", [run[path] for run in runs]
        are_tensors = all(isinstance(part, _Kept) for part in parts)
        misfit = self._misfit_of_tensors(parts) if are_tensors else _misfit(parts)
        if misfit := self.refusals.get(path, misfit):
            self._others[path] = Unusable.because(f"loss_fn uses {name}, which {misfit}")
        elif are_tensors:
            has_rows = have_rows([part.tensor for part in parts], self.rows)
            self.outputs.append(Output(path, name, has_rows, [part.had_graph for part in parts]))
            if len(parts) > 1 and set(self.rows) == {1} and parts[0].tensor.shape == (1,):
                self.ambiguous.append(name)
        else:
            self._others[path] = parts[0]
            for entry_path in parts[0].paths if isinstance(parts[0], _Container) else ():
                self._add(entry_path, runs)

    def _misfit_of_tensors(self, kept: Sequence[_Kept]) -> str | None:
        """Why these do not make up one tensor of the whole batch, if they do not."""
        parts = [each.tensor for each in kept]
        if not have_rows(parts, self.rows):
            if all(part.numel() == 1 for part in parts):
                reason = "is one number for the whole batch, but differs from one micro-batch to another"
                return None if len(parts) == 1 or scalars.are_equal(parts) else f"{reason}. {scalars.REMEDY}"
            part, rows = next((x, rows) for x, rows in zip(parts, self.rows, strict=True) if x.shape[:1] != (rows,))
            return f"has shape {tuple(part.shape)} for {rows} rows. Return a row for each input row, or one number"
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            return (
                f"has rows of the shapes {sorted(shapes)} in different micro-batches. "
                "Pad the inputs alike, or pool inside the encoder"
            )
        return None

    def join(self, runs: Sequence[Run]) -> list[Tensor]:
        """The whole batch's tensor for each of `outputs`."""
        return [
            torch.cat([run[each.path].tensor for run in runs]) if each.has_rows else runs[0][each.path].tensor
            for each in self.outputs
        ]

    def arguments(self, wholes: Sequence[Tensor]) -> list[Any]:
        """The loss's arguments: the encoder's structure around `wholes`, with an outermost tuple or list spread."""
        values = self._others | {each.path: whole for each, whole in zip(self.outputs, wholes, strict=True)}
        result = _pack(values, _ROOT)
        return list(result) if isinstance(result, tuple | list) else [result]


def _misfit(parts: Sequence[Any]) -> str | None:
    """Why values that are not all tensors cannot stand for the whole batch, if they cannot."""
    first = parts[0]
    if isinstance(first, type):
        return f"is of type {first.__name__}. Return tensors, in tuples or mappings"
    if any(type(part) is not type(first) for part in parts) or any(part != first for part in parts[1:]):
        return "differs from one micro-batch to another. Keep one structure, and return what varies as a tensor"
    return None


def have_rows(parts: Sequence[Tensor], rows: Sequence[int]) -> bool:
    return all(part.shape[:1] == (count,) for part, count in zip(parts, rows, strict=True))


class Unusable(Tensor):
    """Takes the place of an output that does not fit together. Any use of it raises an error."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> "Unusable":
        placeholder = torch.tensor(math.nan, device="cpu").as_subclass(cls)
        placeholder.reason = reason
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return "<an output that gradient caching cannot put together from micro-batches>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)).reason)
