"""Each training method, as a call into the library."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_train.data import Data
from wcl_train.data.pipeline import Batch
from wcl_train.errors import UserError
from wcl_train.recipe import TWO_ENCODERS, Recipe
from wcl_train.support.world import World
from wcl_train.training.guided import guide_weight_loss, reversed_weight_loss
from wcl_train.training.oracles import attribute_oracle_loss, group_oracle_loss

# method: its loss, and the recipe keys that the loss takes under the same names
LOSSES: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "wcl": (wcl_fast.wcl_loss, ("temperature", "tau_plus", "difficulty")),
    "simclr": (wcl_fast.nt_xent_loss, ("temperature",)),
    "dcl": (wcl_fast.debiased_loss, ("temperature", "tau_plus")),
    "constant-weight": (wcl_fast.debiased_loss, ("temperature", "tau_plus", "negative_weight")),
    "hcl": (wcl_fast.hard_negative_loss, ("temperature", "tau_plus", "beta")),
    "nt-logistic": (wcl_fast.nt_logistic_loss, ("temperature", "mining")),
    "margin-triplet": (wcl_fast.margin_triplet_loss, ("margin", "mining")),
    "reversed-weight": (reversed_weight_loss, ("temperature", "weight_strength")),
    "guide-weight": (guide_weight_loss, ("temperature", "weight_strength")),
    "oracle-weight": (group_oracle_loss, ("temperature", "tau_plus")),
    "attribute-oracle": (attribute_oracle_loss, ("temperature", "weight_strength")),
}
ORACLES = ("oracle-weight", "attribute-oracle")  # they also take the batch, for its groups
DEBIASED = ("wcl", "dcl", "constant-weight", "oracle-weight", "hcl")


def compute_losses(recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, ranks: int) -> dict[str, Tensor]:
    """The losses to minimise, given each network's output for this rank's stacked views."""
    if recipe.method == "supervised":
        # Ranks may differ by a row, and DDP averages them with equal weight.
        total = F.cross_entropy(outputs[0].float(), batch.labels, reduction="sum")
        return {"loss": total * (ranks / recipe.batch_size)}
    losses = {"loss": contrastive_loss(recipe, outputs, batch, ranks)}
    if recipe.method in TWO_ENCODERS:
        b1, b2 = outputs[1].chunk(2)
        options = _options(recipe, ranks, "tau_plus")
        losses["biased_loss"] = wcl_fast.bias_amplifying_loss(b1, b2, negatives=recipe.bias_negatives, **options)
    return losses


def contrastive_loss(
    recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, ranks: int, reduction: str = "mean"
) -> Tensor:
    """The main encoder's loss."""
    loss, keys = LOSSES[recipe.method]
    views = [view for output in outputs for view in output.chunk(2)]
    given = [*views[:2], batch] if recipe.method in ORACLES else views
    return loss(*given, reduction=reduction, **_options(recipe, ranks, *keys))


def _options(recipe: Recipe, ranks: int, *keys: str) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in (*keys, "backend", "precision")} | {"gather_distributed": ranks > 1}


def check_method(recipe: Recipe, data: Data, world: World) -> None:
    """Refuse data that the method cannot use, and what the library refuses, before anything is written."""
    if recipe.method == "supervised" and not data.labelled:
        raise UserError(f"the supervised method needs labels, but the images in {recipe.data} have none")
    if recipe.method in ORACLES and not data.has_attribute:
        raise UserError(f"the {recipe.method} method needs an attribute for each image; this {recipe.dataset} has none")
    if recipe.method in ORACLES and world.size > 1:
        raise UserError(f"the {recipe.method} method runs in one process only; start it without torchrun")
    rows = torch.ones(4, recipe.embedding_dim or recipe.feature_dim or 2, device=world.device)
    outputs = [rows, rows] if recipe.method in TWO_ENCODERS else [rows]
    zeros = torch.zeros(4 if recipe.method == "supervised" else 2, dtype=torch.int64, device=world.device)
    try:
        compute_losses(recipe, outputs, Batch(rows, zeros, zeros), ranks=1)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UserError(f"the {recipe.method} loss cannot run: {error}") from error
