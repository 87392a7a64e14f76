"""`wcl_fast.check`."""

from collections.abc import Callable
from typing import Any

import torch

from wcl_fast.selfcheck.comparing import compare
from wcl_fast.selfcheck.recording import record
from wcl_fast.selfcheck.report import Report


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Find out whether `loss(*args, **kwargs)` is right on this device, at this size and in this precision.

    Each call of one of our losses that it makes is run forward and backward, and compared with float64 on the torch
    back end, in memory linear in the batch. Gradients, memory banks, other buffers and the random state stay as they
    were. If the loss gathers from other ranks, all of them must call this.

    Args:
        loss: One of our functions or modules, or any function or module that calls them.
        *args, **kwargs: Its arguments. Pass a real batch, because a smaller one runs other kernels.

    Returns:
        A report. `ok` says whether every error is within its limit, and printing it shows what ran and each error.

    Example:
        >>> z1, z2, b1, b2 = torch.randn(4, 256, 128, requires_grad=True)
        >>> report = wcl_fast.check(wcl_fast.wcl_loss, z1, z2, b1, b2, temperature=0.5)
        >>> report.ok
        True
    """
    calls, result = record(loss, args, kwargs)
    finite = not (isinstance(result, torch.Tensor) and result.dim() == 0) or bool(result.isfinite())
    with torch.inference_mode(False), torch.enable_grad():
        return Report(tuple(map(compare, calls)), finite)
