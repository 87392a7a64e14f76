"""Controls that are told each image's group, to show what a weight could gain. They are dense formulas."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_train.data.pipeline import Batch
from wcl_train.recipe import Recipe


def group_oracle(recipe: Recipe, output: Tensor, batch: Batch) -> Tensor:
    """DCL's loss for each anchor, where a negative of another class with the anchor's attribute counts twice."""
    weights = 1 + (~_agree(batch.labels) & _agree(batch.attributes))
    margins, positive = _margins(output, recipe.temperature)
    negatives = len(output) - 2
    debiased = ((weights * margins.exp()).sum(1) - recipe.tau_plus * negatives) / (1 - recipe.tau_plus)
    return torch.maximum(debiased, negatives * (-1 / recipe.temperature - positive).exp()).log1p()


def attribute_oracle(recipe: Recipe, output: Tensor, batch: Batch) -> Tensor:
    """NT-Xent for each anchor, where a negative has weight exp(k) if it shares the attribute, and otherwise exp(−k)."""
    log_weights = torch.where(_agree(batch.attributes), recipe.weight_strength, -recipe.weight_strength)
    margins, _ = _margins(output, recipe.temperature)
    return F.softplus((margins + log_weights).logsumexp(1))


ORACLES = {"oracle-weight": group_oracle, "attribute-oracle": attribute_oracle}


def _agree(values: Tensor) -> Tensor:
    """For each pair of the stacked views, whether their images have the same value."""
    return (values[:, None] == values).repeat(2, 2)


def _margins(output: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each logit less the anchor's positive logit, with −∞ where a view is no negative, and the positive logits."""
    pairs = len(output) // 2
    with torch.autocast(output.device.type, enabled=False):
        unit = F.normalize(output.float())
        logits = unit @ unit.T / temperature
    positive = (unit * unit.roll(pairs, 0)).sum(1) / temperature
    own_views = _agree(torch.arange(pairs, device=output.device))
    return (logits - positive[:, None]).masked_fill(own_views, -math.inf), positive
