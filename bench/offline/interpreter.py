"""Setting Triton's interpreter up, for the tests and the qualification's rehearsal."""

import dataclasses
from typing import Any

from triton.runtime import interpreter

from wcl_kernels import tiles


def set_up() -> None:
    _allow_runtime_loop_bounds()
    tiles.adopt(row_elements=2**15)  # its time goes by the number of blocks
    # Triton works out whether each integer operation overflows, but looks at the answer only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6's interpreter calls `int` on an array with one element, which numpy refuses from 2.4 on."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
