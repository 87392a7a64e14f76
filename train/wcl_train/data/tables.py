"""Label tables and class lists, as published and as spreadsheets save them again."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wcl_train.errors import UserError
from wcl_train.support.text import composed, read_text, unguarded

DELIMITERS = (",", ";", "\t", "|", " ")
KEY_NAMES = ("", "file", "filename", "image", "imagename", "id", "name")  # what people call a key that had no name
HEADER_LINES = 20  # how far down a header may stand


@dataclass(frozen=True)
class Header:
    line: int  # counted from 1; 0 where the file has none
    delimiter: str
    titles: list[str]  # as they are written

    @cached_property
    def names(self) -> list[str]:
        return [plain_name(title) for title in self.titles]


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]
    others: Mapping[str, str]  # the columns that were not asked for, by title

    def text(self, column: str) -> str:
        if not self.cells[column]:
            raise UserError(f"{self.path}, line {self.line}: {column} is empty")
        if "\n" in self.cells[column]:
            raise UserError(
                f"{self.path}, line {self.line}: {column} runs over a line break; check its quotation marks"
            )
        return self.cells[column]

    def choice(self, column: str, allowed: Sequence[int]) -> int:
        """The cell as one of the `allowed` whole numbers; 1, +1, 1.0, 1,00 and 1E+00 are the same."""
        value = self.text(column)
        match = re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?([eE]\+?0+)?", value.replace("−", "-"))
        if not match or int(match[1]) not in allowed:
            choices = ", ".join(map(str, allowed))
            raise UserError(f"{self.path}, line {self.line}: {column} is {value!r}, but must be one of {choices}")
        return int(match[1])


def read_table(
    path: Path,
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    others: bool = False,
    unnamed_key: bool = False,
    headless: bool = False,
) -> list[Row]:
    """Read `columns`, the first of which is a unique key, from the rows under the line that names them.

    The `optional` columns are read if the header has them, and with `others` the rest are too. With `unnamed_key`
    the header may leave out the key's name. With `headless` the file may have no header at all, and then holds just
    `columns`, in order.
    """
    lines = read_text(path).split("\n")
    names = [plain_name(column) for column in columns]
    header = _find_header(lines, names, unnamed_key)
    if header is None and headless:
        first = next((line for line in lines if line.strip(' ,;\t"')), "")
        header = Header(0, next((mark for mark in DELIMITERS if mark in first.strip()), " "), names)
    if header is None:
        start = next((line.strip()[:600] for line in lines if re.search(r"[^\W\d]", line)), "")
        raise UserError(f"{path} has no header with the columns {', '.join(columns)}; it starts with {start!r}")
    present = [column for column in (*columns, *optional) if plain_name(column) in header.names]
    if repeated := [column for column in present if header.names.count(plain_name(column)) > 1]:
        raise UserError(f"{path} has more than one column named {repeated[0]}")
    places = {column: header.names.index(plain_name(column)) for column in present}
    other_places = _other_places(header, set(places.values())) if others else {}

    rows: dict[str, Row] = {}
    for number, cells in _split(path, lines, header):
        if not any(cells) or [plain_name(cell) for cell in cells[:2]] == header.names[:2]:  # tables joined end to end
            continue
        if len(cells) <= max(places.values()) or any(cells[len(header.names) :]) or _short(cells, header):
            raise UserError(f"{path}, line {number}: expected {len(header.names)} values, found {len(cells)}")
        row = Row(path, number, _cells_at(places, cells), _cells_at(other_places, cells))
        name = row.text(columns[0])
        if name in rows:
            raise UserError(f"{path}, line {number}: {name} is already on line {rows[name].line}")
        rows[name] = row
    if not rows:
        raise UserError(f"{path} has no rows")
    return list(rows.values())


def read_class_list(path: Path, folder: Path, classes: Sequence[str]) -> list[str]:
    """Those of `folder`'s `classes` that the file lists, one on a line, sorted.

    A WordNet id may be followed by its description, and `#` starts a comment line.
    """
    exact = {composed(name): name for name in classes}
    any_case = {name.casefold(): own for name, own in exact.items()}

    def own_name(name: str) -> str | None:
        return exact.get(name) or any_case.get(name.casefold())

    wanted = []
    for line in composed(read_text(path)).split("\n"):
        name = line.strip() if own_name(line.strip()) else line.strip().strip(',;"\t ')
        if own_name(name):
            wanted.append(name)
        elif name and not name.startswith("#"):
            wanted += re.findall(r"\bn\d{8}\b", name, re.IGNORECASE) or [name]
    if not wanted:
        raise UserError(f"{path} lists no classes")
    if absent := [name for name in wanted if not own_name(name)]:
        raise UserError(f"{path} lists classes that {folder} lacks: {', '.join(absent[:10])}")
    return sorted({own for name in wanted if (own := own_name(name))})


def plain_name(name: str) -> str:
    """A column's name as headers are compared."""
    return re.sub(r"[\s_-]", "", composed(unguarded(name))).lower()


def _other_places(header: Header, taken: set[int]) -> dict[str, int]:
    """By title, or by number for a column without a title of its own."""
    places: dict[str, int] = {}
    for place, title in enumerate(map(unguarded, header.titles)):
        if place not in taken:
            places[title if title and title not in places else f"column {place + 1}"] = place
    return places


def _cells_at(places: Mapping[str, int], cells: list[str]) -> dict[str, str]:
    return {column: unguarded(cells[place]) if place < len(cells) else "" for column, place in places.items()}


def _short(cells: list[str], header: Header) -> bool:
    """Between spaces an empty cell leaves no trace, so a short row would shift its values."""
    return header.delimiter == " " and len(cells) < len(header.names)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _split(path: Path, lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header, with the line that it starts on."""
    body = lines[header.line :]
    if header.delimiter == " ":
        yield from ((number, line.split()) for number, line in enumerate(body, header.line + 1))
        return
    # Only a cell whose quote never closes takes in the blank line that is added here.
    reader = csv.reader((f"{line}\n" for line in [*body, ""]), delimiter=header.delimiter, skipinitialspace=True)
    number = header.line + 1
    try:
        for cells in reader:
            if cells and reader.line_num > len(body):
                raise UserError(f"{path}, line {number}: a quotation mark opens here and never closes")
            yield number, [cell.strip() for cell in cells]
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}") from None


def _find_header(lines: list[str], names: list[str], unnamed_key: bool) -> Header | None:
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in DELIMITERS:
            titles = _cells(line[:10_000], delimiter)
            found = [plain_name(title) for title in titles]
            if set(names) <= set(found):
                return Header(number, delimiter, titles)
            if unnamed_key and set(names[1:]) <= set(found):
                return Header(number, delimiter, [names[0], *(titles[1:] if found[0] in KEY_NAMES else titles)])
    return None
