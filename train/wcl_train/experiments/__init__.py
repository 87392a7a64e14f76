"""The experiments, our own and the papers', each as a grid of runs and a report."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from wcl_train.data import History, load_data
from wcl_train.data.summary import report_data
from wcl_train.errors import UserError
from wcl_train.evaluation.scores import evaluate, is_evaluated
from wcl_train.experiments import cosines, grids, reports
from wcl_train.experiments.results import Grid, Report, data_keys, run_of
from wcl_train.experiments.shortcut import comparison, search
from wcl_train.recipe import Recipe
from wcl_train.support.storage import write_text
from wcl_train.support.tables import write_csv
from wcl_train.support.world import World
from wcl_train.training import health
from wcl_train.training.methods import check_method
from wcl_train.training.run_folder import RunFolder
from wcl_train.training.trainer import train


@dataclass(frozen=True)
class Experiment:
    title: str
    recipe: str  # by default; for a paper's experiment, the one that its result is for
    cells: Callable[[Recipe], list[grids.Cell]]
    report: Callable[[Grid], Report]
    seeds: int = 3  # by default
    first_seed: int | None = None  # by default, if not the recipe's seed
    check: Callable[[Grid], None] | None = None  # refuses a grid before any of it is trained


EXPERIMENTS = {
    "shortcut": Experiment(
        "Weights against a shortcut",
        "shortcut-digits",
        comparison.cells,
        comparison.report,
        seeds=20,
        first_seed=1000,
        check=comparison.check,
    ),
    "shortcut-search": Experiment(
        "Settings for the shortcut experiment", "shortcut-digits", search.cells, search.report
    ),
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


def find_experiment(name: str, settings: Path | None) -> Experiment:
    """`settings` is a search's file, to be used in place of the stored settings."""
    if settings is None:
        return EXPERIMENTS[name]
    if name != "shortcut":
        raise UserError(f"only the shortcut experiment takes --settings, and {name} does not")
    return replace(
        EXPERIMENTS[name],
        cells=partial(comparison.cells, settings_file=settings),
        report=partial(comparison.report, settings_file=settings),
        check=partial(comparison.check, settings_file=settings),
    )


def run_experiment(
    name: str, experiment: Experiment, base: Recipe, seeds: Sequence[int], out: Path, world: World
) -> None:
    """Train and evaluate whatever is not finished, a whole seed at a time, then write the report."""
    cells = experiment.cells(base)
    runs = [(run_of(cell, base, seed, out), cell.recipe(base, seed)) for seed in seeds for cell in cells]
    history = _shared_history([run for run, _ in runs], base)
    grid = Grid(base, cells, seeds, load_data(base, world, history), world.device, out, history)
    if not grid.data.labelled:
        raise UserError(f"an experiment needs labels to score its runs, and {base.data} has none")
    if experiment.check:
        experiment.check(grid)
    for cell in grid.cells:  # a method that cannot run, or a clash with an earlier grid, shows now and not hours in
        check_method(cell.recipe(base, seeds[0]), grid.data, world)
    if world.is_writer:
        for run, recipe in runs:
            run.check(recipe)
        report_data(base, grid.data)
    for _, alike in groupby(runs, lambda each: data_keys(each[1])):
        data = None  # loaded once for the runs that share it
        for run, recipe in alike:
            data = data or grid.data_for(recipe, world)
            train(recipe, data, run.path, world)
            if world.is_writer and not is_evaluated(run, recipe, data):
                evaluate(run, recipe, data, world.device)
    if world.is_writer:
        _write_report(name, experiment, grid)


def _shared_history(runs: list[RunFolder], base: Recipe) -> History:
    """A grid's runs share their data: the split of the first that started, less what any of them has trained on."""
    shared, trained_on = History(scoring=True), set[int]()
    for run in runs:
        history = run.history(base, scoring=True)
        trained_on.update(history.trained_on or ())
        shared = shared if shared.started else history
    return replace(shared, trained_on=frozenset(trained_on))


def _write_report(name: str, experiment: Experiment, grid: Grid) -> None:
    report = experiment.report(grid)
    report.table.write_csv(grid.out / f"{name}.csv")
    _write_runs(grid, grid.out / f"{name}-runs.csv")
    scale = _scale(grid, "error" if report.table.gives_errors else "deviation")
    parts = [f"# {experiment.title}", scale, report.table.markdown(), report.note, *_troubles(grid)]
    if report.differences:
        report.differences.write_csv(grid.out / f"{name}-paired.csv")
        how = "Mean ± standard error." if len(grid.seeds) > 1 else "One seed gives no standard error."
        parts += ["## Differences, paired by seed", how, report.differences.markdown()]
    for section in report.sections:
        section.table.write_csv(grid.out / f"{name}-{section.name}.csv")
        parts += [f"## {section.heading}", section.table.markdown()]
    if report.published:
        parts += ["## Published", report.published.markdown()]
    text = "\n\n".join(parts) + "\n"
    pictures = "".join(f"\n![{figure.stem}]({figure.name})\n" for figure in report.figures)
    write_text(grid.out / f"{name}.md", f"{text}\n## Figures\n{pictures}" if pictures else text)
    print(f"\n{text}\nWrote {grid.out / name}.md, with its CSV files{' and figures' if pictures else ''}")


def _scale(grid: Grid, spread: str) -> str:
    base, data = grid.base, grid.data
    frozen = f" with {base.frozen_stages} frozen stages" if base.frozen_stages else ""
    limit = f", at most {base.max_steps} steps" if base.max_steps else ""
    remarks = " DCL has the authors' optimiser." if base.dcl_optimizer == "authors" else ""
    if left_out := len(data.overlap.left_out):
        remarks += f" {left_out:,} more test image(s) are left out, because the encoders train on them."
    if data.overlap.scored:
        remarks += f" The encoders train on {data.overlap.scored:,} of the test images."
    return (
        f"Data: {base.dataset}, {len(data.train):,} training and {len(data.test):,} test images, {base.image_size} px. "
        f"Model: {'pretrained ' * base.pretrained}`{base.model}`{frozen}, {base.epochs} epochs{limit}, "
        f"batch {base.batch_size}.{remarks} "
        f"Mean ± standard {spread} over {len(grid.seeds)} seed(s), counted from {grid.seeds[0]}."
    )


def _troubles(grid: Grid) -> list[str]:
    """A paragraph for each setting whose runs ended badly, so that its scores say little about its method."""
    paragraphs = []
    for cell in grid.cells:
        name = f"{cell.name} ({cell.column})" if cell.column else cell.name
        counts = Counter(each for seed in grid.seeds for each in health.last_troubles(grid.run(cell, seed).path))
        for trouble, count in counts.items():
            paragraphs.append(f"**{name}: at the end of {count} of {len(grid.seeds)} run(s), {trouble}.**")
    return paragraphs


def _write_runs(grid: Grid, path: Path) -> None:
    lines: list[list[object]] = [["name", "column", "seed", "run", "accuracy", "worst_group_accuracy"]]
    for cell in grid.cells:
        scores = zip(grid.seeds, grid.scores(cell), grid.scores(cell, "worst_group_accuracy"), strict=True)
        for seed, mean, worst in scores:
            lines.append([cell.name, cell.column, seed, cell.folder(grid.base, seed), mean, worst])
    write_csv(path, lines)
