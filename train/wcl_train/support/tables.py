"""Tables of means and spreads, as Markdown and as CSV."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# A label, a published figure, no published figure, or one measurement a seed.
Entry = str | float | None | list[float]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    digits: int = 1

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *([self._text(entry) for entry in row] for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def csv(self) -> str:
        """A column of measurements becomes two: the mean and the standard deviation."""
        measured = [any(isinstance(entry, list) for entry in column) for column in zip(*self.rows, strict=True)]
        lines: list[list[object]] = [[]]
        for name, split in zip(self.header, measured, strict=True):
            lines[0] += [f"{name} mean", f"{name} sd"] if split else [name]
        for row in self.rows:
            lines.append([])
            for entry, split in zip(row, measured, strict=True):
                lines[-1] += summarise(entry) if isinstance(entry, list) else [entry, None][: 1 + split]
        return csv_text(lines)

    def _text(self, entry: Entry) -> str:
        if not isinstance(entry, list):
            return "–" if entry is None else str(entry)
        return " ± ".join(f"{value:.{self.digits}f}" for value in summarise(entry) if value is not None) or "–"


def summarise(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation of the values that are not NaN, where there are enough."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None


def csv_text(lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    rounded = ([round(cell, 4) if isinstance(cell, float) else cell for cell in line] for line in lines)
    csv.writer(text, lineterminator="\n").writerows(rounded)
    return text.getvalue()
