"""From an experiment's finished runs to its table and figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from statistics import fmean

import torch
from sklearn.manifold import TSNE

from wcl_train.data import Data
from wcl_train.errors import UserError
from wcl_train.evaluation import plots
from wcl_train.evaluation.analysis import NEGATIVE_PAIRS, WeightHistogram, negative_cosines, weight_histogram
from wcl_train.experiments.grids import UNTRAINED, Cell
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table
from wcl_train.training.features import extract
from wcl_train.training.run_folder import RunFolder

TSNE_IMAGES = 2000


@dataclass(frozen=True)
class Grid:
    base: Recipe
    cells: list[Cell]
    seeds: Sequence[int]
    data: Data
    device: torch.device
    out: Path

    def run(self, cell: Cell, seed: int) -> RunFolder:
        return RunFolder(self.out / "runs" / cell.folder(self.base, seed))

    def scores(self, cell: Cell, key: str = "accuracy", probe: str = "paper") -> list[float]:
        """Percent, for each seed. Supervised training is scored by its own classifier, as in SimCLR's table."""
        probe = "classifier" if cell.changes["method"] == "supervised" else probe
        results = (RunFolder.read(self.run(cell, seed).results, "probes") for seed in self.seeds)
        return [100 * each["probes"][probe][key] for each in results]


@dataclass(frozen=True)
class Report:
    table: Table
    note: str
    figures: Sequence[Path]


def methods(grid: Grid) -> Report:
    scores = {
        "Average": ("accuracy", "paper"),
        "Worst group": ("worst_group_accuracy", "paper"),
        "Average, balanced probe": ("accuracy", "balanced"),
        "Worst group, balanced probe": ("worst_group_accuracy", "balanced"),
    }
    panels = {title: {cell.name: grid.scores(cell, *how) for cell in grid.cells} for title, how in scores.items()}
    rows: list[list[Entry]] = [
        [
            cell.name,
            *(panel[cell.name] for panel in panels.values()),
            *(cell.published.get(key) for key in ("accuracy", "worst_group_accuracy")),
        ]
        for cell in grid.cells
    ]
    plots.plot_scores(panels, figure := grid.out / "methods.png")
    note = "Accuracy in percent. The published figures are for ResNet-18 on ImageNet-100, by worst class."
    return Report(Table(["Method", *scores, "Published average", "Published worst"], rows), note, [figure])


def weights(grid: Grid) -> Report:
    (cell,) = grid.cells
    histograms = [
        weight_histogram(
            grid.run(cell, seed).networks(grid.data, grid.device)[0], cell.recipe(grid.base, seed), grid.data
        )
        for seed in grid.seeds
    ]
    plots.plot_weights(reduce(add, histograms), figure := grid.out / "weights.png")
    note = (
        "Mean weight of a negative (columns) for an anchor (rows), on augmented training batches. The supplement "
        "gives no numbers: for a landbird on water, it finds landbirds on land heaviest and waterbirds on water light."
    )
    return Report(weight_table(histograms), note, [figure])


def weight_table(histograms: Sequence[WeightHistogram]) -> Table:
    means = torch.stack([histogram.means for histogram in histograms], -1).tolist()
    rows = [[anchor, *row] for anchor, row in zip(histograms[0].anchors, means, strict=True)]
    return Table(["Anchor", *histograms[0].negatives], rows, digits=2)


def cosines(grid: Grid) -> Report:
    test, shown = grid.data.test, grid.data.test.sample(TSNE_IMAGES)
    if len(test) < 4:
        raise UserError(f"the cosine analysis needs four or more test images, but there are {len(test)}")
    rows: list[list[Entry]] = []
    pooled, maps = {}, {}
    for cell in grid.cells:
        samples = []
        for seed in grid.seeds:
            network = grid.run(cell, seed).networks(grid.data, grid.device)[0]["main"]
            samples.append(negative_cosines(extract(network, test, grid.base, head=True), test.labels, seed))
            if seed == grid.seeds[0]:
                tsne = TSNE(metric="cosine", perplexity=min(30, (len(shown) - 1) / 3), random_state=0)
                maps[cell.name] = tsne.fit_transform(extract(network, shown, grid.base).numpy())
        pooled[cell.name] = torch.cat([values for values, _ in samples])
        rows.append(
            [
                cell.name,
                [values.median().item() for values, _ in samples],
                [values.mean().item() for values, _ in samples],
                [values[differ].mean().item() for values, differ in samples],
                [values[~differ].mean().item() for values, differ in samples],
            ]
        )
    figures = [grid.out / "cosines.png", grid.out / "tsne.png"]
    plots.plot_cosines(pooled, figures[0])
    plots.plot_maps(maps, shown.groups, grid.data.group_names, figures[1])
    note = (
        f"Cosine between the embeddings of {NEGATIVE_PAIRS:,} random pairs of test images a seed. The supplement "
        "gives no numbers: on CelebA it finds most of WCL's cosines lower than the others'. "
        f"The t-SNE maps show the features of seed {grid.seeds[0]}."
    )
    header = ["Method", "Median", "Mean", "Mean, different classes", "Mean, same class"]
    return Report(Table(header, rows, digits=3), note, figures)


def color_distortion(grid: Grid) -> Report:
    ours: dict[str, dict[str, list[float]]] = {}
    published: dict[str, dict[str, list[float]]] = {}
    for cell in grid.cells:
        if cell is not UNTRAINED:
            ours.setdefault(cell.name, {})[cell.column] = grid.scores(cell)
            published.setdefault(cell.name, {})[cell.column] = [cell.published["accuracy"]]
    columns, untrained = list(ours["SimCLR"]), grid.scores(UNTRAINED)
    rows: list[list[Entry]] = [[name, *row.values()] for name, row in ours.items()]
    rows.append([UNTRAINED.name, *[untrained] * len(columns)])
    rows += [[f"{name}, published", *(top1 for (top1,) in row.values())] for name, row in published.items()]
    figure = grid.out / "color-distortion.png"
    plots.plot_columns({"Ours": ours, "Published: ResNet-50 on ImageNet": published}, fmean(untrained), figure)
    note = (
        "Accuracy in percent, by strength of colour distortion: a linear probe for SimCLR and the untrained encoder, "
        "the trained classifier for supervised training. The published figures are for ResNet-50 on ImageNet."
    )
    return Report(Table(["Method", *columns], rows), note, [figure])


def losses(grid: Grid) -> Report:
    scores = {cell.name: grid.scores(cell) for cell in grid.cells}
    rows: list[list[Entry]] = [[cell.name, scores[cell.name], cell.published.get("accuracy")] for cell in grid.cells]
    plots.plot_scores({"Accuracy": scores}, figure := grid.out / "losses.png")
    note = "Linear-probe accuracy in percent. The published figures are for ResNet-50 on ImageNet."
    return Report(Table(["Loss", "Accuracy", "Published"], rows), note, [figure])
