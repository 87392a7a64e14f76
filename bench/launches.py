"""What a call costs the host, without a GPU: `python -m bench.launches` prints launches and host time for every loss.

Triton compiles each launch and runs its whole launch path. Only the final call into CUDA is dropped, so outputs hold
garbage. The dense formula gets a tiny batch, so that its time too is dispatch alone. A GPU adds a few microseconds
to each launch, on either side.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from bench import implementations
from bench.cases import CASES, PLAIN
from bench.tables import markdown
from wcl_kernels import products

Step = Callable[[], object]

_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "_local_scalar_dense")
_devices = itertools.count(1000)


class Operators(TorchDispatchMode):
    """Records the names of the operators that run, except views."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh" or not func.is_view:  # the former is a copy from the host
            self.names.append(name)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def dropped_launches(arch: int = 90) -> Iterator[list[str]]:
    """Yields a list that gains the name of each Triton launch, and of each cuBLAS product."""
    names: list[str] = []
    target, device = GPUTarget("cuda", arch, 32), next(_devices)
    stand_in = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: device,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        launcher_cls=lambda source, metadata: lambda *arguments: names.append(metadata.name),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda *arguments: (None, 1, 0, 0, 1024),  # with no module, there is nothing to unload
        ),
    )
    load = CompiledKernel._init_handles
    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(CompiledKernel, "_init_handles", lambda kernel: kernel._run or load(kernel)),
        mock.patch.object(products, "multiply_halves", lambda *tensors: names.append("cuBLAS")),
    ):
        yield names


class Setting(NamedTuple):
    case: str
    batch: int = 256
    width: int = 128
    temperature: float | None = None

    def step(self, implementation: str) -> Step:
        """A forward and backward pass in bfloat16, with a learnable scale where people learn it."""
        case = CASES[self.case]
        ours = implementation == "triton"
        inputs = case.make(self.batch if ours else 8, self.width if ours else 8, dtype=torch.bfloat16)
        inputs |= case.learnt_scalars()
        loss, leaves = (
            implementations.build(implementation, case, "cpu"),
            [x for x in inputs.values() if x.requires_grad],
        )
        if ours and self.temperature:
            return lambda: torch.autograd.grad(case(inputs, self.temperature, backend="triton"), leaves)
        return lambda: torch.autograd.grad(loss(inputs), leaves)


def launches(step: Step, kernels: list[str]) -> list[str]:
    """The kernels and the working PyTorch operators of one warm call, autograd's own included."""
    step()
    kernels.clear()
    with Operators() as operators:
        step()
    return [*kernels, *(name for name in operators.names if name not in _FREE)]


def microseconds(steps: Mapping[str, Step], rounds: int = 15, calls: int = 20) -> dict[str, float]:
    """Median CPU time per call. The steps take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(calls):
                step()
            times[name].append((time.process_time() - start) / calls * 1e6)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.launches", description=__doc__)
    parser.add_argument("losses", nargs="*", default=list(PLAIN), help=f"default: {' '.join(PLAIN)}")
    chosen = parser.parse_args(argv).losses
    if unknown := set(chosen) - set(PLAIN):
        parser.error(f"losses are {', '.join(PLAIN)}; got {', '.join(unknown)}")
    settings = [Setting(name) for name in chosen]
    if "wcl" in chosen:
        settings += [Setting("wcl", 256, 256, 0.07), *(Setting("wcl", batch) for batch in (2048, 4096, 32768))]

    torch.set_num_threads(1)
    rows = []
    with dropped_launches() as kernels:
        for setting in settings:
            steps = {name: setting.step(name) for name in ("triton", "dense")}
            counts = [len(launches(step, kernels)) for step in steps.values()]
            ours, dense = microseconds(steps).values()
            name = setting.case + (f", t = {setting.temperature}" if setting.temperature else "")
            rows.append(
                [name, setting.batch, setting.width, *counts, f"{ours:.0f}", f"{dense:.0f}", f"{ours / dense:.2f}"]
            )
    header = ["Loss", "B", "D", "Launches", "Dense eager's", "Host, µs", "Dense eager's", "Ratio"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
