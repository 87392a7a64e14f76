"""Running a call's host code alone, and counting what it would launch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from wcl_kernels.gpu.host import products

Step = Callable[[], object]

_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "_local_scalar_dense")
_devices = itertools.count(1000)


class Operators(TorchDispatchMode):
    """Records the names of the operators that run, except views."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    @property
    def working(self) -> list[str]:
        """Those that would launch something on a GPU."""
        return [name for name in self.names if name not in _FREE]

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


@contextlib.contextmanager
def counted_launches(arch: int = 90) -> Iterator[list[str]]:
    """The same list as from `dropped_launches`, with nothing compiled, so the host's time means nothing."""

    def note(function: Any, *arguments: Any, **keywords: Any) -> None:
        names.append(function.__name__)

    with dropped_launches(arch) as names, mock.patch.object(JITFunction, "run", note):
        yield names


def launches(step: Step, kernels: list[str]) -> list[str]:
    """The kernels and the working PyTorch operators of one warm call, autograd's own included."""
    step()
    kernels.clear()
    with Operators() as operators:
        step()
    return [*kernels, *operators.working]
