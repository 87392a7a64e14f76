"""A repair that Triton 3.6's interpreter needs from numpy 2.4 on, for the tests and the qualification's rehearsal."""

from typing import Any

from triton.runtime import interpreter


def allow_runtime_loop_bounds() -> None:
    """The interpreter calls `int` on an array with one element, which numpy refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
