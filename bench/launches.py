"""Counting device launches without a GPU: `python -m bench.launches`.

The count is the Triton launches plus every PyTorch operator that writes memory, one launch each.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from bench import formulas
from bench.cases import CASES
from bench.compiler import compiling

_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class Operators(TorchDispatchMode):
    """Records the names of the operators that do work, those inside our custom operators included."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "wcl_fast":
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name == "lift_fresh" or not (func.is_view or name in _FREE):  # the former is a copy from the host
            self.names.append(name)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _counting(counts: list[int]) -> Iterator[None]:
    with compiling(90) as kernels, Operators() as operators:
        yield
    counts.append(len(kernels) + len(operators.names))


def wcl_launches(batch: int, width: int, dtype: torch.dtype = torch.bfloat16) -> list[int]:
    """Launches in a forward and backward pass of WCL: ours, and the dense formula's."""
    case = CASES["wcl"]
    counts: list[int] = []
    losses: list[tuple[Callable[..., torch.Tensor], int]] = [
        (lambda **inputs: case(inputs, backend="triton"), batch),
        (formulas.wcl_loss, 8),  # its count does not depend on the batch
    ]
    for loss, rows in losses:
        inputs = case.make(rows, width, dtype=dtype)
        with _counting(counts):
            torch.autograd.grad(loss(**inputs), [inputs["z1"], inputs["z2"]])
    return counts


def main() -> None:
    print("| B | D | Ours | Dense eager |\n|---|---|---|---|")
    for batch, width in ((256, 128), (1000, 256), (8192, 128), (32768, 128), (131072, 128)):
        print("| " + " | ".join(map(str, (batch, width, *wcl_launches(batch, width)))) + " |")


if __name__ == "__main__":
    main()
