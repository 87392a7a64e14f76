"""The Triton back end, under the same names as `tiled`. Importing it loads Triton."""

from collections.abc import Sequence

from wcl_kernels.backward import pull
from wcl_kernels.forward import reduce
from wcl_kernels.operands import normalize as prepare
from wcl_kernels.operands import normalize_backward as finish

__all__ = ["finish", "is_exact", "prepare", "pull", "reduce"]


def is_exact(asked: bool, anchors: int, widths: Sequence[int]) -> bool:
    return asked
