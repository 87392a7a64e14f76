"""What a forward pass reads besides its inputs and parameters, recorded so that the replay reads the same."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree


class RandomState:
    """The global generators of torch, Python and NumPy, and any generator of theirs that is a module's attribute."""

    def __init__(self, modules: Iterable[nn.Module], devices: set[torch.device]) -> None:
        self.setters: list[partial[Any]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
        ]
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                self.setters.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
        own_kinds = {torch.Generator, random.Random}
        if numpy := sys.modules.get("numpy"):
            self.setters.append(partial(numpy.random.set_state, numpy.random.get_state(legacy=False)))
            own_kinds |= {numpy.random.RandomState, numpy.random.Generator}
        for module in modules:
            self.setters += [_setter(value) for value in vars(module).values() if type(value) in own_kinds]

    def restore(self) -> None:
        for setter in self.setters:
            setter()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and self._plain() == other._plain()

    def _plain(self) -> Any:
        states = [setter.args for setter in self.setters]
        return pytree.tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, states)


def _setter(generator: Any) -> partial[Any]:
    """A call that puts a generator back into its present state."""
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "bit_generator"):  # NumPy's Generator
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state(legacy=False))


class _Buffer(NamedTuple):
    owner: nn.Module
    name: str
    tensor: Tensor
    value: Tensor


class State:
    """The generators, and the modules' buffers, float attributes and training modes.

    `modules` includes all submodules. Integers are left alone, since wrappers keep their own accounts in those.
    """

    def __init__(self, modules: list[nn.Module], devices: set[torch.device]) -> None:
        self.random = RandomState(modules, devices)
        self.training = {module: module.training for module in modules}
        self.floats = [
            (module, name, value)
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, float)
        ]
        self.broadcasts_buffers = {
            module: module.require_forward_param_sync
            for module in modules
            if isinstance(module, DistributedDataParallel)
        }
        self.unset_buffers = [
            (module, name) for module in modules for name, tensor in module._buffers.items() if tensor is None
        ]
        self.buffers = [
            _Buffer(module, name, tensor, tensor.detach().clone())
            for module in modules
            for name, tensor in module._buffers.items()
            if tensor is not None and not is_lazy(tensor)
        ]

    def restore(self) -> None:
        self.random.restore()
        for module, training in self.training.items():
            if module.training != training:
                module.training = training
        for module, name, value in self.floats:
            if isinstance(vars(module).get(name), float):
                vars(module)[name] = value
        for parallel, broadcasts in self.broadcasts_buffers.items():
            parallel.require_forward_param_sync = broadcasts
        for module, name in self.unset_buffers:
            module._buffers[name] = None
        for buffer in self.buffers:
            buffer.owner._buffers[buffer.name] = buffer.tensor  # a forward pass may have assigned another
            # Writes go through `data`, because another term of the loss may have saved the buffer for its backward.
            if buffer.tensor.shape == buffer.value.shape and buffer.tensor.is_contiguous():
                buffer.tensor.data.copy_(buffer.value)
            else:  # resized, or expanded so that its elements overlap
                buffer.tensor.data = buffer.value.clone()


class Autocast:
    """The autocast settings now in force. A backward pass runs under others, and on a GPU in another thread."""

    def __init__(self, devices: set[torch.device]) -> None:
        kinds = [kind for kind in {"cpu", *(d.type for d in devices)} if torch.amp.is_autocast_available(kind)]
        self.dtypes = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds
        }

    @contextmanager
    def resumed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype in self.dtypes.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in self.dtypes:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield
