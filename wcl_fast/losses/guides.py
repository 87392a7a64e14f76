"""The `guide` argument of the losses that take a weight function."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from wcl_kernels.problem import Inputs

Guide = Sequence[Tensor] | None


def with_guide(names: Any, inputs: Inputs, guide: Guide, pair_weight: Any) -> tuple[Any, Inputs]:
    """The names and the inputs of a call, with the guide's embeddings among them."""
    if guide is None:
        return names, inputs
    if pair_weight is None:
        raise ValueError("guide is read only by a weight function, but pair_weight is None")
    guided = ["first", "second"] if inputs.negatives is None else ["first", "second", "negatives"]
    if not isinstance(guide, tuple | list) or len(guide) != len(guided):
        expected = ", ".join([getattr(names, field) for field in guided])
        got = f"{len(guide)} of them" if isinstance(guide, tuple | list) else f"a {type(guide).__name__}"
        raise TypeError(f"guide must be a tuple with embeddings for each of ({expected}), got {got}")
    names = names._replace(**{f"guide_{field}": f"guide[{n}]" for n, field in enumerate(guided)})
    return names, inputs._replace(**{f"guide_{field}": x for field, x in zip(guided, guide, strict=True)})
