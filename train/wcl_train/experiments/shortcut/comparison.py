"""`wcl experiment shortcut`: every method at its chosen setting, with the shortcut and without it."""

from dataclasses import replace
from pathlib import Path

from wcl_train.errors import UserError
from wcl_train.evaluation.weights import analyse_weights, means_by_attribute
from wcl_train.experiments import plots
from wcl_train.experiments.grids import Cell
from wcl_train.experiments.reports import ACCURACIES, accuracies
from wcl_train.experiments.results import Columns, Grid, Report, Section, differences, tabulated
from wcl_train.experiments.shortcut.rows import ORACLE, ROWS, SIMCLR, WCL_VARIANTS, describe, start_row
from wcl_train.experiments.shortcut.settings import Settings, read_settings
from wcl_train.recipe import REDRAWN, Recipe
from wcl_train.support.tables import Entry, Table, standard_error
from wcl_train.support.world import World

CONTROL = "no shortcut"  # the column of the runs in which the colour says nothing about the class
WEIGHED_BATCHES = 10
CLEAR = 2  # standard errors


def cells(base: Recipe, settings_file: Path | None = None) -> list[Cell]:
    """Only data that `wcl` makes itself can be made again without its shortcut."""
    chosen = read_settings(base, settings_file).rows
    rows = [(start_row(base), {}), *((row, chosen[row.name]) for row in ROWS)]
    control = [row.cell(base, setting, CONTROL, agreement=0.5) for row, setting in rows if base.dataset in REDRAWN]
    return [row.cell(base, setting) for row, setting in rows] + control


def check(grid: Grid, settings_file: Path | None = None) -> None:
    """Refuse to score the images or the seeds that the settings were chosen on."""
    settings = read_settings(grid.base, settings_file)
    if settings.test_data not in (None, grid.data.fingerprint(test=True)):
        raise UserError(
            "the search kept clear of other test images than these, so it may have chosen the settings on scored "
            "images. Repeat its data and split flags, or search again with these. If it ran on unrelated images, "
            "set test_data to null in its file"
        )
    if shared := [str(seed) for seed in grid.seeds if seed in settings.seeds]:
        raise UserError(
            f"the settings were chosen on the seed(s) {', '.join(shared)}, which would flatter the methods that were "
            "lucky on them; give another --seed"
        )


def report(grid: Grid, settings_file: Path | None = None) -> Report:
    main, control = ([cell for cell in grid.cells if cell.column == column] for column in ("", CONTROL))
    scores = accuracies(grid, main)
    paired = differences(scores, SIMCLR.name)
    sections = [Section("weights", "WCL's mean weight of a negative, by its attribute", _weights(grid, main))]
    if control:
        unbiased = accuracies(grid, control)
        gains = tabulated("Difference", differences(unbiased, SIMCLR.name), paired=True)
        sections += [
            Section("control", "Without the shortcut, at the same settings", _absolute(grid, control, unbiased)),
            Section("control-paired", "Without the shortcut: differences, paired by seed", gains),
        ]
    figure = grid.out / "shortcut-paired.png"
    plots.plot_scores({title: paired[title] for title in ACCURACIES}, figure, paired=True)
    origin = _origin(read_settings(grid.base, settings_file), grid)
    note = f"Accuracy in percent. {origin}\n\n{headroom(scores, start_row(grid.base).name)}"
    table = _absolute(grid, main, scores)
    return Report(table, note, [figure], tabulated("Difference", paired, paired=True), sections=sections)


def headroom(scores: Columns, start: str) -> str:
    """Whether the methods can be told apart here: training must help, and so must knowing the attribute."""
    if len(scores["Average"][start]) < 2:
        return "One seed cannot show whether this setting has headroom."
    findings, clear = [], True
    for title, better, worse in (("Average", SIMCLR.name, start), ("Worst group", ORACLE.name, SIMCLR.name)):
        gains = [a - b for a, b in zip(scores[title][better], scores[title][worse], strict=True)]
        mean, error = sum(gains) / len(gains), standard_error(gains)
        findings.append(f"{title}, {better} − {worse}: {mean:+.1f} ± {error:.1f}.")
        clear = clear and mean > CLEAR * error
    verdict = (
        f"This setting has headroom: both of these gains exceed {CLEAR} standard errors."
        if clear
        else f"**This setting shows no headroom:** not both of these gains exceed {CLEAR} standard errors."
    )
    return " ".join([verdict, *findings])


def _absolute(grid: Grid, cells: list[Cell], scores: Columns) -> Table:
    rows: list[list[Entry]] = [
        [cell.name, describe(cell.changes), *(column[cell.name] for column in scores.values()), grid.floored(cell)]
        for cell in cells
    ]
    return Table(["Method", "Setting", *scores, "At the floor"], rows, errors=True)


def _weights(grid: Grid, cells: list[Cell]) -> Table:
    """At the end of training, on augmented training batches."""
    variants = [cell for cell in cells if cell.name in [row.name for row in WCL_VARIANTS]]
    same: dict[str, list[float]] = {cell.name: [] for cell in variants}
    other: dict[str, list[float]] = {cell.name: [] for cell in variants}
    for seed in grid.seeds:
        data = grid.data_for(variants[0].recipe(grid.base, seed), World(grid.device))
        for cell in variants:
            networks, _ = grid.run(cell, seed).networks(grid.device)
            histogram, _ = analyse_weights(networks, cell.recipe(grid.base, seed), data, WEIGHED_BATCHES)
            means = means_by_attribute(histogram, data)
            same[cell.name].append(means.same)
            other[cell.name].append(means.other)
    table = tabulated("Variant", {"The anchor's attribute": same, "Another attribute": other}, digits=3)
    return replace(table, errors=True)


def _origin(settings: Settings, grid: Grid) -> str:
    text = f"The settings were chosen on the seeds {', '.join(map(str, settings.seeds))}"
    if keys := settings.other_keys(grid.base):
        text += f", for a recipe that differs from this one in {', '.join(f'`{key}`' for key in keys)}"
    return f"{text}."
