"""The supplement's two analyses: WCL's weights by group, and the cosines of negative pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from wcl_train.data import Data
from wcl_train.data.pipeline import Pipeline
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import generator
from wcl_train.support.world import World
from wcl_train.training.learner import autocast
from wcl_train.training.models import Network

WEIGHT_BINS = 40  # between 1 and 2
WEIGHT_BATCHES, WEIGHT_BATCH_SIZE = 40, 256
MOST_GROUPS = 6  # with more, the negatives are pooled into the anchor's group and the rest
NEGATIVE_PAIRS = 200_000


@dataclass(frozen=True)
class WeightHistogram:
    anchors: list[str]
    negatives: list[str]
    counts: Tensor  # [anchor group, negative group, bin]
    sums: Tensor  # [anchor group, negative group]

    @property
    def means(self) -> Tensor:
        """NaN where no batch held such a pair."""
        return self.sums / self.counts.sum(-1)

    def __add__(self, other: "WeightHistogram") -> "WeightHistogram":
        return replace(self, counts=self.counts + other.counts, sums=self.sums + other.sums)


@torch.no_grad()
def weight_histogram(networks: Mapping[str, Network], recipe: Recipe, data: Data) -> WeightHistogram:
    """The weights that the frozen networks give to augmented batches of the training split."""
    device, pooled = networks["main"].mean.device, len(data.group_names) > MOST_GROUPS
    negatives = ["own group", "other groups"] if pooled else data.group_names
    sums = torch.zeros(len(data.group_names), len(negatives), dtype=torch.float64)
    counts = sums.new_zeros(*sums.shape, WEIGHT_BINS)
    size = min(recipe.batch_size, WEIGHT_BATCH_SIZE, len(data.train))
    pipeline = Pipeline(replace(recipe, batch_size=size), replace(data, unlabelled=None), World(device))
    for rows, batch in zip(pipeline.rows(0, WEIGHT_BATCHES), pipeline.batches(0, WEIGHT_BATCHES), strict=True):
        views = batch.views
        with autocast(recipe, device):
            (z1, z2), (b1, b2) = (networks[name](views).float().chunk(2) for name in ("main", "biased"))
        anchors = torch.arange(len(views), device=device)
        weights = wcl_fast.wcl_weights(
            z1, z2, b1, b2, anchors, temperature=recipe.temperature, difficulty=recipe.difficulty
        ).cpu()
        groups = data.train.groups[rows].repeat(2)
        i, j = weights.nonzero().T  # the anchor itself and its positive have weight 0
        cell = (groups[i], (groups[i] != groups[j]).long() if pooled else groups[j])
        values = weights[i, j].double()
        bins = ((values - 1) * WEIGHT_BINS).long().clamp(0, WEIGHT_BINS - 1)
        sums.index_put_(cell, values, accumulate=True)
        counts.index_put_((*cell, bins), torch.ones_like(values), accumulate=True)
    return WeightHistogram(data.group_names, negatives, counts, sums)


def negative_cosines(embeddings: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The cosines of random pairs of different rows, and whether each pair's labels differ."""
    random, n = generator(seed, "pairs"), len(embeddings)
    first = torch.randint(n, (NEGATIVE_PAIRS,), generator=random)
    second = (first + torch.randint(1, n, (NEGATIVE_PAIRS,), generator=random)) % n
    unit = F.normalize(embeddings)
    cosines = [(unit[i] * unit[j]).sum(1) for i, j in zip(first.split(10_000), second.split(10_000), strict=True)]
    return torch.cat(cosines), labels[first] != labels[second]
