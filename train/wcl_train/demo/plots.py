"""The demo's pictures of the loss's cost and of its data."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.ticker import LogLocator

from wcl_train.data import Data
from wcl_train.data.pipeline import plain_batches
from wcl_train.evaluation.weights import MOST_ANCHOR_GROUPS
from wcl_train.recipe import Recipe
from wcl_train.support.figures import figure_file, panels_file, wrapped


class Cost(NamedTuple):
    milliseconds: float
    mebibytes: float


Costs = Mapping[str, Mapping[int, Cost | None]]  # by implementation, then by batch size
SAMPLES = 8  # of each group


def plot_costs(costs: Costs, title: str, path: Path) -> None:
    quantities = {"milliseconds": "time, ms", "mebibytes": "peak memory, MiB"}
    with panels_file(path, len(quantities), columns=2, size=(4.6, 3.6)) as (figure, panels):
        for axes, (quantity, label) in zip(panels, quantities.items(), strict=True):
            for name, by_batch in costs.items():
                values = {batch: getattr(cost, quantity) for batch, cost in by_batch.items() if cost}
                remark = "" if len(values) == len(by_batch) else ", until it runs out of memory"
                axes.loglog(list(values), list(values.values()), "o-", label=name + remark)
            axes.set_xticks(list(by_batch), [f"{batch:,}" for batch in by_batch])
            axes.minorticks_off()  # their labels are written as maths, which our figures would show as its source
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.set(xlabel="B, pairs in the batch", ylabel=f"{label} (log scale)")
            axes.grid(alpha=0.3)
            axes.legend()
        figure.suptitle(title, fontsize=10)


def plot_samples(data: Data, recipe: Recipe, path: Path) -> None:
    """A row for each group, with its first training images."""
    groups = [(group, size) for group, size in enumerate(data.group_sizes(data.train)) if size][:MOST_ANCHOR_GROUPS]
    with figure_file(path, 2.0 + 0.8 * SAMPLES, 0.4 + 0.9 * len(groups)) as figure:
        for row, (group, size) in zip(figure.subplots(len(groups), SAMPLES, squeeze=False), groups, strict=True):
            members = data.train.take((data.train.groups == group).nonzero()[:SAMPLES, 0])
            images = torch.cat(list(plain_batches(members, recipe, torch.device("cpu"))))
            for axes, image in zip(row, images, strict=False):
                axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
            for axes in row:
                axes.set_axis_off()
            label = f"{wrapped(data.group_names[group], 20)}\n{size:,} images"
            row[0].text(-0.15, 0.5, label, ha="right", va="center", transform=row[0].transAxes)
        figure.suptitle("The first training images of each group", fontsize=10)
