"""Label tables and class lists, as published and as spreadsheets save them again."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wcl_train.errors import UserError
from wcl_train.support.text import read_text

DELIMITERS = (",", ";", "\t", "|", " ")
KEY_NAMES = ("", "file", "filename", "image", "imagename", "id", "name")  # what people call a key that had no name
HEADER_LINES = 20  # how far down a header may stand


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]

    def text(self, column: str) -> str:
        if not self.cells[column]:
            raise UserError(f"{self.path}, line {self.line}: {column} is empty")
        return self.cells[column]

    def choice(self, column: str, allowed: Sequence[int]) -> int:
        """The cell as one of the `allowed` whole numbers; 1, +1, 1.0 and 1,00 are the same."""
        value = self.text(column)
        match = re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", value.replace("−", "-"))
        if not match or int(match[1]) not in allowed:
            choices = ", ".join(map(str, allowed))
            raise UserError(f"{self.path}, line {self.line}: {column} is {value!r}, but must be one of {choices}")
        return int(match[1])


def read_table(path: Path, columns: Sequence[str], *, unnamed_key: bool = False, headless: bool = False) -> list[Row]:
    """Read `columns`, the first of which is a unique key, from the rows under the line that names them.

    With `unnamed_key` the header may leave out the key's name. With `headless` the file may have no
    header at all, and then holds just `columns`, in order.
    """
    lines = read_text(path).split("\n")
    names = [_plain(column) for column in columns]
    found = _find_header(lines, names, unnamed_key)
    if found is None and headless:
        first = next((line for line in lines if line.strip(' ,;\t"')), "")
        found = (0, next((mark for mark in DELIMITERS if mark in first.strip()), " "), names)
    if found is None:
        start = next((line.strip()[:600] for line in lines if re.search(r"[^\W\d]", line)), "")
        raise UserError(f"{path} has no header with the columns {', '.join(columns)}; it starts with {start!r}")
    start_line, delimiter, header = found
    if repeated := [column for column, name in zip(columns, names, strict=True) if header.count(name) > 1]:
        raise UserError(f"{path} has more than one column named {repeated[0]}")
    places = {column: header.index(name) for column, name in zip(columns, names, strict=True)}

    rows: dict[str, Row] = {}
    for number, cells in _split(path, lines, start_line, delimiter):
        if not any(cells) or _plain(cells[0]) == header[0] == names[0]:
            continue
        if len(cells) <= max(places.values()) or any(cells[len(header) :]) or _short(cells, header, delimiter):
            raise UserError(f"{path}, line {number}: expected {len(header)} values, found {len(cells)}")
        row = Row(path, number, {column: cells[place] for column, place in places.items()})
        name = row.text(columns[0])
        if name in rows:
            raise UserError(f"{path}, line {number}: {name} is already on line {rows[name].line}")
        rows[name] = row
    if not rows:
        raise UserError(f"{path} has no rows")
    return list(rows.values())


def read_class_list(path: Path) -> list[str]:
    """One class on a line. A WordNet id may be followed by its description, and `#` starts a comment line."""
    names = []
    for line in read_text(path).split("\n"):
        name = line.strip().strip(',;"\t ')
        if name and not name.startswith("#"):
            wnids = re.findall(r"\bn\d{8}\b", name, re.IGNORECASE)
            names += wnids or [name]
    if not names:
        raise UserError(f"{path} lists no classes")
    return names


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _short(cells: list[str], header: list[str], delimiter: str) -> bool:
    """Between spaces an empty cell leaves no trace, so a short row would shift its values."""
    return delimiter == " " and len(cells) < len(header)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _split(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":
        yield from ((number, line.split()) for number, line in enumerate(lines[start:], start + 1))
        return
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}") from None


def _find_header(lines: list[str], names: list[str], unnamed_key: bool) -> tuple[int, str, list[str]] | None:
    """The number of the header's line, the delimiter, and the plain name of each column."""
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in DELIMITERS:
            header = [_plain(cell) for cell in _cells(line[:10_000], delimiter)]
            if set(names) <= set(header):
                return number, delimiter, header
            if unnamed_key and set(names[1:]) <= set(header):
                return number, delimiter, [names[0], *(header[1:] if header[0] in KEY_NAMES else header)]
    return None
