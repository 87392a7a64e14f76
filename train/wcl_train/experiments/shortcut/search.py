"""`wcl experiment shortcut-search`: each method's setting with the best worst group."""

from statistics import fmean

from wcl_train.errors import UserError
from wcl_train.experiments.grids import Cell
from wcl_train.experiments.results import Grid, Report
from wcl_train.experiments.shortcut.rows import ROWS, Row, Setting, describe
from wcl_train.experiments.shortcut.settings import write_settings
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table

SETTINGS_FILE = "shortcut-settings.json"


def cells(base: Recipe) -> list[Cell]:
    if base.test_split != "test":
        raise UserError(
            f"the recipe scores the {base.test_split} split, on which the search may choose; remove its test_split"
        )
    return [_cell(base, row, setting) for row in ROWS for setting in row.candidates]


def report(grid: Grid) -> Report:
    """Also writes the chosen settings. Of settings that tie, the first wins."""
    lines: list[list[Entry]] = []
    chosen: dict[str, Setting] = {}
    for row in ROWS:
        tried = [_cell(grid.base, row, setting) for setting in row.candidates]
        worst = [grid.scores(cell, "worst_group_accuracy") for cell in tried]
        best = worst.index(max(worst, key=fmean))
        chosen[row.name] = row.candidates[best]
        for place, cell in enumerate(tried):
            choice = "chosen" if place == best else ""
            lines.append([row.name, cell.column, worst[place], grid.scores(cell), grid.floored(cell), choice])
    write_settings(path := grid.out / SETTINGS_FILE, grid, chosen)
    note = (
        "Accuracy in percent, on the tuning split: the validation images, or else training images that are set aside. "
        "The best of several tries flatters a method, so compare the methods on the test images and on other "
        f"seeds: repeat this command as `wcl experiment shortcut`, with `--settings {path}`."
    )
    return Report(Table(["Method", "Setting", "Worst group", "Average", "At the floor", "Choice"], lines), note, [])


def _cell(base: Recipe, row: Row, setting: Setting) -> Cell:
    return row.cell(base, setting, describe(setting), test_split="tuning")
