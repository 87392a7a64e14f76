"""Joining the outputs of an encoder's micro-batches into those of the whole batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Outputs:
    """What an encoder returned: its tensors, and the structure around them."""

    tensors: list[Tensor]
    names: list[str]  # the tensors', for messages
    have_graphs: list[bool]  # whether each required a gradient when it was returned
    constants: dict[int, Any]  # what is not a tensor, by its place among the structure's leaves
    structure: pytree.TreeSpec

    @classmethod
    def of(cls, result: Any, encoder_name: str) -> "Outputs":
        if isinstance(result, Mapping) and pytree.tree_is_leaf(result):
            result = dict(result)
        leaves, structure = pytree.tree_flatten(result)
        tensors, names, constants = [], [], {}
        for place, (key, leaf) in enumerate(zip(_outermost_keys(result), leaves, strict=True)):
            name = f"output{key} of {encoder_name}"
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                names.append(name)
            elif isinstance(leaf, str | int | float | None):
                constants[place] = leaf
            else:
                raise TypeError(
                    f"an encoder must return a tensor, or a tuple or a mapping of tensors, but {name} is of type "
                    f"{type(leaf).__name__}. Leave it out: a transformers decoder takes use_cache=False"
                )
        if not tensors:
            raise TypeError(f"an encoder must return a tensor, but {encoder_name} returned {result!r}")
        return cls(tensors, names, [tensor.requires_grad for tensor in tensors], constants, structure)

    def check_matches(self, other: "Outputs") -> None:
        if self.structure != other.structure or self.constants != other.constants:
            raise ValueError(
                "an encoder must return the same structure for every micro-batch, and whatever varies as a tensor, "
                f"got {self.names} with {list(self.constants.values())} and then "
                f"{other.names} with {list(other.constants.values())}"
            )

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The loss's arguments: this structure around other tensors, with an outermost tuple or list spread."""
        remaining = iter(tensors)
        places = range(self.structure.num_leaves)
        leaves = [self.constants[place] if place in self.constants else next(remaining) for place in places]
        result = pytree.tree_unflatten(leaves, self.structure)
        return list(result) if isinstance(result, tuple | list) else [result]


def _outermost_keys(result: Any) -> list[str]:
    """For each leaf, the subscript that leads towards it. Not every `ModelOutput` gives pytree its keys."""
    if not isinstance(result, Mapping | tuple | list):
        return [""] * len(pytree.tree_leaves(result))
    entries = result.items() if isinstance(result, Mapping) else enumerate(result)
    return [f"[{key!r}]" for key, value in entries for _ in pytree.tree_leaves(value)]


def has_rows(name: str, parts: Sequence[Tensor], rows: Sequence[int]) -> bool:
    """Whether an output has a row for each input row. If not, it must be one number, such as a logit scale."""
    misfits = [(part, count) for part, count in zip(parts, rows, strict=True) if part.shape[:1] != (count,)]
    if misfits and any(part.numel() != 1 for part in parts):
        part, count = misfits[0]
        raise ValueError(
            f"an encoder got {count} rows but returned shape {tuple(part.shape)} as {name}. "
            "Each output must have a row for each input row, or be one number"
        )
    return not misfits


def concatenate(name: str, parts: Sequence[Tensor]) -> Tensor:
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) > 1:
        raise ValueError(
            f"the rows of {name} must have one shape in all micro-batches, got {sorted(shapes)}. "
            "Pad the inputs alike, or pool inside the encoder"
        )
    return torch.cat(list(parts))
