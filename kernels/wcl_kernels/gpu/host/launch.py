"""Launching a kernel whose grid and sizes a plan has already worked out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wcl_kernels.instruments import watchers

# For the kernels around the sweeps, which memory limits. A multiply-add fused into the first step of a sum across
# lanes would leave the lanes with different bits, and which of them a GPU keeps is not defined.
# Without `maxnreg`, ptxas spills a few registers to get down to 64 or 80.
ROW_KERNEL = {"num_warps": 8, "enable_fp_fusion": False, "maxnreg": 128}

_NO_HOOKS = (None, None, None)  # what to tell the hooks, the hook before a launch, and the hook after it


def kernel_name(specialization: Any) -> str:
    """What profilers call a compiled kernel."""
    return str(specialization.constants["VARIANT"].name)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(*values: Any) -> list[Any]:
    """Tensors as the kernels take them: contiguous, from a multiple of 16 bytes. None and floats stay as they are."""
    return [
        x if x is None or type(x) is float or (x.is_contiguous() and not x.data_ptr() % 16) else _fresh_copy(x)
        for x in values
    ]


def _fresh_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Compiled:
    """A kernel that Triton has compiled, and loaded on the current device."""

    def __init__(self, kernel: Any) -> None:
        import triton  # not at the top, as the self-check imports this module where Triton is missing

        self.kernel, self.knobs, self.driver = kernel, triton.knobs.runtime, triton.runtime.driver
        self.device = self.driver.active.get_current_device()

    def is_hooked(self) -> bool:
        """Whether a profiler, such as Proton, has set a launch hook. Only Triton's own launcher calls those."""
        before, after = self.knobs.launch_enter_hook, self.knobs.launch_exit_hook
        return bool(getattr(before, "calls", before) or getattr(after, "calls", after))

    def launch(self, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        kernel, stream = self.kernel, self.driver.active.get_current_stream(self.device)
        kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS, *arguments)


class Launch:
    """A kernel, its grid and its last arguments. A call supplies the first ones: tensors and floats.

    The first call goes through Triton's launcher, which specialises on the arguments and compiles. Later ones
    call the compiled kernel, which costs the host a fraction of that. So every call must pass the same dtypes, on the
    same device, and tensors that are `aligned`.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], tile_keys: Sequence[str] = (), /, **fixed: Any) -> None:
        self.tile_keys = tuple(tile_keys)  # by which a sweep found its tile
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        self.last_arguments = [fixed[name] for name in kernel.arg_names if name in fixed]
        self.compiled: _Compiled | None = None

    @property
    def description(self) -> str:
        """The kernel's name, and a sweep's tile."""
        name = getattr(self.fixed.get("VARIANT"), "name", self.kernel.fn.__name__)
        return f"{name}, in tiles of {self.fixed['BLOCK_M']}×{self.fixed['BLOCK_N']}" if self.tile_keys else name

    @property
    def rounds(self) -> bool:
        """Whether it is a sweep that multiplies in float16."""
        return bool(self.tile_keys) and not self.fixed["VARIANT"].pairs.exact

    def __call__(self, *arguments: Any) -> None:
        if watchers and all(self.grid):
            watchers[-1].append(self)
        if self.compiled is not None and not self.compiled.is_hooked():
            self.compiled.launch(self.grid, (*arguments, *self.last_arguments))
        elif all(self.grid):
            compiled = self.kernel[self.grid](*arguments, **self.fixed)
            if compiled is not None:  # the interpreter has nothing to keep
                self.compiled = _Compiled(compiled)
