"""Checking that a replay reproduces the first run. A gradient sent through other embeddings would be wrong."""

import torch
from torch import Tensor

# Relative to a micro-batch's norm. Both runs make the same calls, so they differ only where a kernel adds in another
# order, as atomics do. Another dropout mask moves embeddings by far more.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 3e-2


class Drift:
    """How far one output's replay is from its first run. It stays on the device until `check`."""

    def __init__(self, name: str, whole: Tensor, *, has_rows: bool, autocast: bool) -> None:
        self.name, self.whole, self.has_rows = name, whole, has_rows
        self.tolerance = HALF_PRECISION_TOLERANCE if autocast or whole.element_size() < 4 else TOLERANCE
        self.distances: list[Tensor] = []

    def add(self, replayed: Tensor, rows: slice) -> None:
        first = self.whole[rows] if self.has_rows else self.whole
        if replayed.shape != first.shape:
            raise self._error(f"has shape {tuple(replayed.shape)} and not {tuple(first.shape)}")
        # What is not finite counts as 0. An overflow in both runs is no drift, and is left to a GradScaler.
        wide = torch.promote_types(first.dtype, torch.float32)
        first, replayed = (x.detach().to(wide).nan_to_num(0.0, 0.0, 0.0) for x in (first, replayed))
        size = torch.maximum(first.norm(), replayed.norm()).clamp_min(torch.finfo(wide).tiny)
        self.distances.append((replayed - first).norm() / size)

    def check(self) -> None:
        distance = float(torch.stack(self.distances).max())
        if distance > self.tolerance:
            raise self._error(f"differs by {distance:.2g} of its norm")

    def _error(self, finding: str) -> RuntimeError:
        if not self.has_rows:
            return RuntimeError(
                f"{self.name} is one number for the whole batch, but {finding} from one forward pass to another. "
                "Return a value for each row, and reduce them in loss_fn"
            )
        return RuntimeError(
            f"the replay did not reproduce {self.name}, which {finding}, so its gradient would be wrong. An encoder "
            "must give the same result twice. Draw random numbers from torch's global generator or before the call, "
            "keep what changes from call to call in buffers, and leave the inputs and parameters alone until "
            "backward. If its kernels are the cause, call torch.use_deterministic_algorithms(True)"
        )
