"""The papers' tables and figures, each as a grid of runs and a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wcl_train.data import load_data
from wcl_train.evaluation.scores import evaluate, is_evaluated
from wcl_train.experiments import grids, reports
from wcl_train.recipe import Recipe
from wcl_train.support.storage import write_text
from wcl_train.support.tables import csv_text
from wcl_train.support.world import World
from wcl_train.training.trainer import train


@dataclass(frozen=True)
class Experiment:
    title: str
    recipe: str  # the one that the paper's result is for
    cells: Callable[[Recipe], list[grids.Cell]]
    report: Callable[[reports.Grid], reports.Report]


EXPERIMENTS = {
    "controls": Experiment("WCL beside its controls", "cifar10-backgrounds", grids.controls, reports.methods),
    "methods": Experiment("Average and worst-group accuracy", "imagenet100", grids.methods, reports.methods),
    "weights": Experiment("WCL's weights by group", "waterbirds", grids.weights, reports.weights),
    "cosines": Experiment("Cosines of negative pairs, and t-SNE", "celeba", grids.cosines, reports.cosines),
    "color-distortion": Experiment(
        "SimCLR and supervised training by augmentation",
        "simclr-imagenet",
        grids.color_distortion,
        reports.color_distortion,
    ),
    "losses": Experiment("SimCLR's losses, with and without mining", "simclr-imagenet", grids.losses, reports.losses),
}


def run_experiment(name: str, base: Recipe, seeds: Sequence[int], out: Path, world: World) -> None:
    """Train and evaluate whatever is not finished, a whole seed at a time, then write the report."""
    experiment = EXPERIMENTS[name]
    grid = reports.Grid(base, experiment.cells(base), seeds, load_data(base, world), world.device, out)
    runs = [(grid.run(cell, seed), cell.recipe(base, seed)) for seed in seeds for cell in grid.cells]
    for run, recipe in runs if world.is_writer else ():
        run.check(recipe)  # a clash with an earlier grid shows now, not hours in
    for run, recipe in runs:
        train(recipe, grid.data, run.path, world)
        if world.is_writer and not is_evaluated(run, recipe, grid.data):
            evaluate(run, recipe, grid.data, world.device)
    if world.is_writer:
        _write_report(name, grid)


def _write_report(name: str, grid: reports.Grid) -> None:
    base, data, report = grid.base, grid.data, EXPERIMENTS[name].report(grid)
    limit = f", at most {base.max_steps} steps" if base.max_steps else ""
    scale = (
        f"Data: {base.dataset}, {len(data.train):,} training and {len(data.test):,} test images, {base.image_size} px. "
        f"Model: {'pretrained ' * base.pretrained}{base.model}, {base.epochs} epochs{limit}, batch {base.batch_size}. "
        f"Mean ± standard deviation over {len(grid.seeds)} seed(s), counted from {grid.seeds[0]}."
    )
    text = f"# {EXPERIMENTS[name].title}\n\n{scale}\n\n{report.table.markdown()}\n{report.note}\n"
    pictures = "".join(f"\n![{figure.stem}]({figure.name})\n" for figure in report.figures)
    write_text(grid.out / f"{name}.md", text + pictures)
    write_text(grid.out / f"{name}.csv", report.table.csv())

    lines: list[list[object]] = [["name", "column", "seed", "run", "accuracy", "worst_group_accuracy"]]
    for cell in grid.cells:
        scores = zip(grid.seeds, grid.scores(cell), grid.scores(cell, "worst_group_accuracy"), strict=True)
        lines += [[cell.name, cell.column, seed, cell.folder(base, seed), mean, worst] for seed, mean, worst in scores]
    write_text(grid.out / f"{name}-runs.csv", csv_text(lines))
    print(f"\n{text}\nWrote {grid.out / name}.md, with its CSV files and figures")
