"""The weights that a trained pair of WCL encoders gives to negatives: by group, and for single anchors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import wcl_fast
from wcl_train.data import Data
from wcl_train.data.pipeline import Pipeline
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Table
from wcl_train.support.world import World
from wcl_train.training.learner import autocast
from wcl_train.training.models import Network

BINS = 40  # between 1 and 2
BATCHES, BATCH_SIZE = 40, 256
MOST_GROUPS = 6  # with more, the negatives are pooled by how they relate to the anchor
MOST_ANCHOR_GROUPS = 12  # in a figure
FEWEST_EXAMPLES, NEGATIVES_SHOWN = 8, 4


@dataclass(frozen=True)
class WeightHistogram:
    anchors: list[str]
    negatives: list[str]
    counts: Tensor  # [anchor group, kind of negative, bin]
    sums: Tensor  # [anchor group, kind of negative]

    @property
    def means(self) -> Tensor:
        """NaN where no batch held such a pair."""
        return self.sums / self.counts.sum(-1)

    def __add__(self, other: "WeightHistogram") -> "WeightHistogram":
        return replace(self, counts=self.counts + other.counts, sums=self.sums + other.sums)


class AttributeMeans(NamedTuple):
    """The mean weight of the negatives that share their anchor's attribute, and of the others."""

    same: float
    other: float


@dataclass(frozen=True)
class View:
    image: Tensor  # uint8 [3, size, size], as the encoders saw it
    group: str
    weight: float | None = None  # None for an anchor


@dataclass(frozen=True)
class Example:
    anchor: View
    heaviest: list[View]  # both in order of falling weight
    lightest: list[View]


@torch.no_grad()
def analyse_weights(
    networks: Mapping[str, Network], recipe: Recipe, data: Data, batches: int = BATCHES
) -> tuple[WeightHistogram, list[Example]]:
    """Weigh augmented batches of the training split. The examples are each group's first anchors, not chosen ones."""
    device = networks["main"].mean.device
    kind_names, kinds = _kinds_of_negative(data)
    sums = torch.zeros(len(data.group_names), len(kind_names), dtype=torch.float64)
    counts = sums.new_zeros(*sums.shape, BINS)
    examples: list[list[Example]] = [[] for _ in data.group_names[:MOST_ANCHOR_GROUPS]]
    examples_each = max(1, FEWEST_EXAMPLES // len(examples))

    size = min(recipe.batch_size, BATCH_SIZE, len(data.train))
    pipeline = Pipeline(replace(recipe, batch_size=size), replace(data, unlabelled=None), World(device))
    steps = zip(pipeline.rows(0, batches), pipeline.batches(0, batches), strict=True)
    for rows, batch in tqdm(steps, "weighing", batches, unit="batch", delay=2, leave=False):
        weights, groups = _weights(networks, batch.views, recipe), data.train.groups[rows].repeat(2)
        anchors, negatives = weights.nonzero().T  # the anchor itself and its positive have weight 0
        cell = (groups[anchors], kinds[groups[anchors], groups[negatives]])
        values = weights[anchors, negatives].double()
        bins = ((values - 1) * BINS).long().clamp(0, BINS - 1)
        sums.index_put_(cell, values, accumulate=True)
        counts.index_put_((*cell, bins), torch.ones_like(values), accumulate=True)

        # Only second views are shown as negatives, so that no image appears twice in a row of the sheet.
        names = [data.group_names[group] for group in groups[:size].tolist()]
        first, second = batch.views.cpu().chunk(2)
        for anchor, group in enumerate(groups[:size].tolist()):
            if group < len(examples) and len(examples[group]) < examples_each:
                examples[group].append(_example(anchor, first, second, weights[anchor, size:], names))
    histogram = WeightHistogram(data.group_names, kind_names, counts, sums)
    return histogram, [example for group in examples for example in group]


def weight_table(histograms: Sequence[WeightHistogram]) -> Table:
    """The mean weights, over one histogram a seed."""
    means = torch.stack([histogram.means for histogram in histograms], -1).tolist()
    rows = [[anchor, *row] for anchor, row in zip(histograms[0].anchors, means, strict=True)]
    return Table(["Anchor", *histograms[0].negatives], rows, digits=2)


def means_by_attribute(histogram: WeightHistogram, data: Data) -> AttributeMeans:
    attributes, (_, kinds) = torch.tensor(data.group_attributes), _kinds_of_negative(data)
    shared = torch.zeros_like(histogram.sums, dtype=torch.bool).scatter(1, kinds, attributes[:, None] == attributes)
    same, other = ((histogram.sums[cells].sum() / histogram.counts[cells].sum()).item() for cells in (shared, ~shared))
    return AttributeMeans(same, other)


def _kinds_of_negative(data: Data) -> tuple[list[str], Tensor]:
    """The kinds' names, and the kind for each [anchor's group, negative's group]."""
    groups = torch.arange(len(data.group_names))
    if len(groups) <= MOST_GROUPS:
        return data.group_names, groups.expand(len(groups), -1)
    if not data.has_attribute:
        return ["own group", "other groups"], (groups[:, None] != groups).long()
    labels = torch.zeros_like(groups).index_put((data.train.groups,), data.train.labels)
    attributes = torch.tensor(data.group_attributes)
    names = ["own group", "own class, other attribute", "other class, own attribute", "other class and attribute"]
    return names, 2 * (labels[:, None] != labels) + (attributes[:, None] != attributes)


def _weights(networks: Mapping[str, Network], views: Tensor, recipe: Recipe) -> Tensor:
    with autocast(recipe, views.device):
        parts = views.split(recipe.micro_batch or len(views))
        main, biased = (torch.cat([networks[name](part) for part in parts]).float() for name in ("main", "biased"))
    anchors = torch.arange(len(views), device=views.device)
    (z1, z2), (b1, b2) = main.chunk(2), biased.chunk(2)
    return wcl_fast.wcl_weights(
        z1, z2, b1, b2, anchors, temperature=recipe.temperature, difficulty=recipe.difficulty
    ).cpu()


def _example(anchor: int, first: Tensor, second: Tensor, weights: Tensor, groups: list[str]) -> Example:
    order = [row for row in weights.argsort(descending=True, stable=True).tolist() if row != anchor]
    shown = max(1, min(NEGATIVES_SHOWN, len(order) // 2))
    heaviest, lightest = (
        [View(second[row].clone(), groups[row], weights[row].item()) for row in rows]
        for rows in (order[:shown], order[-shown:])
    )
    return Example(View(first[anchor].clone(), groups[anchor]), heaviest, lightest)
