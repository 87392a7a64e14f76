"""Running a user's function to learn which losses it calls, and undoing what it changes."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wcl_fast._call import validation
from wcl_fast._call.call import Kind
from wcl_fast._call.state import observers
from wcl_fast.caching import graphs
from wcl_fast.caching.state import RandomState, State
from wcl_fast.selfcheck.loss_call import LossCall


class Recording(NamedTuple):
    calls: list[LossCall]
    result: Any


def record(loss: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recording:
    """The calls of our losses in `loss(*args, **kwargs)`. Gradients, buffers and generators are then as before."""
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(f"loss must be a function or an instance of a module, got {validation.shown(loss)}")
    with contextlib.ExitStack() as undo:
        recorder = _Recorder(undo)
        recorder.note_tensors(tree_leaves((args, kwargs)))
        owner = getattr(loss, "__self__", loss)
        if isinstance(owner, nn.Module):
            recorder.note_module(owner)
        if "torch._dynamo" in sys.modules:  # a compiled graph would call no Python of ours
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")  # the one below
        undo.enter_context(nn.modules.module.register_module_forward_pre_hook(lambda m, _: recorder.note_module(m)))
        observers.append(recorder)
        undo.callback(observers.remove, recorder)
        result = loss(*args, **kwargs)
    if not recorder.calls:
        name = getattr(loss, "__qualname__", type(loss).__name__)
        module = getattr(loss, "__module__", None) or type(loss).__module__
        hint = "A drop-in calls none for a batch that lacks positive or negative pairs"
        raise ValueError(f"loss must call one of wcl_fast's losses, but {module}.{name} called none. {hint}")
    return Recording(recorder.calls, result)


class _Recorder:
    """Each thing is saved when it is first seen, and `undo` restores the earliest last."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.undo = undo
        self.calls: list[LossCall] = []
        self.seen: set[Any] = set()
        in_use = {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
        undo.callback(RandomState([], in_use).restore)

    def _unseen(self, things: Iterable[Any]) -> list[Any]:
        new = [thing for thing in dict.fromkeys(things) if thing not in self.seen]
        self.seen.update(new)
        return new

    def note_call(self, loss: str, arguments: dict[str, Any], kind: Kind) -> None:
        if loss.endswith("_loss") or loss == "logsumexp":  # and not `positive_rank` or `wcl_weights`
            self.note_tensors(arguments.values())
            self.calls.append(LossCall.of(getattr(importlib.import_module("wcl_fast"), loss), arguments, kind))

    def note_module(self, module: nn.Module) -> None:
        if module in self.seen:
            return
        modules = self._unseen(module.modules())
        self.note_tensors([*module.parameters(), *module.buffers()])
        self.undo.callback(State(modules, set()).restore)
        for each in modules:  # a memory bank may keep its position as a plain number
            numbers = {name: value for name, value in vars(each).items() if isinstance(value, int | float)}
            self.undo.callback(vars(each).update, numbers)

    def note_tensors(self, values: Iterable[Any]) -> None:
        """The function may run a backward pass of its own, so the gradients that it could reach are set aside."""
        tensors = [x for x in values if isinstance(x, Tensor)]
        if devices := self._unseen(x.device for x in tensors):
            self.undo.callback(RandomState([], set(devices)).restore)
        leaves = [*(x for x in tensors if x.is_leaf and x.requires_grad), *graphs.leaves(graphs.nodes(tensors))]
        for leaf in self._unseen(leaves):
            self.undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
