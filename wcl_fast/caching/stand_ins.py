"""Stand-ins that take the parameters' places during a replay.

A stand-in shares its parameter's memory, and collects the gradients of all micro-batches. The parameter gets their
sum from autograd, once. So whatever waits on it sees one backward pass: DDP, a gradient hook, `torch.autograd.grad`.
`torch.autograd.grad` in the replay would need no stand-ins, but neither FSDP nor reentrant checkpointing allows it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from wcl_fast.caching.sharding import is_sharded
from wcl_fast.caching.sums import HALF_PRECISION


class Slot(NamedTuple):
    """A parameter where a module holds it. Tied weights have several slots."""

    owner: nn.Module
    name: str
    parameter: Tensor


def slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """Those that FSDP manages are left out, since it swaps their parameters and reduces their gradients itself."""
    return [
        Slot(module, name, parameter)
        for module in modules
        if not is_sharded(module)
        for name, parameter in module._parameters.items()
        if parameter is not None and not is_lazy(parameter)
    ]


def stand_in(tensor: Tensor, *, requires_grad: bool) -> Tensor:
    """Its gradient is at least float32. A sum in half precision would lose a little with every micro-batch."""
    twin: Tensor
    if type(tensor) is nn.Parameter:
        twin = nn.Parameter(tensor.data, requires_grad)
        vars(twin).update(vars(tensor))
    else:
        twin = tensor.detach().requires_grad_(requires_grad)
    dtype = _gradient_dtype(tensor)
    twin.grad_dtype = torch.float32 if dtype in HALF_PRECISION else dtype
    return twin


def take_gradient(twin: Tensor, source: Tensor) -> Tensor | None:
    """The sum, rounded once. The stand-in lets go of it, so that autograd takes it over without a copy."""
    gradient, twin.grad = twin.grad, None
    return None if gradient is None else gradient.to(_gradient_dtype(source))


def _gradient_dtype(tensor: Tensor) -> torch.dtype:
    return (tensor.grad_dtype if tensor.is_leaf else None) or tensor.dtype


@contextmanager
def standing_in(places: Iterable[Slot], stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Fill each slot with its stand-in. One without gets its parameter back, as frozen as it was in the first run."""
    with ExitStack() as stack:
        for owner, name, parameter in places:
            if parameter in stand_ins:
                replacement = stand_ins[parameter]
            elif parameter.requires_grad:
                replacement = stand_in(parameter, requires_grad=False)
            else:
                replacement = parameter
            stack.callback(owner._parameters.__setitem__, name, owner._parameters[name])
            owner._parameters[name] = replacement  # type: ignore[assignment]
        yield


@contextmanager
def forbidding_direct_gradients(places: Iterable[Slot], because: str) -> Iterator[None]:
    """Raise if a replay goes past a stand-in, through a reference that the encoder keeps outside the slot."""

    def refuse(slot: Slot, gradient: Tensor) -> None:
        raise RuntimeError(
            f"an encoder reaches {type(slot.owner).__name__}.{slot.name} through a list or a closure, so its "
            f"gradient arrives once for each micro-batch, but {because}. Read it as an attribute of its module"
        )

    with ExitStack() as stack:
        for slot in places:
            if slot.parameter.requires_grad:
                stack.enter_context(slot.parameter.register_hook(partial(refuse, slot)))
        yield
