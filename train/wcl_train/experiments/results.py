"""An experiment's finished runs, and what a report on them consists of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from wcl_train.data import Data, History, load_data
from wcl_train.experiments.grids import Cell
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table
from wcl_train.support.world import World
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

# For each column of a table, and each row in it, one value a seed.
Columns = Mapping[str, Mapping[str, list[float]]]


@dataclass(frozen=True)
class Grid:
    base: Recipe
    cells: list[Cell]
    seeds: Sequence[int]
    data: Data
    device: torch.device
    out: Path
    history: History  # of all its runs

    def run(self, cell: Cell, seed: int) -> RunFolder:
        return run_of(cell, self.base, seed, self.out)

    def data_for(self, recipe: Recipe, world: World) -> Data:
        return self.data if data_keys(recipe) == data_keys(self.base) else load_data(recipe, world, self.history)

    def scores(self, cell: Cell, key: str = "accuracy", probe: str = "paper") -> list[float]:
        """Percent, for each seed. Supervised training is scored by its own classifier, as in SimCLR's table."""
        probe = "classifier" if cell.changes["method"] == "supervised" else probe
        results = (RunFolder.read(self.run(cell, seed).results, "probes") for seed in self.seeds)
        fractions = (each["probes"][probe][key] for each in results)
        return [math.nan if fraction is None else 100 * fraction for fraction in fractions]

    def floored(self, cell: Cell) -> list[float]:
        """The percentage of anchors that ended at the debiasing floor, for each seed. NaN if the loss has none."""
        logs = (read_metrics(self.run(cell, seed).path) for seed in self.seeds)
        return [100 * log[-1].get("clamped_share", math.nan) if log else math.nan for log in logs]


@dataclass(frozen=True)
class Section:
    """A further table of a report."""

    name: str  # ends the name of its CSV file
    heading: str
    table: Table


@dataclass(frozen=True)
class Report:
    table: Table
    note: str
    figures: Sequence[Path]
    differences: Table | None = None
    published: Table | None = None  # kept apart from ours: its first heading names its model and its data
    sections: Sequence[Section] = ()


def run_of(cell: Cell, base: Recipe, seed: int, out: Path) -> RunFolder:
    return RunFolder(out / "runs" / cell.folder(base, seed))


def data_keys(recipe: Recipe) -> tuple[float, int, str]:
    """The keys by which the runs of one grid may differ in their data."""
    return recipe.agreement, recipe.data_seed, recipe.test_split


def tabulated(heading: str, columns: Columns, *, digits: int = 1, paired: bool = False) -> Table:
    names = next(iter(columns.values()))
    rows: list[list[Entry]] = [[name, *(column[name] for column in columns.values())] for name in names]
    return Table([heading, *columns], rows, digits, paired)


def differences(columns: Columns, baseline: str, *more: tuple[str, str]) -> Columns:
    """Each other row less the `baseline`, and the first less the second of `more`, seed by seed."""
    pairs = [(name, baseline) for name in next(iter(columns.values())) if name != baseline] + list(more)
    return {
        title: {f"{a} − {b}": [x - y for x, y in zip(rows[a], rows[b], strict=True)] for a, b in pairs}
        for title, rows in columns.items()
    }
