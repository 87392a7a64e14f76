"""Timing one implementation on one workload. `pytest bench/` and the qualification share it."""

import functools
import gc
import itertools
import platform
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from bench.retrieval import WITH_COMPOSED
from bench.timing import implementations
from wcl_fast.selfcheck import timing
from wcl_fast.selfcheck.accuracy import require_near
from wcl_fast.selfcheck.timing import MIB

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PASSES = ("forward", "forward+backward", "graph")  # the last is both inside a CUDA graph
INPUT_SETS = 3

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
        case, dtype = WITH_COMPOSED[self.case], getattr(torch, self.dtype)
        return case.make(self.batch, self.width, seed=seed, dtype=dtype, device=DEVICE) | case.learnt_scalars(DEVICE)


clock = functools.partial(timing.clock, torch.device(DEVICE))
time_once = functools.partial(timing.time_once, device=torch.device(DEVICE))
rounds_for = functools.partial(timing.rounds_for, device=torch.device(DEVICE))
time_rounds = functools.partial(timing.time_rounds, device=torch.device(DEVICE))
peak_bytes = functools.partial(timing.peak_bytes, device=torch.device(DEVICE))


def time_in_turns(steps: Sequence[Callable[[], object]], turns: int) -> list[Sequence[float]]:
    """Each step's times. The steps take turns, so that their ratios hold on a machine whose speed drifts."""
    by_turn = [[time_once(step) for step in steps] for _ in range(turns)]
    return list(zip(*by_turn, strict=True))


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
    return outputs(
        functools.partial(WITH_COMPOSED[workload.case], backend="torch", precision="exact"), workload.inputs()
    )


@functools.lru_cache(1)
def _built(name: str, workload: Workload) -> implementations.Loss:
    return implementations.build(name, WITH_COMPOSED[workload.case])


def _check_same(name: str, workload: Workload, found: Outputs, backward: bool) -> None:
    case, expected = WITH_COMPOSED[workload.case], _expected(workload)
    may_use_tf32 = workload.dtype == "float32" and DEVICE == "cuda" and name in implementations.PEERS
    limits = AGREEMENT["float16" if may_use_tf32 else workload.dtype]
    if backward and (missing := set(case.trained) - set(found)):
        raise AssertionError(f"{name} computes no gradient for {', '.join(missing)} on {workload}")
    # Where the gradient jumps, rounding picks other negatives: the value stays, and the gradient does not.
    for key in ["loss"] if case.jumps else found:
        what, limit = ("loss", limits.loss) if key == "loss" else (f"gradient for {key}", limits.gradient)
        require_near(found[key], expected[key], limit, f"{name} computes another {what} on {workload}")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Inductor wraps the error in others."""
    if error is None or isinstance(error, torch.OutOfMemoryError):
        return error is not None
    return _is_out_of_memory(getattr(error, "inner_exception", None) or error.__cause__ or error.__context__)


def benchmark(name: str, workload: Workload, passes: str, timer: Timer = time_rounds) -> Record:
    """Check, weigh and time an implementation. For a baseline, running out of memory is a result."""
    record: Record = {**workload._asdict(), "implementation": name, "passes": passes}
    pairs, dense = WITH_COMPOSED[workload.case].pairs(workload.batch), name not in ("triton", "torch")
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
        times = timer(captured(step) if passes == "graph" else step)
    except Exception as error:
        if not (dense and _is_out_of_memory(error)):
            raise
        return record | {"out_of_memory": True}
    finally:
        if DEVICE == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
    return record | timings(times, workload) | {"peak_mib": peak / MIB}


def timings(times: Sequence[float], workload: Workload) -> Record:
    seconds, pairs = statistics.median(times), WITH_COMPOSED[workload.case].pairs(workload.batch)
    spread = {"fastest": min(times), "slowest": max(times), "rounds": len(times)}
    return {"seconds": seconds, **spread, "pairs_per_second": pairs / seconds}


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
