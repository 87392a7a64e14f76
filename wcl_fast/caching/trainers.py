"""Refusing `cached_backward` where a trainer would discard or misweigh a gradient that it did not ask for."""

import math
import sys
import traceback
import warnings
from typing import Any

from torch import Tensor, nn


def refuse_automatic_optimisation() -> None:
    """Lightning clears the gradients after `training_step`. An encoder has no link to it, so look among the callers."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname != "_AutomaticOptimization._training_step":
            continue
        task = frame.f_locals["self"].trainer.lightning_module
        if task.optimizer_zero_grad.__qualname__ == "LightningModule.optimizer_zero_grad":  # not overridden
            raise RuntimeError(
                "Lightning's automatic optimisation clears the gradients after training_step, so those of "
                "cached_backward would be lost. Return cached_loss(...) from training_step"
            )


def refuse_undivided_accumulation(loss: Tensor, modules: list[nn.Module]) -> None:
    """Accelerate divides by the number of accumulated steps in its own `backward`, which `cached_backward` skips."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None:
        return
    accumulation = accelerate.GradientState()
    # That state is global, and outlives its Accelerator.
    in_use = accumulation.in_dataloader or any(vars(module).get("_is_accelerate_prepared") for module in modules)
    steps = accumulation.num_steps
    if steps == 1 or not in_use:
        return
    cause = f"Accelerate accumulates over {steps} steps, and cached_backward does not divide the loss by {steps}"
    way_out = "Call accelerator.backward(cached_loss(...))"
    if not _ends_by_dividing(loss, steps):
        raise RuntimeError(f"{cause}, so the step would be {steps} times too long. {way_out}")
    warnings.warn(f"{cause}. loss_fn ends in such a division, which is taken to be for that. {way_out}", stacklevel=2)


def _ends_by_dividing(loss: Tensor, divisor: int) -> bool:
    """Whether that division is among the products and quotients that end the loss, such as a GradScaler's."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("DivBackward0", "MulBackward0"):
        operand = node._saved_other
        wanted = divisor if node.name() == "DivBackward0" else 1 / divisor
        on_host = not isinstance(operand, Tensor) or (operand.is_cpu and operand.numel() == 1)
        if operand is not None and on_host and math.isclose(operand, wanted):
            return True
        node = node.next_functions[0][0]
    return False
