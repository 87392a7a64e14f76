"""Sparing the hooks of a parameter that the replay leaves without a gradient.

Without caching, autograd would not visit it. But it is an input of the replay's node, so its hooks would get None.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Variable


class _Guarded(NamedTuple):
    hook: Callable[[Any], Any]
    has_gradient: Callable[[Any], bool]

    def __call__(self, argument: Tensor | None) -> Any:
        return self.hook(argument) if self.has_gradient(argument) else None


def spare(tensor: Tensor) -> None:
    """Until this backward pass ends, call the hooks only if another term of the loss brings a gradient."""
    _guard(tensor._backward_hooks, lambda gradient: gradient is not None)
    _guard(tensor._post_accumulate_grad_hooks, lambda parameter: parameter.grad is not None)


def _guard(hooks: dict[Any, Any] | None, has_gradient: Callable[[Any], bool]) -> None:
    if hooks:
        hooks.update({key: _Guarded(hook, has_gradient) for key, hook in hooks.items()})
        Variable._execution_engine.queue_callback(partial(_release, hooks))


def _release(hooks: dict[Any, Any]) -> None:
    hooks.update({key: each.hook for key, each in hooks.items() if isinstance(each, _Guarded)})
