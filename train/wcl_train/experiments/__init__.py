"""The papers' tables and figures, each as a grid of runs and a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wcl_train.data import load_data
from wcl_train.data.summary import report_data
from wcl_train.errors import UserError
from wcl_train.evaluation.scores import evaluate, is_evaluated
from wcl_train.experiments import cosines, grids, reports
from wcl_train.experiments.results import Grid, Report
from wcl_train.recipe import Recipe
from wcl_train.support.storage import write_text
from wcl_train.support.tables import write_csv
from wcl_train.support.world import World
from wcl_train.training import health
from wcl_train.training.methods import check_method
from wcl_train.training.metrics import read_metrics
from wcl_train.training.trainer import train


@dataclass(frozen=True)
class Experiment:
    title: str
    recipe: str  # the one that the paper's result is for
    cells: Callable[[Recipe], list[grids.Cell]]
    report: Callable[[Grid], Report]


EXPERIMENTS = {
    "controls": Experiment("WCL beside its controls", "cifar10-backgrounds", grids.controls, reports.controls),
    "methods": Experiment("Average and worst-group accuracy", "imagenet100", grids.methods, reports.methods),
    "weights": Experiment("WCL's weights by group", "waterbirds", grids.weights, reports.weights),
    "cosines": Experiment("Cosines of negative pairs, and t-SNE", "celeba", grids.cosines, cosines.cosines),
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
    grid = Grid(base, experiment.cells(base), seeds, load_data(base, world), world.device, out)
    runs = [(grid.run(cell, seed), cell.recipe(base, seed)) for seed in seeds for cell in grid.cells]
    if not grid.data.labelled:
        raise UserError(f"an experiment needs labels to score its runs, and {base.data} has none")
    for cell in grid.cells:  # a method that cannot run, or a clash with an earlier grid, shows now and not hours in
        check_method(cell.recipe(base, seeds[0]), grid.data, world)
    if world.is_writer:
        for run, recipe in runs:
            run.check(recipe)
        report_data(base, grid.data)
    for run, recipe in runs:
        train(recipe, grid.data, run.path, world)
        if world.is_writer and not is_evaluated(run, recipe, grid.data):
            evaluate(run, recipe, grid.data, world.device)
    if world.is_writer:
        _write_report(name, grid)


def _write_report(name: str, grid: Grid) -> None:
    report = EXPERIMENTS[name].report(grid)
    report.table.write_csv(grid.out / f"{name}.csv")
    _write_runs(grid, grid.out / f"{name}-runs.csv")
    parts = [f"# {EXPERIMENTS[name].title}", _scale(grid), report.table.markdown(), report.note, *_collapsed(grid)]
    if report.differences:
        report.differences.write_csv(grid.out / f"{name}-paired.csv")
        how = "Mean ± standard error." if len(grid.seeds) > 1 else "One seed gives no standard error."
        parts += ["## Differences, paired by seed", how, report.differences.markdown()]
    if report.published:
        parts += ["## Published", report.published.markdown()]
    text = "\n\n".join(parts) + "\n"
    pictures = "".join(f"\n![{figure.stem}]({figure.name})\n" for figure in report.figures)
    write_text(grid.out / f"{name}.md", f"{text}\n## Figures\n{pictures}")
    print(f"\n{text}\nWrote {grid.out / name}.md, with its CSV files and figures")


def _scale(grid: Grid) -> str:
    base, data = grid.base, grid.data
    frozen = f" with {base.frozen_stages} frozen stages" if base.frozen_stages else ""
    limit = f", at most {base.max_steps} steps" if base.max_steps else ""
    optimiser = " DCL has the authors' optimiser." if base.dcl_optimizer == "authors" else ""
    return (
        f"Data: {base.dataset}, {len(data.train):,} training and {len(data.test):,} test images, {base.image_size} px. "
        f"Model: {'pretrained ' * base.pretrained}`{base.model}`{frozen}, {base.epochs} epochs{limit}, "
        f"batch {base.batch_size}.{optimiser} "
        f"Mean ± standard deviation over {len(grid.seeds)} seed(s), counted from {grid.seeds[0]}."
    )


def _collapsed(grid: Grid) -> list[str]:
    """A paragraph for each run that ended with a collapsed encoder, whose scores say little about its method."""
    runs = [grid.run(cell, seed).path for cell in grid.cells for seed in grid.seeds]
    return [
        f"**The {encoder} of `{run.name}` ended collapsed.**"
        for run in runs
        for record in read_metrics(run)[-1:]
        for encoder in health.collapses(record)
    ]


def _write_runs(grid: Grid, path: Path) -> None:
    lines: list[list[object]] = [["name", "column", "seed", "run", "accuracy", "worst_group_accuracy"]]
    for cell in grid.cells:
        scores = zip(grid.seeds, grid.scores(cell), grid.scores(cell, "worst_group_accuracy"), strict=True)
        for seed, mean, worst in scores:
            lines.append([cell.name, cell.column, seed, cell.folder(grid.base, seed), mean, worst])
    write_csv(path, lines)
