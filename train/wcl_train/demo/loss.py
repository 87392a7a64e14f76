"""`wcl_loss` beside the dense formula: its error, its time and its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import wcl_fast
from wcl_fast.selfcheck import timing

WIDTH = 128
CHECKED_BATCH = 256
TIMED_SECONDS = 0.5  # passes are repeated for this long

Loss = Callable[..., Tensor]  # of z1, z2, b1 and b2


@dataclass(frozen=True)
class Cost:
    """Of one forward and backward pass."""

    milliseconds: float
    mebibytes: float


def relative_errors(loss: Loss, device: torch.device) -> tuple[float, float]:
    """Of the value and of the gradient, against the library's float64 reference on the CPU."""
    inputs = _embeddings(CHECKED_BATCH, device)
    exact = _step(lambda *x: wcl_fast.wcl_loss(*x, backend="reference"), [x.cpu().double() for x in inputs])
    value, gradient = (
        ((ours.cpu() - right).norm() / right.norm()).item()
        for ours, right in zip(_step(loss, inputs), exact, strict=True)
    )
    return value, gradient


def measure_cost(loss: Loss, batch: int, device: torch.device) -> Cost | None:
    """The best time, and the peak of tensor memory beyond the inputs. None if the GPU runs out of memory."""
    inputs = _embeddings(batch, device)
    step = partial(_step, loss, inputs)
    try:
        seconds = timing.time_rounds(step, device, TIMED_SECONDS)
        peak = timing.peak_bytes(step, device)  # only now, as a first call allocates more than the later ones
    except torch.OutOfMemoryError:
        return None
    return Cost(1000 * min(seconds), peak / timing.MIB)


def _embeddings(batch: int, device: torch.device) -> list[Tensor]:
    """Two noisy views of each sample, from each of two encoders."""
    random = torch.Generator().manual_seed(0)
    views = torch.randn(2, 1, batch, WIDTH, generator=random) + torch.randn(2, 2, batch, WIDTH, generator=random)
    return list(views.flatten(0, 1).to(device))


def _step(loss: Loss, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The value, and its gradient for the main encoder's two views."""
    z1, z2, b1, b2 = inputs
    trained = z1.detach().requires_grad_(), z2.detach().requires_grad_()
    value = loss(*trained, b1, b2)
    return value.detach(), torch.cat(torch.autograd.grad(value, trained))
