"""Each training method, as a call into the library."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_train.data import Data
from wcl_train.data.pipeline import Batch
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.world import World

# method: its loss in wcl_fast, and the recipe keys that the loss takes under the same names
LOSSES = {
    "wcl": ("wcl_loss", ("temperature", "tau_plus", "difficulty")),
    "simclr": ("nt_xent_loss", ("temperature",)),
    "dcl": ("debiased_loss", ("temperature", "tau_plus")),
    "constant-weight": ("debiased_loss", ("temperature", "tau_plus", "negative_weight")),
    "hcl": ("hard_negative_loss", ("temperature", "tau_plus", "beta")),
    "nt-logistic": ("nt_logistic_loss", ("temperature", "mining")),
    "margin-triplet": ("margin_triplet_loss", ("margin", "mining")),
}
DEBIASED = ("wcl", "dcl", "constant-weight", "oracle-weight", "hcl")


def compute_losses(recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, ranks: int) -> dict[str, Tensor]:
    """The losses to minimise, given each network's output for this rank's stacked views."""
    if recipe.method == "supervised":
        # Ranks may differ by a row, and DDP averages them with equal weight.
        total = F.cross_entropy(outputs[0].float(), batch.labels, reduction="sum")
        return {"loss": total * (ranks / recipe.batch_size)}
    losses = {"loss": contrastive_loss(recipe, outputs, batch, ranks)}
    if recipe.method == "wcl":
        b1, b2 = outputs[1].chunk(2)
        options = _options(recipe, ranks, "tau_plus")
        losses["biased_loss"] = wcl_fast.bias_amplifying_loss(b1, b2, negatives=recipe.bias_negatives, **options)
    return losses


def contrastive_loss(
    recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, ranks: int, reduction: str = "mean"
) -> Tensor:
    """The main encoder's loss."""
    if recipe.method == "oracle-weight":
        losses = _oracle_losses(recipe, outputs[0], batch)
        return losses.mean() if reduction == "mean" else losses
    name, keys = LOSSES[recipe.method]
    views = [view for output in outputs for view in output.chunk(2)]
    return getattr(wcl_fast, name)(*views, reduction=reduction, **_options(recipe, ranks, *keys))


def _options(recipe: Recipe, ranks: int, *keys: str) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in (*keys, "backend", "precision")} | {"gather_distributed": ranks > 1}


def _oracle_losses(recipe: Recipe, output: Tensor, batch: Batch) -> Tensor:
    """DCL's loss for each anchor, where a negative of another class with the anchor's attribute counts twice."""
    labels, attributes = batch.labels.repeat(2), batch.attributes.repeat(2)
    sample = torch.arange(len(batch.labels), device=output.device).repeat(2)
    weights = 1 + ((labels[:, None] != labels) & (attributes[:, None] == attributes))
    with torch.autocast(output.device.type, enabled=False):
        unit = F.normalize(output.float())
        logits = unit @ unit.T / recipe.temperature
    positive = (unit * unit.roll(len(batch.labels), 0)).sum(1) / recipe.temperature
    ratios = (logits - positive[:, None]).masked_fill(sample[:, None] == sample, -math.inf).exp()  # e_ij / p_i
    negatives = len(unit) - 2
    debiased = ((weights * ratios).sum(1) - recipe.tau_plus * negatives) / (1 - recipe.tau_plus)
    return torch.maximum(debiased, negatives * (-1 / recipe.temperature - positive).exp()).log1p()


def check_method(recipe: Recipe, data: Data, world: World) -> None:
    """Refuse data that the method cannot use, and what the library refuses, before anything is written."""
    if recipe.method == "supervised" and not data.labelled:
        raise UserError(f"the supervised method needs labels, but the images in {recipe.data} have none")
    if recipe.method == "oracle-weight" and not data.has_attribute:
        raise UserError(f"the oracle-weight method needs an attribute for each image; this {recipe.dataset} has none")
    if recipe.method == "oracle-weight" and world.size > 1:
        raise UserError("the oracle-weight method runs in one process only; start it without torchrun")
    rows = torch.ones(4, recipe.embedding_dim, device=world.device)
    zeros = torch.zeros(4 if recipe.method == "supervised" else 2, dtype=torch.int64, device=world.device)
    try:
        compute_losses(recipe, [rows, rows] if recipe.method == "wcl" else [rows], Batch(rows, zeros, zeros), ranks=1)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UserError(f"the {recipe.method} loss cannot run: {error}") from error
