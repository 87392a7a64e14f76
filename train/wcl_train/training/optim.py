"""Optimisers and learning-rate schedules."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from wcl_train.recipe import Recipe


class LARS(torch.optim.SGD):
    """SGD whose gradient for each layer is scaled by `trust` · ‖w‖ / ‖g + decay · w‖ (You et al., 2017).

    As in SimCLR, biases and normalisation parameters get neither that scaling nor weight decay.
    """

    def __init__(self, params: Any, *, lr: float, momentum: float, weight_decay: float, trust: float = 1e-3) -> None:
        super().__init__(params, lr=lr, momentum=momentum)
        self.decay, self.trust = weight_decay, trust

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None and p.ndim > 1]
        if weights:
            gradients = [p.grad for p in weights]
            torch._foreach_add_(gradients, weights, alpha=self.decay)
            size, push = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(gradients))
            ratios = torch.where((size > 0) & (push > 0), self.trust * size / push, 1.0)
            torch._foreach_mul_(gradients, ratios.unbind())
        super().step()


def _as_optimised(recipe: Recipe) -> Recipe:
    """The WCL authors' script for DCL ignores the settings that their other scripts share."""
    if recipe.method != "dcl" or recipe.dcl_optimizer == "shared":
        return recipe
    plain = replace(recipe, optimizer="sgd", lr=1e-3, momentum=0.0, weight_decay=1e-6)
    return replace(plain, scale_lr=False, schedule="constant", warmup_epochs=0)


def build_optimizer(recipe: Recipe, networks: Mapping[str, nn.Module], device: torch.device) -> torch.optim.Optimizer:
    """One parameter group for each network. The groups share no state, so this equals an optimiser each."""
    recipe = _as_optimised(recipe)
    groups = [{"params": [p for p in network.parameters() if p.requires_grad]} for network in networks.values()]
    if recipe.optimizer == "lars":
        return LARS(groups, lr=recipe.lr, momentum=recipe.momentum, weight_decay=recipe.weight_decay)
    fused = device.type == "cuda"  # a fused step skips an fp16 overflow without asking the host
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, recipe.lr, weight_decay=recipe.weight_decay, fused=fused)
    sgd = torch.optim.SGD(groups, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, fused=fused)
    # The fused step allocates its momentum uninitialised, and leaves it so if fp16 skips the first step.
    sgd.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for group in groups for p in group["params"]})
    return sgd


def learning_rates(recipe: Recipe, step: int, steps_per_epoch: int) -> tuple[float, float]:
    """The main and the biased network's rates at `step`, counted from 0."""
    recipe = _as_optimised(recipe)
    warmup, total = recipe.warmup_epochs * steps_per_epoch, recipe.epochs * steps_per_epoch
    factor = recipe.batch_size / 256 if recipe.scale_lr else 1.0
    if step < warmup:
        factor *= (step + 1) / warmup
    elif recipe.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * (step - warmup) / max(1, total - warmup))) / 2
    elif recipe.schedule == "step" and step >= recipe.drop_epoch * steps_per_epoch:
        factor *= 0.1
    return recipe.lr * factor, recipe.biased_lr * factor
