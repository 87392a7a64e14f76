"""The two public calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wcl_fast._call.dynamo import never_compiled
from wcl_fast.caching import trainers
from wcl_fast.caching.encoding import Encoder
from wcl_fast.caching.inputs import Inputs
from wcl_fast.caching.passes import Pass
from wcl_fast.caching.state import Autocast
from wcl_fast.caching.step import Step


@never_compiled
def cached_loss(
    loss_fn: Callable[..., Tensor], passes: Sequence[tuple[Encoder, Inputs]], *, micro_batch: int
) -> Tensor:
    """Return `loss_fn(*(encoder(inputs) for encoder, inputs in passes))`, holding one micro-batch's graph at a time.

    The result is a loss like any other: scale it, add to it, or hand it to a trainer. Its backward runs each
    micro-batch again, from the same random state, buffers and autocast, which costs one more forward pass. If that
    gives other embeddings, it raises a RuntimeError unless rounding is shown to be the cause. Under `torch.no_grad()`
    the call only evaluates.

    Batch norm normalises within a micro-batch, and its running statistics count each micro-batch once.
    DistributedDataParallel reduces once, whether it wraps an encoder or the module that makes this call.

    Args:
        loss_fn: Takes the whole batch's outputs of all passes, in order, and returns a 0-dim tensor. A tuple of
            outputs becomes several arguments. A mapping or a transformers `ModelOutput` stays one.
        passes: Pairs of an encoder and its inputs. An encoder is a module or a method of one. Its inputs are a
            tensor, a tuple of positional arguments, a mapping of keyword arguments, or a list of `MicroBatch`.
            Tensors of B rows and lists of B entries are split, and other values go to every micro-batch. Each
            output that `loss_fn` uses has B rows that do not depend on each other, or is one number that ignores the
            inputs, like CLIP's logit scale.
        micro_batch: The most rows in one forward pass. A batch is split into nearly equal parts. With 1, a few passes
            take two rows, to see whether the encoder mixes them.

    Example:
        >>> encoder = torch.nn.Linear(8, 4)
        >>> view1, view2 = torch.randn(2, 100, 8)
        >>> loss = wcl_fast.cached_loss(wcl_fast.nt_xent_loss, [(encoder, view1), (encoder, view2)], micro_batch=32)
        >>> loss.backward()
        >>> encoder.weight.grad.shape
        torch.Size([4, 8])
    """
    return Step(_plan(passes, micro_batch), owns_backward=False).loss(loss_fn)


@never_compiled
def cached_backward(
    loss_fn: Callable[..., Tensor], passes: Sequence[tuple[Encoder, Inputs]], *, micro_batch: int
) -> Tensor:
    """Call `cached_loss` and its backward, outside any autocast, and return the 0-dim loss without its graph.

    This is for a loop of your own. Where a trainer calls backward, give it `cached_loss`.

    Args:
        loss_fn: As in `cached_loss`. With a GradScaler, return `scaler.scale(loss)`.
        passes: As in `cached_loss`: pairs of an encoder and its inputs of B rows.
        micro_batch: The most rows in one forward pass.

    Example:
        >>> encoder = torch.nn.Linear(8, 4)
        >>> passes = [(encoder, view) for view in torch.randn(2, 100, 8)]
        >>> loss = wcl_fast.cached_backward(wcl_fast.nt_xent_loss, passes, micro_batch=32)
        >>> encoder.weight.grad.shape
        torch.Size([4, 8])
    """
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "cached_backward computes gradients, so it cannot run under torch.no_grad(): evaluate with cached_loss"
        )
    trainers.refuse_automatic_optimisation()
    step = Step(_plan(passes, micro_batch), owns_backward=True)
    trainers.refuse_undivided_accumulation(step.modules)
    loss = step.loss(loss_fn)
    with Autocast(step.devices | {loss.device}).suspended():
        loss.backward()
    for replicas in step.replicas:
        replicas.finish_backward()
    return loss.detach()


def _plan(passes: Sequence[tuple[Encoder, Inputs]], micro_batch: int) -> list[Pass]:
    if isinstance(micro_batch, bool) or not isinstance(micro_batch, int) or micro_batch < 1:
        raise ValueError(f"micro_batch must be a positive integer, got {micro_batch!r}")
    planned = []
    for number, pair in enumerate(passes):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(f"passes must hold (encoder, inputs) pairs, but passes[{number}] is {type(pair).__name__}")
        encoder, inputs = pair
        planned.append(Pass(f"passes[{number}]", encoder, inputs, micro_batch))
    if not planned:
        raise ValueError("passes must hold at least one (encoder, inputs) pair, got none")
    return planned
