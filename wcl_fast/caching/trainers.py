"""Refusing a backward pass whose gradient a trainer would discard or misweigh, since it did not ask for it."""

import sys
import traceback

from torch import nn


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


def refuse_undivided_accumulation(modules: list[nn.Module]) -> None:
    """Accelerate divides by the number of accumulated steps in its own `backward`, which `cached_backward` skips."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None:
        return
    accumulation = accelerate.GradientState()
    # That state is global, and outlives its Accelerator.
    in_use = accumulation.in_dataloader or any(vars(module).get("_is_accelerate_prepared") for module in modules)
    steps = accumulation.num_steps
    if steps > 1 and in_use:
        raise RuntimeError(
            f"Accelerate accumulates over {steps} steps, and cached_backward does not divide the loss by {steps}, so "
            f"the step would be {steps} times too long. Call accelerator.backward(cached_loss(...)), and do not "
            "divide in loss_fn"
        )


def refuse_backward_past_deepspeed(modules: list[nn.Module]) -> None:
    """Outside its own `backward`, its engine takes the first micro-batch's backward pass for the whole one."""
    if any(vars(module).get("_running_engine_backward") is False for module in modules):
        raise RuntimeError(
            "DeepSpeed would not reduce the gradients of this backward pass. Call engine.backward(cached_loss(...))"
        )
