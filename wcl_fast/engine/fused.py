"""The Triton back end, under the same names as `tiled`. Importing it loads Triton."""

from torch import Tensor

from wcl_kernels import tiles
from wcl_kernels.backward import pull
from wcl_kernels.forward import reduce
from wcl_kernels.operands import normalize as prepare
from wcl_kernels.operands import normalize_backward as finish

__all__ = ["finish", "is_exact", "prepare", "pull", "reduce"]


def is_exact(asked: bool, anchors: int, width: int, scale: float | Tensor) -> bool:
    """Few anchors or few dimensions cannot average out float16's rounding, and make split operands cheap.

    Rounding errors grow with 1/t, and a tensor's value is unknown here.
    """
    steep = isinstance(scale, Tensor) or scale > 5
    return asked or width <= 32 or anchors < tiles.tuning.fast_from[steep]
