"""The time and memory of a step. `tune`, `python -m wcl_fast`, the demo and the benchmarks all measure them here."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Step = Callable[[], object]
Clock = Callable[[], float]

MIB = 2**20


class DeviceClock:
    """Seconds on a GPU's own clock, read once the work queued so far has finished."""

    def __init__(self, device: torch.device) -> None:
        self.__name__, self.device = "cuda_events", device
        self.seconds, self.last = 0.0, self._event()

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        event.synchronize()
        return event

    def __call__(self) -> float:
        now = self._event()
        self.seconds, self.last = self.seconds + self.last.elapsed_time(now) / 1000, now
        return self.seconds


def _host_clock_after(device: torch.device) -> float:
    torch.accelerator.synchronize(device)
    return time.perf_counter()


@functools.cache
def clock(device: torch.device) -> Clock:
    if device.type == "cuda":
        return DeviceClock(device)
    return time.perf_counter if device.type == "cpu" else functools.partial(_host_clock_after, device)


def time_once(step: Step, device: torch.device) -> float:
    now = clock(device)
    start = now()
    step()
    return now() - start


def rounds_for(step: Step, device: torch.device, seconds: float = 1.0) -> int:
    """Warm up, and return how many rounds take about `seconds`."""
    return max(3, min(200, int(seconds / max(time_once(step, device), 1e-6))))


def time_rounds(step: Step, device: torch.device, seconds: float = 1.0) -> list[float]:
    return [time_once(step, device) for _ in range(rounds_for(step, device, seconds))]


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most tensor memory that `step` holds at once on a CPU or a CUDA device, beyond what was there before.

    Run the step once beforehand. A first call also allocates what later ones do not, such as cuBLAS's workspace.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU's allocator keeps no peak, so add up the allocations and releases that the profiler sees.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes), default=0)


class Cost(NamedTuple):
    seconds: float  # the median
    peak_bytes: int | None  # None on a device that cannot tell


def cost(step: Step, device: torch.device, seconds: float) -> Cost:
    """Of a step that is repeated for about `seconds`."""
    median = statistics.median(time_rounds(step, device, seconds))
    return Cost(median, peak_bytes(step, device) if device.type in ("cpu", "cuda") else None)
