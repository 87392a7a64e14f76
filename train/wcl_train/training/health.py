"""What one batch's embeddings say about the training. It is measured at log steps only, in linear memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast import positive_rank
from wcl_train.data.pipeline import Batch
from wcl_train.recipe import Recipe
from wcl_train.support.world import World
from wcl_train.training.methods import DEBIASED, contrastive_loss
from wcl_train.training.metrics import read_metrics

COLLAPSED = 0.99  # the mean cosine from which an encoder no longer tells images apart
FLOORED = 0.5  # the share of anchors at the debiasing floor above which a run is told so
# Each mean cosine in the log: the encoder it belongs to, what its collapse does, and the remedy.
COSINES = {
    "mean_cosine": ("encoder", "Its features are unlikely to be of use", "a lower --lr"),
    "biased_mean_cosine": (
        "biased encoder",
        "The negatives' weights then say nothing about the bias",
        "a lower --biased-lr, such as a tenth of it",
    ),
}


@torch.no_grad()
def measure(recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, world: World) -> dict[str, float]:
    """Over the whole batch, so every rank must call it."""
    if recipe.method == "supervised":
        return {}
    options: dict[str, Any] = {"backend": recipe.backend, "gather_distributed": world.size > 1}
    ranks = positive_rank(*outputs[0].chunk(2), views=True, **options)
    values = {"top1_accuracy": _share(ranks == 0, world)}
    if recipe.method in DEBIASED:
        values["clamped_share"] = _share(_clamped(recipe, outputs, batch, world.size), world)
    for name, output in zip(COSINES, outputs, strict=False):
        values[name] = _mean_cosine(output, recipe.batch_size, world)
    return values


def troubles(record: Mapping[str, float]) -> dict[str, str]:
    """What a record of the log shows to be wrong, in a few words, each with its full warning."""
    found = {
        f"the {encoder} has collapsed": f"different images have a mean cosine of "
        f"{record[name]:.4f}. {effect}. If {name} in metrics.jsonl stays there, train again with {remedy}"
        for name, (encoder, effect, remedy) in COSINES.items()
        if record.get(name, 0) >= COLLAPSED
    }
    if record.get("clamped_share", 0) > FLOORED:
        found["over half of the anchors are at the debiasing floor"] = (
            f"{record['clamped_share']:.0%} of them learn nothing from their negatives. If clamped_share in "
            "metrics.jsonl stays there, train again with a lower --tau-plus or a higher --temperature"
        )
    return {trouble: f"{trouble} at step {record['step']}: {details}" for trouble, details in found.items()}


def last_troubles(run: Path) -> dict[str, str]:
    """Those that a run's log ends with."""
    records = read_metrics(run)
    return troubles(records[-1]) if records else {}


def _share(flags: Tensor, world: World) -> float:
    hits, count = world.sum(torch.stack([flags.sum(), flags.new_ones(len(flags)).sum()])).tolist()
    return hits / count


def _clamped(recipe: Recipe, outputs: Sequence[Tensor], batch: Batch, ranks: int) -> Tensor:
    """For each anchor, whether (S − τ⁺·N·p) / (1 − τ⁺) is below N·exp(−1/t), where S is its negatives' sum."""
    undebiased = contrastive_loss(replace(recipe, tau_plus=0.0), outputs, batch, ranks, "none")  # log(1 + S/p)
    first, second = outputs[0].float().chunk(2)
    positive = F.cosine_similarity(first, second).repeat(2)
    floor = ((-1 - positive) / recipe.temperature).exp()
    negatives = 2 * recipe.batch_size - 2
    return undebiased < (negatives * (recipe.tau_plus + (1 - recipe.tau_plus) * floor)).log1p()


def _mean_cosine(output: Tensor, pairs: int, world: World) -> float:
    """Between views of different images: the square of the sum of all rows, less each image's own part."""
    first, second = F.normalize(output.double()).chunk(2)
    both = first + second
    everything, own = world.sum(both.sum(0)).square().sum(), world.sum(both.square().sum())
    return (everything - own).item() / (2 * pairs * (2 * pairs - 2))
