"""From an experiment's finished runs to its tables and figures."""

from dataclasses import replace
from functools import reduce
from operator import add
from statistics import fmean

from wcl_train.evaluation.plots import plot_weights
from wcl_train.evaluation.weights import analyse_weights, weight_table
from wcl_train.experiments import plots
from wcl_train.experiments.grids import CONSTANT, DCL, NT_XENT, UNTRAINED, WCL, Cell
from wcl_train.experiments.results import Columns, Grid, Report, differences, tabulated
from wcl_train.support.tables import Entry, Table

# heading: the key in results.json, and the probe
ACCURACIES = {
    "Average": ("accuracy", "paper"),
    "Worst group": ("worst_group_accuracy", "paper"),
    "Average, balanced probe": ("accuracy", "balanced"),
    "Worst group, balanced probe": ("worst_group_accuracy", "balanced"),
}
WEIGHTED = "Average by training shares"
SIMCLR_SETTING = "ResNet-50 on ImageNet"


def controls(grid: Grid) -> Report:
    return _against_dcl(grid, "controls")


def methods(grid: Grid) -> Report:
    rows: list[list[Entry]] = [[cell.name, *cell.published.values()] for cell in grid.cells if cell.published]
    published = Table(["ResNet-18 on ImageNet-100", "Average", "Worst class"], rows)
    return replace(_against_dcl(grid, "methods"), published=published)


def accuracies(grid: Grid, cells: list[Cell]) -> Columns:
    sources = ACCURACIES | {WEIGHTED: ("train_weighted_accuracy", "paper")}
    return {title: {cell.name: grid.scores(cell, *how) for cell in cells} for title, how in sources.items()}


def _against_dcl(grid: Grid, name: str) -> Report:
    scores = accuracies(grid, grid.cells)
    paired = differences(scores, DCL.name, (WCL.name, CONSTANT.name))
    figures = [grid.out / f"{name}.png", grid.out / f"{name}-paired.png"]
    plots.plot_scores({title: scores[title] for title in ACCURACIES}, figures[0])
    plots.plot_scores({title: paired[title] for title in ACCURACIES}, figures[1], paired=True)
    table, paired_table = tabulated("Method", scores), tabulated("Difference", paired, paired=True)
    return Report(table, "Accuracy in percent.", figures, paired_table)


def weights(grid: Grid) -> Report:
    (cell,) = grid.cells
    histograms = []
    for seed in grid.seeds:
        networks, _ = grid.run(cell, seed).networks(grid.device)
        histogram, _ = analyse_weights(networks, cell.recipe(grid.base, seed), grid.data)
        histograms.append(histogram)
    plot_weights(reduce(add, histograms), figure := grid.out / "weights.png")
    note = (
        "Mean weight of a negative (columns) for an anchor (rows), on augmented training batches. The supplement "
        "gives no numbers: for a landbird on water, it finds landbirds on land heaviest and waterbirds on water light."
    )
    return Report(weight_table(histograms), note, [figure])


def color_distortion(grid: Grid) -> Report:
    ours: dict[str, dict[str, list[float]]] = {}  # by method, then by augmentation
    theirs: dict[str, dict[str, list[float]]] = {}
    for cell in grid.cells:
        if cell is not UNTRAINED:
            ours.setdefault(cell.name, {})[cell.column] = grid.scores(cell)
            theirs.setdefault(cell.name, {})[cell.column] = [cell.published["accuracy"]]
    columns, untrained = list(ours["SimCLR"]), grid.scores(UNTRAINED)
    rows: list[list[Entry]] = [[name, *row.values()] for name, row in ours.items()]
    rows.append([UNTRAINED.name, *[untrained] * len(columns)])
    published: list[list[Entry]] = [[name, *(top1 for (top1,) in row.values())] for name, row in theirs.items()]
    figure = grid.out / "color-distortion.png"
    plots.plot_columns({"Ours": ours, f"Published: {SIMCLR_SETTING}": theirs}, fmean(untrained), figure)
    note = (
        "Accuracy in percent, by strength of colour distortion: a linear probe for SimCLR and the untrained encoder, "
        "the trained classifier for supervised training."
    )
    paired = tabulated("Difference", differences(ours, columns[0]), paired=True)
    return Report(
        Table(["Method", *columns], rows), note, [figure], paired, Table([SIMCLR_SETTING, *columns], published)
    )


def losses(grid: Grid) -> Report:
    scores = {"Accuracy": {cell.name: grid.scores(cell) for cell in grid.cells}}
    rows: list[list[Entry]] = [[cell.name, cell.published["accuracy"]] for cell in grid.cells if cell.published]
    plots.plot_scores(scores, figure := grid.out / "losses.png")
    paired = tabulated("Difference", differences(scores, NT_XENT.name), paired=True)
    note = "Linear-probe accuracy in percent."
    return Report(tabulated("Loss", scores), note, [figure], paired, Table([SIMCLR_SETTING, "Accuracy"], rows))
