"""`wcl_loss` beside the dense formula: its error, its time and its memory."""

import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast

WIDTH = 128
CHECKED_BATCH = 256
TEMPERATURE, TAU_PLUS = 0.5, 0.1  # the defaults of `wcl_loss`
TIMED_SECONDS = 0.5  # passes are repeated for this long

Loss = Callable[..., Tensor]  # of z1, z2, b1 and b2


@dataclass(frozen=True)
class Cost:
    """Of one forward and backward pass."""

    milliseconds: float
    mebibytes: float


def dense_wcl_loss(z1: Tensor, z2: Tensor, b1: Tensor, b2: Tensor) -> Tensor:
    """WCL in plain PyTorch. It works in place where it can, and holds at most three 2B × 2B matrices."""
    pairs, negatives = len(z1), 2 * len(z1) - 2

    def scores(unit: Tensor) -> Tensor:
        logits = (unit / TEMPERATURE) @ unit.T
        for offset in (-pairs, 0, pairs):  # each row's positive, and the row itself
            logits.detach().diagonal(offset).fill_(-math.inf)
        return logits.exp_()

    z = F.normalize(torch.cat([z1, z2]))
    e = scores(z)
    with torch.no_grad():
        u, v = F.normalize(e), scores(F.normalize(torch.cat([b1, b2])))
        weights = u.div_(F.normalize(v, out=v).add_(u).add_(1e-6)).add_(1)
        del v
    positive = ((z * z.roll(pairs, 0)).sum(1) / TEMPERATURE).exp()
    debiased = ((weights * e).sum(1) - TAU_PLUS * negatives * positive) / (1 - TAU_PLUS)
    return (debiased.clamp_min(negatives * math.exp(-1 / TEMPERATURE)) / positive).log1p().mean()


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
    peak_bytes = _cuda_peak_bytes if device.type == "cuda" else _cpu_peak_bytes
    try:
        if device.type == "cuda":
            _step(loss, inputs)  # compiles the kernels, and gives cuBLAS its workspace
        peak = peak_bytes(lambda: _step(loss, inputs))
        seconds: list[float] = []
        while sum(seconds) < TIMED_SECONDS:
            seconds.append(_seconds(lambda: _step(loss, inputs), device))
    except torch.OutOfMemoryError:
        return None
    return Cost(1000 * min(seconds), peak / 2**20)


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


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    step()
    return now() - start


def _cuda_peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _cpu_peak_bytes(step: Callable[[], object]) -> int:
    """The CPU's allocator keeps no peak, so this adds up the allocations and releases that the profiler saw."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
