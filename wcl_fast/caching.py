"""Gradient caching (Gao et al., 2021): a whole batch's gradient in the memory of one micro-batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Encoder = Callable[..., Tensor | Sequence[Tensor]]
Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def cached_backward(
    loss_fn: Callable[..., Tensor], passes: Sequence[tuple[Encoder, Inputs]], *, micro_batch: int
) -> Tensor:
    """Accumulate the gradient of `loss_fn(*(encoder(inputs) for encoder, inputs in passes))`, and return the loss.

    Each encoder first embeds its inputs in micro-batches without a graph. The loss's gradient is taken
    with respect to those embeddings. Then each micro-batch runs again with a graph, from the same random
    state and buffers, and passes its share of that gradient on. This costs one more forward pass::

        loss = cached_backward(nt_xent_loss, [(encoder, view1), (encoder, view2)], micro_batch=128)
        optimizer.step()

    Batch norm normalises within a micro-batch, and its running statistics count each micro-batch once.
    A DistributedDataParallel encoder reduces its gradients once. Parameters that `loss_fn` uses itself,
    such as a learnable temperature, get their gradients too.

    Args:
        loss_fn: Takes the outputs of all passes, in order, and returns a 0-dim tensor. With a GradScaler,
            return `scaler.scale(loss)`.
        passes: Pairs of an encoder and its inputs. An encoder is a module or a method of one. Its inputs
            are a tensor, a tuple of positional tensors or a mapping of keyword tensors, split along
            dimension 0. It returns a tensor or a tuple of them, each with a row for each input row, or
            0-dim and independent of the inputs, like CLIP's logit scale.
        micro_batch: The most rows in one forward pass. A batch is split into nearly equal parts.
    """
    if isinstance(micro_batch, bool) or not isinstance(micro_batch, int) or micro_batch < 1:
        raise ValueError(f"micro_batch must be a positive integer, got {micro_batch!r}")
    if not passes:
        raise ValueError("passes must hold at least one (encoder, inputs) pair, got none")
    if not torch.is_grad_enabled():
        raise RuntimeError("cached_backward computes gradients, so it cannot run under torch.no_grad()")

    work = [_Pass(encoder, inputs, micro_batch) for encoder, inputs in passes]
    devices = set().union(*(each.devices for each in work))
    starts = []
    for each in work:
        starts.append(_State([each.module], devices))
        each.embed()
    torch.clear_autocast_cache()  # it now holds casts of the weights that have no graph

    loss = loss_fn(*(output for each in work for output in each.outputs))
    if not isinstance(loss, Tensor) or loss.ndim:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a 0-dim tensor, got {got}")
    used_by_loss = _leaves(loss)
    with _no_autocast(devices):
        loss.backward()

    end = _State([each.module for each in work], devices)
    wanted = [any(output.grad is not None for output in each.outputs) for each in work]
    last_use = {each.module: each for each, replayed in zip(work, wanted, strict=True) if replayed}
    try:
        for each, start, replayed in zip(work, starts, wanted, strict=True):
            if replayed:
                start.restore()
                each.replay(used_by_loss, reduce=last_use[each.module] is each)
    finally:
        end.restore()
    return loss.detach()


class _Pass:
    """One encoder and its inputs in micro-batches."""

    def __init__(self, encoder: Encoder, inputs: Inputs, micro_batch: int) -> None:
        module = getattr(encoder, "__self__", encoder)
        if not isinstance(module, nn.Module):
            # A plain function would hide its batch norms and its DDP wrapper.
            raise TypeError(f"an encoder must be a torch.nn.Module or a method of one, got {type(encoder).__name__}")
        self.encoder, self.module = encoder, getattr(module, "_orig_mod", module)  # see DDP through torch.compile
        self.names = list(inputs) if isinstance(inputs, Mapping) else None
        if isinstance(inputs, Mapping):
            tensors = list(inputs.values())
        else:
            tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        if not tensors or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
            raise TypeError("an encoder's inputs must be one or more tensors with a batch dimension")
        if len({len(tensor) for tensor in tensors}) > 1:
            raise ValueError(f"an encoder's inputs must have equally many rows, got {[len(t) for t in tensors]}")
        if any(tensor.grad_fn is not None for tensor in tensors):
            raise ValueError(
                "an encoder's inputs must have no graph: move what made them into the encoder, or detach them"
            )
        self.devices = {tensor.device for tensor in (*tensors, *module.parameters())}
        count = _agree_on_count(module, max(1, -(-len(tensors[0]) // micro_batch)))
        self.chunks = list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))
        self.outputs: list[Tensor] = []

    def forward(self, chunk: Sequence[Tensor]) -> Sequence[Tensor]:
        result = self.encoder(**dict(zip(self.names, chunk, strict=True))) if self.names else self.encoder(*chunk)
        outputs = [result] if isinstance(result, Tensor) else result
        if not isinstance(outputs, tuple | list) or not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError(f"an encoder must return a tensor or a tuple of tensors, got {type(result).__name__}")
        for output in outputs:
            if output.ndim and len(output) != len(chunk[0]):
                raise ValueError(f"an encoder got {len(chunk[0])} rows but returned shape {tuple(output.shape)}")
        return outputs

    def embed(self) -> None:
        with torch.no_grad():
            # The copy lets go of whatever an output is a view of, such as all tokens behind a class token.
            results = [[output.clone() for output in self.forward(chunk)] for chunk in self.chunks]
        for parts in zip(*results, strict=True):
            whole = torch.cat(parts) if parts[0].ndim else parts[0]
            self.outputs.append(whole.requires_grad_(whole.is_floating_point()))

    def replay(self, used_by_loss: set[Tensor], *, reduce: bool) -> None:
        parallel = self.module if isinstance(self.module, DistributedDataParallel) else None
        stop = 0
        for chunk in self.chunks:
            start, stop, last = stop, stop + len(chunk[0]), chunk is self.chunks[-1]
            with parallel.no_sync() if parallel is not None and not (last and reduce) else nullcontext():
                pairs = []
                for output, cached in zip(self.forward(chunk), self.outputs, strict=True):
                    if output.requires_grad and cached.grad is not None and (output.ndim or last):
                        pairs.append((output, cached.grad[start:stop] if output.ndim else cached.grad))
                if parallel is not None and last and reduce:
                    # DDP waits for every parameter in this backward, also those that only the loss used.
                    pairs += [(p, torch.zeros_like(p)) for p in parallel.parameters() if p in used_by_loss]
                if pairs:
                    with _no_autocast(self.devices):
                        torch.autograd.backward([root for root, _ in pairs], [gradient for _, gradient in pairs])


class _State:
    """What a forward pass changes: the random generators and the modules' buffers."""

    def __init__(self, modules: Sequence[nn.Module], devices: set[torch.device]) -> None:
        self.cpu = torch.get_rng_state()
        self.others = {d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type not in ("cpu", "meta")}
        self.buffers = [(m, name, value.clone()) for m in set(modules) for name, value in m.named_buffers()]

    @torch.no_grad()
    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.others.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for module, name, value in self.buffers:
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            if getattr(owner, attribute).shape == value.shape:
                getattr(owner, attribute).copy_(value)
            else:  # a cache that the forward pass resized
                setattr(owner, attribute, value)


def _agree_on_count(module: nn.Module, count: int) -> int:
    """Synchronised batch norm talks to the other ranks in each forward pass, so all must make equally many."""
    norm = next((m for m in module.modules() if isinstance(m, nn.SyncBatchNorm) and m.training), None)
    if norm is None or not (dist.is_available() and dist.is_initialized()):
        return count
    most = torch.tensor(count, device=next(module.parameters()).device)
    dist.all_reduce(most, dist.ReduceOp.MAX, norm.process_group)
    return int(most)


def _leaves(loss: Tensor) -> set[Tensor]:
    """The tensors into which `loss.backward()` accumulates."""
    seen, queue = set(), [loss.grad_fn]
    while queue:
        node = queue.pop()
        if node is not None and node not in seen:
            seen.add(node)
            queue += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


@contextmanager
def _no_autocast(devices: set[torch.device]) -> Iterator[None]:
    """The caller's autocast is for the forward passes; a backward pass must run outside it."""
    with ExitStack() as stack:
        for kind in {device.type for device in devices}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
