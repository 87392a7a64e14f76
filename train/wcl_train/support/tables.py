"""Tables for a terminal, for Markdown and for spreadsheets. Whatever a name holds, it stays text."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from wcl_train.support.storage import write_text
from wcl_train.support.text import guarded, readable

# A name, a count, a published figure, nothing, or one measurement a seed.
Entry = str | int | float | None | list[float]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    digits: int = 1
    paired: bool = False  # the measurements are differences, and their spread is the standard error of their mean
    errors: bool = False  # the spread is that standard error, although they are no differences

    @property
    def gives_errors(self) -> bool:
        return self.paired or self.errors

    def plain(self) -> str:
        return tabulate(self._cells(), "firstrow", "simple", disable_numparse=True)

    def markdown(self) -> str:
        cells = [[re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", cell) for cell in line] for line in self._cells()]
        return tabulate(cells, "firstrow", "github", disable_numparse=True)

    def write_csv(self, path: Path) -> None:
        """A column of measurements becomes two: the mean and the spread."""
        measured = [any(isinstance(entry, list) for entry in column) for column in zip(*self.rows, strict=True)]
        header: list[str] = []
        for name, split in zip(self.header, measured, strict=True):
            header += [f"{name} mean", f"{name} {'se' if self.gives_errors else 'sd'}"] if split else [name]
        lines: list[list[object]] = []
        for row in self.rows:
            lines.append([])
            for entry, split in zip(row, measured, strict=True):
                lines[-1] += self._summary(entry) if isinstance(entry, list) else [entry, None][: 1 + split]
        write_csv(path, [header, *lines])

    def _cells(self) -> list[list[str]]:
        return [[self._text(entry) for entry in line] for line in (self.header, *self.rows)]

    def _text(self, entry: Entry) -> str:
        if not isinstance(entry, list):
            return "–" if entry is None else re.sub(r"[\x00-\x1f]", " ", readable(str(entry)))
        mean, spread = self._summary(entry)
        if mean is None:
            return "–"
        text = f"{mean:{'+' if self.paired else ''}.{self.digits}f}"
        return text if spread is None else f"{text} ± {spread:.{self.digits}f}"

    def _summary(self, values: Sequence[float]) -> tuple[float | None, float | None]:
        """The mean and the spread of the values that are not NaN, where there are enough."""
        known = [value for value in values if not math.isnan(value)]
        if len(known) < 2:
            return known[0] if known else None, None
        return statistics.fmean(known), standard_error(known) if self.gives_errors else statistics.stdev(known)


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def write_csv(path: Path, lines: Iterable[Sequence[object]]) -> None:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_spreadsheet_cell(cell) for cell in line] for line in lines)
    text = buffer.getvalue()
    write_text(path, text if text.isascii() else f"\ufeff{text}")  # Excel garbles accents without the mark


def _spreadsheet_cell(cell: object) -> object:
    if isinstance(cell, str):
        return guarded(readable(cell))
    return round(cell, 4) if isinstance(cell, float) else cell
