"""Timing one implementation on one workload. `pytest bench/` and the qualification share it."""

import functools
import gc
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from bench.cases import CASES
from bench.parity import relative
from bench.timing import implementations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PASSES = ("forward", "forward+backward", "graph")  # the last is both inside a CUDA graph
INPUT_SETS = 3
MIB = 2**20

Record = dict[str, Any]
Outputs = dict[str, Tensor]
Step = Callable[[], Outputs]
Timer = Callable[[Callable[[], object]], Sequence[float]]


class Limits(NamedTuple):
    loss: float
    gradient: float


# Relative errors beyond which an implementation computes something else. Baselines compute in the inputs' dtype.
# TF32 has the digits of float16.
AGREEMENT = {"float32": Limits(1e-4, 1e-3), "float16": Limits(2e-3, 1e-2), "bfloat16": Limits(1e-2, 5e-2)}


class Workload(NamedTuple):
    case: str
    batch: int
    width: int = 128
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.case} B={self.batch} D={self.width} {self.dtype}"

    def inputs(self, seed: int = 0) -> dict[str, Tensor]:
        case, dtype = CASES[self.case], getattr(torch, self.dtype)
        return case.make(self.batch, self.width, seed=seed, dtype=dtype, device=DEVICE) | case.learnt_scalars(DEVICE)


class DeviceClock:
    """Seconds on the GPU's own clock, read once the work queued so far has finished."""

    def __init__(self) -> None:
        self.__name__ = "cuda_events"
        self.seconds, self.last = 0.0, self._event()

    @staticmethod
    def _event() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return event

    def __call__(self) -> float:
        now = self._event()
        self.seconds, self.last = self.seconds + self.last.elapsed_time(now) / 1000, now
        return self.seconds


@functools.cache
def clock() -> Callable[[], float]:
    return DeviceClock() if DEVICE == "cuda" else time.perf_counter


def time_once(step: Callable[[], object]) -> float:
    start = clock()()
    step()
    return clock()() - start


def rounds_for(step: Callable[[], object]) -> int:
    """Warm up, and return how many rounds take about a second."""
    return max(3, min(200, int(1 / max(time_once(step), 1e-6))))


def time_rounds(step: Callable[[], object]) -> list[float]:
    return [time_once(step) for _ in range(rounds_for(step))]


def peak_bytes(step: Callable[[], object]) -> int:
    """The most tensor memory that `step` holds at once, beyond what was allocated before it."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes), default=0)


def captured(step: Step) -> Step:
    """The step as a CUDA graph. Each replay overwrites the same results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles the kernels, which capture does not allow
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay() -> Outputs:
        graph.replay()
        return results

    return replay


def outputs(loss: implementations.Loss, inputs: dict[str, Tensor], backward: bool = True) -> Outputs:
    """The value under the name "loss", and each gradient under the name of its input."""
    trained = {name: x for name, x in inputs.items() if x.requires_grad and backward}
    with torch.set_grad_enabled(backward):
        value = loss(inputs)
    gradients = torch.autograd.grad(value, list(trained.values()), allow_unused=True) if trained else ()
    return {"loss": value.detach()} | {name: x for name, x in zip(trained, gradients, strict=True) if x is not None}


@functools.lru_cache(1)
def _expected(workload: Workload) -> Outputs:
    return outputs(functools.partial(CASES[workload.case], backend="torch", precision="exact"), workload.inputs())


@functools.lru_cache(1)
def _built(name: str, workload: Workload) -> implementations.Loss:
    return implementations.build(name, CASES[workload.case])


def _check_same(name: str, workload: Workload, found: Outputs, backward: bool) -> None:
    case, expected = CASES[workload.case], _expected(workload)
    may_use_tf32 = workload.dtype == "float32" and DEVICE == "cuda" and name in implementations.PEERS
    limits = AGREEMENT["float16" if may_use_tf32 else workload.dtype]
    if backward and (missing := set(case.trained) - set(found)):
        raise AssertionError(f"{name} computes no gradient for {', '.join(missing)} on {workload}")
    # Where the gradient jumps, rounding picks other negatives: the value stays, and the gradient does not.
    for key in ["loss"] if case.jumps else found:
        what, limit = ("loss", limits.loss) if key == "loss" else (f"gradient for {key}", limits.gradient)
        if not (error := relative(found[key], expected[key].double())) <= limit:
            raise AssertionError(f"{name} computes another {what} on {workload}: error {error:.2g}")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Inductor wraps the error in others."""
    if error is None or isinstance(error, torch.OutOfMemoryError):
        return error is not None
    return _is_out_of_memory(getattr(error, "inner_exception", None) or error.__cause__ or error.__context__)


def benchmark(name: str, workload: Workload, passes: str, timer: Timer = time_rounds) -> Record:
    """Check, weigh and time an implementation. For a baseline, running out of memory is a result."""
    record: Record = {**workload._asdict(), "implementation": name, "passes": passes}
    pairs, dense = CASES[workload.case].pairs(workload.batch), name not in ("triton", "torch")
    # A CPU process is killed rather than told, so ten float32 matrices must fit before it tries.
    if DEVICE == "cpu" and dense and 40 * pairs > psutil.virtual_memory().available:
        return record | {"out_of_memory": True}
    try:
        loss, backward = _built(name, workload), passes != "forward"
        sets = itertools.cycle([workload.inputs(seed) for seed in range(INPUT_SETS)])

        def step() -> Outputs:
            return outputs(loss, next(sets), backward)

        _expected(workload)
        _check_same(name, workload, step(), backward)
        peak = peak_bytes(step)
        times = sorted(timer(captured(step) if passes == "graph" else step))
    except Exception as error:
        if not (dense and _is_out_of_memory(error)):
            raise
        return record | {"out_of_memory": True}
    finally:
        if DEVICE == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
    seconds = statistics.median(times)
    spread = {"fastest": times[0], "slowest": times[-1], "rounds": len(times)}
    return record | {"seconds": seconds, **spread, "pairs_per_second": pairs / seconds, "peak_mib": peak / MIB}


def matmul_ceiling(dtype: str, size: int | None = None) -> float:
    """TFLOP/s of a large product of random matrices."""
    size = size or (8192 if DEVICE == "cuda" else 1536)
    a, b = torch.randn(2, size, size, device=DEVICE).to(getattr(torch, dtype))
    return 2 * size**3 / statistics.median(time_rounds(lambda: a @ b)) / 1e12


def environment() -> Record:
    import triton

    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{platform.machine()} CPU"
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    return {"device": device, "threads": torch.get_num_threads(), **versions}
