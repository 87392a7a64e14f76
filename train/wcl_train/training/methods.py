"""Each training method, as a call into the library."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe

# method: its loss in wcl_fast, and the recipe keys that the loss takes under the same names
SINGLE_ENCODER = {
    "simclr": ("nt_xent_loss", ("temperature",)),
    "dcl": ("debiased_loss", ("temperature", "tau_plus")),
    "constant-weight": ("debiased_loss", ("temperature", "tau_plus", "negative_weight")),
    "hcl": ("hard_negative_loss", ("temperature", "tau_plus", "beta")),
    "nt-logistic": ("nt_logistic_loss", ("temperature", "mining")),
    "margin-triplet": ("margin_triplet_loss", ("margin", "mining")),
}


def compute_losses(recipe: Recipe, outputs: Sequence[Tensor], labels: Tensor, ranks: int) -> dict[str, Tensor]:
    """The losses to minimise, given each network's output for this rank's stacked views."""
    if recipe.method == "supervised":
        # Ranks may differ by a row, and DDP averages them with equal weight.
        return {"loss": F.cross_entropy(outputs[0].float(), labels, reduction="sum") * (ranks / recipe.batch_size)}

    def options(*keys: str) -> dict[str, Any]:
        return {key: getattr(recipe, key) for key in (*keys, "backend", "precision")} | {
            "gather_distributed": ranks > 1
        }

    z1, z2 = outputs[0].chunk(2)
    if recipe.method != "wcl":
        name, keys = SINGLE_ENCODER[recipe.method]
        return {"loss": getattr(wcl_fast, name)(z1, z2, **options(*keys))}
    b1, b2 = outputs[1].chunk(2)
    return {
        "loss": wcl_fast.wcl_loss(z1, z2, b1, b2, **options("temperature", "tau_plus", "difficulty")),
        "biased_loss": wcl_fast.bias_amplifying_loss(b1, b2, negatives=recipe.bias_negatives, **options("tau_plus")),
    }


def check_loss(recipe: Recipe, device: torch.device) -> None:
    """Let the library refuse its options, or a back end that cannot run here, before anything is written."""
    rows = torch.ones(4, recipe.embedding_dim, device=device)
    try:
        compute_losses(recipe, [rows, rows], torch.zeros(4, dtype=torch.int64, device=device), ranks=1)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UserError(f"the {recipe.method} loss cannot run: {error}") from error
