"""All the passes of one call, as one node of the autograd graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from wcl_fast._call.dynamo import never_compiled
from wcl_fast.caching import ddp, graphs, hooks, sharding, splitting, stand_ins, trainers
from wcl_fast.caching.passes import Pass
from wcl_fast.caching.replay import Replay
from wcl_fast.caching.state import State

T = TypeVar("T")


class Step:
    """The first run of all passes, the loss on their outputs, and their replay.

    With `owns_backward`, the backward pass follows at once, and no trainer knows of it.
    """

    def __init__(self, passes: list[Pass], *, owns_backward: bool) -> None:
        self.passes, self.owns_backward = passes, owns_backward
        self.modules = list(dict.fromkeys(module for each in passes for module in each.modules))
        self.devices: set[torch.device] = set().union(*(each.devices for each in passes))
        self.replicas = ddp.find_replicas(self.modules)
        # Filled once loss_fn has returned. It may clamp a parameter, or run a backward pass of its own.
        self.used_by_loss: list[ddp.Replicas] = []  # those with a parameter that loss_fn reads itself
        self.versions: dict[Tensor, int] = {}

    def loss(self, loss_fn: Callable[..., Tensor]) -> Tensor:
        if not torch.is_grad_enabled():
            return self._evaluate(loss_fn, [whole for each in self.passes for whole in each.embed()])
        if parametrize._cache_enabled:
            raise RuntimeError(
                "torch.nn.utils.parametrize.cached() would share one graph among all micro-batches: "
                "enter it inside the encoder's forward, and not around gradient caching"
            )
        sharding.check_can_accumulate(self.modules)
        sharding.check_roots(self.modules)
        torch.clear_autocast_cache()  # its casts of the weights may be out of date, or lack a graph
        wholes = []
        with self._replicas_idle():
            for each in self.passes:
                with each.recording(self.devices):
                    wholes += each.embed()

        # An encoder may reach a wrapper's other modules through a closure, so those get stand-ins too.
        wrapped = [module for replicas in self.replicas for module in replicas.wrapper.modules()]
        self.slots = stand_ins.slots(dict.fromkeys(self.modules + wrapped))
        self.sources = self._find_sources()
        # The empty tensor gives the outputs a graph when there are no sources, as under FSDP.
        *tracked, zero = _CachedOutputs.apply(self, wholes, torch.empty(0, requires_grad=True), *self.sources)
        loss = self._evaluate(loss_fn, tracked)
        if self.replicas:
            nodes = graphs.nodes([loss], stop_at=zero.grad_fn)
            leaves = graphs.leaves(nodes)
            self.used_by_loss = [each for each in self.replicas if not leaves.isdisjoint(each.parameters)]
            if self.used_by_loss and zero.grad_fn not in nodes:
                loss = loss + zero  # no output gets a gradient, but the node must still run to start the reduction
        self.versions = {slot.parameter: slot.parameter._version for slot in self.slots if slot.parameter.requires_grad}
        for each in self.passes:
            each.record_checksums()
        return loss

    def _find_sources(self) -> list[Tensor]:
        """The tensors that get their gradients from the replay's node.

        They include all of a DDP wrapper's parameters, so that none reaches its reducer before the replay is over.
        """
        candidates = [slot.parameter for slot in self.slots]
        candidates += [tensor for each in self.passes for tensor in each.input_tensors()]
        candidates += [parameter for replicas in self.replicas for parameter in replicas.parameters]
        return list(dict.fromkeys(tensor for tensor in candidates if tensor.requires_grad))

    def _evaluate(self, loss_fn: Callable[..., Tensor], wholes: Sequence[Tensor]) -> Tensor:
        arguments = []
        for each, own in zip(self.passes, self._by_pass(wholes), strict=True):
            arguments += each.layout.arguments(own)
        try:
            loss = loss_fn(*arguments)
        except Exception as error:
            for each in self.passes:
                splitting.forget(each)
            for name in (name for each in self.passes for name in each.layout.ambiguous):
                error.add_note(
                    f"Each micro-batch had one row, so {name}, of shape [1], was taken to have a value for each row. "
                    "If it is one number for the whole batch, such as a logit scale, return it with shape []"
                )
            raise
        if not isinstance(loss, Tensor) or loss.ndim:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a 0-dim tensor, got {got}")
        return loss

    def _by_pass(self, values: Sequence[T]) -> list[list[T]]:
        """Group one value for each output tensor by the pass that returned it."""
        remaining = iter(values)
        return [list(islice(remaining, len(each.layout.outputs))) for each in self.passes]

    def replay(self, wholes: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """From the gradients of the outputs to those of the sources."""
        sharding.check_no_backward_running(self.modules)
        trainers.refuse_backward_past_deepspeed(self.modules)
        twins = {source: stand_ins.stand_in(source, requires_grad=True) for source in self.sources}
        by_pass = zip(self.passes, self._by_pass(wholes), self._by_pass(gradients), strict=True)
        with self._replaying(twins):
            replays = [
                Replay(each, own, shares, twins) for each, own, shares in by_pass if any(x is not None for x in shares)
            ]
            for each in replays:
                each.run()
            found = {source: stand_ins.take_gradient(twin, source) for source, twin in twins.items()}
            self._check(found, replays)

        for source, gradient in found.items():
            if gradient is None:
                hooks.spare(source)
        reached_modules = {module for each in replays for module in each.first_run.modules}
        for replicas in self.replicas:
            if replicas.enclosing and not self.owns_backward:
                continue  # the end of its forward pass, or Lightning's manual_backward, has prepared it
            reached = not reached_modules.isdisjoint(replicas.wrapper.modules())
            if reached or replicas in self.used_by_loss or any(found[p] is not None for p in replicas.parameters):
                replicas.expect_gradients()
        return list(found.values())

    @contextmanager
    def _replaying(self, twins: dict[Tensor, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(State(self.modules, self.devices).restore)
            stack.enter_context(self._replicas_idle())
            stack.enter_context(sharding.resharding(self.modules))
            stack.enter_context(sharding.finishing_reductions(self.modules))
            stack.enter_context(stand_ins.standing_in(self.slots, twins))
            if any(replicas.counts_gradients for replicas in self.replicas):
                because = "DistributedDataParallel would reduce only the first"
                stack.enter_context(stand_ins.forbidding_direct_gradients(self.slots, because))
            elif not torch.autograd._is_checkpoint_valid():
                because = "torch.autograd.grad and backward(inputs=...) need it once"
                stack.enter_context(stand_ins.forbidding_direct_gradients(self.slots, because))
            yield

    @contextmanager
    def _replicas_idle(self) -> Iterator[None]:
        with ExitStack() as stack:
            for replicas in self.replicas:
                stack.enter_context(replicas.idle())
            yield

    def _check(self, found: dict[Tensor, Tensor | None], replays: list[Replay]) -> None:
        for owner, name, parameter in self.slots:
            changed = parameter in self.versions and parameter._version != self.versions[parameter]
            if changed and found.get(parameter) is not None:
                raise RuntimeError(
                    f"{type(owner).__name__}.{name} was changed between cached_loss and its backward, which runs the "
                    "encoder again. Call backward before the optimizer's step"
                )
        for each in replays:  # the first of these is the replay's only wait for a GPU
            each.check()


class _CachedOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, wholes: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.step = step
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*wholes)
        copies = [whole.clone() for whole in wholes]  # loss_fn may edit these, and the replay's check needs the others
        return *copies, torch.zeros((), device="cpu")  # adding that zero to a loss makes its backward reach this node

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "gradient caching keeps no graph of an encoder, so it cannot serve create_graph=True. "
                "Take second derivatives of the uncached loss"
            )
        wholes, step = ctx.saved_tensors, ctx.step
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.step = None  # a loss that is kept for logging must not keep the batch
        return None, None, None, *step.replay(wholes, gradients[: len(wholes)])
