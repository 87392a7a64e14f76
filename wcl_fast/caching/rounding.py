"""What it takes to tell rounding from noise.

The first run and the replay make the same calls, and mostly give the same bits. They round differently where a kernel
adds in a varying order, or where `torch.compile` has changed kernels in between. Noise can be as small, but it stays
when those causes are taken away.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import sharding, stand_ins
from wcl_fast.caching.state import Autocast
from wcl_fast.caching.sums import HALF_PRECISION


class Checksums:
    """Tells whether the parameters or inputs of a pass have changed, however slightly."""

    def __init__(self, modules: list[nn.Module], inputs: Iterable[Tensor]) -> None:
        tensors = [*(slot.parameter for slot in stand_ins.slots(modules)), *sharding.shards(modules), *inputs]
        self.tensors = [tensor for tensor in tensors if _can_be_summed(tensor.detach())]
        self.sums = self._sums()

    def changed(self) -> bool:
        pairs = zip(self.sums, self._sums(), strict=True)
        return not all(then.isclose(now, rtol=0, atol=0, equal_nan=True) for then, now in pairs)

    def _sums(self) -> list[Tensor]:
        return [each.detach().sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in self.tensors]


def _can_be_summed(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.element_size() > 1


@contextmanager
def in_a_fixed_order() -> Iterator[None]:
    """Run uncompiled, since other settings would compile anew, and with PyTorch's deterministic kernels."""
    mode = torch.get_deterministic_debug_mode()
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        if not mode:  # only this function asks for them, and a kernel without one is tried in float32 next
            warnings.filterwarnings("ignore", r"(?s).*torch\.use_deterministic_algorithms")
            torch.set_deterministic_debug_mode("warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)


@contextmanager
def in_float32(modules: list[nn.Module], devices: set[torch.device]) -> Iterator[None]:
    """Widen the parameters and buffers, and turn autocast off, also where the encoder has turned it on itself."""
    autocast = Autocast(devices)

    def turn_off(*_: object) -> None:
        for kind in autocast.dtypes:
            torch.set_autocast_enabled(kind, False)

    with ExitStack() as stack:
        stack.enter_context(autocast.suspended())
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(turn_off))
            if not sharding.is_sharded(module):
                stack.enter_context(_widening(module._parameters))
                stack.enter_context(_widening(module._buffers))
        yield


@contextmanager
def _widening(tensors: dict[str, Any]) -> Iterator[None]:
    narrow = dict(tensors)
    tensors.update({name: widened(tensor) for name, tensor in narrow.items() if tensor is not None})
    try:
        yield
    finally:
        tensors.update(narrow)


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in HALF_PRECISION else tensor


@contextmanager
def noting_dtypes(modules: list[nn.Module], devices: set[torch.device], dtypes: set[torch.dtype]) -> Iterator[None]:
    """Add those that the modules compute in. Accelerate and FSDP choose theirs inside the forward pass."""

    def note(module: nn.Module, _: object, output: object) -> None:
        tensors = [each for each in (output, *module.parameters(recurse=False)) if isinstance(each, Tensor)]
        found = {*(tensor.dtype for tensor in tensors), *Autocast(devices).dtypes.values()}
        dtypes.update(dtype for dtype in HALF_PRECISION if dtype in found)
        if torch.float32 in found and any(device.type == "cuda" for device in devices):
            dtypes.add(torch.float16)  # it has the epsilon of TF32, in which cuDNN computes float32 by default

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(note))
        yield
