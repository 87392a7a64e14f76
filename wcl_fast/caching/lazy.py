"""Lazy layers draw their weights in the first run only, which would leave the replay with other random numbers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from wcl_fast.caching.state import State


class LazyLayers:
    """The state just after each layer has initialised itself. The replay takes it up at the same place."""

    def __init__(self, modules: Iterable[nn.Module], devices: set[torch.device]) -> None:
        self.layers = [module for module in modules if _is_uninitialised(module)]
        self.devices = devices
        self.states: dict[nn.Module, State] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(layer: nn.Module) -> None:
            self.states[layer] = State([layer], self.devices)
            self.states[layer].random.restore()  # as at the start of a pass, both runs must set it

        with _before_first_call(self.layers, record):
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with _before_first_call(self.states, lambda layer: self.states[layer].restore()):
            yield


def _is_uninitialised(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


@contextmanager
def _before_first_call(layers: Iterable[nn.Module], action: Callable[[nn.Module], None]) -> Iterator[None]:
    """These hooks run after the one that initialises a layer, since they are added later."""
    waiting = set(layers)

    def hook(layer: nn.Module, _: object) -> None:
        # The compiler initialises a layer while it traces, and puts the random state back afterwards.
        if not torch.compiler.is_compiling() and layer in waiting:
            waiting.remove(layer)
            action(layer)

    with ExitStack() as stack:
        for layer in waiting:
            stack.enter_context(layer.register_forward_pre_hook(hook))
        yield
