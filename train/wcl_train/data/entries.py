"""The rows of the user's own table, each with the image file that it names."""

import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wcl_train.data.names import SPLIT_NAMES, is_rounded
from wcl_train.data.tables import Row, plain_name, read_table
from wcl_train.errors import UserError, some
from wcl_train.support.storage import read_json, write_json
from wcl_train.support.text import composed

COLUMNS = ("file", "label", "attribute", "split")
SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}


@dataclass(frozen=True)
class Entry:
    """One row. A column that the table lacks is empty."""

    file: str  # as the table has it, with forward slashes
    path: Path
    line: int
    label: str
    attribute: str
    split: str
    subject: str  # the value in the `split_by` column, such as a patient or a product
    others: Mapping[str, str] = field(default_factory=dict)  # the remaining columns, by title

    @property
    def group(self) -> str:
        return f"{self.label} / {self.attribute}" if self.attribute else self.label


def read_entries(table: Path, *, labelled: bool, split_by: str = "") -> list[Entry]:
    """Sorted by file, so that sorting the table in a spreadsheet changes nothing."""
    if plain_name(split_by) in COLUMNS:
        raise UserError(
            f"split_by is {split_by!r}, but needs a column of its own, such as a patient or a product. "
            "Every label and attribute must be on both sides of a split"
        )
    required = ["file", "label"] if labelled else ["file"]
    optional = [name for name in COLUMNS if name not in required]
    if split_by:
        required.append(split_by)
    folder = image_folder(table)
    entries = [_entry(row, folder, split_by) for row in read_table(table, required, optional=optional, others=True)]
    if missing := [f"line {entry.line}: {entry.file}" for entry in entries if not entry.path.is_file()]:
        raise UserError(f"{table} lists files that are missing from {folder}:{some(missing)}")
    first_line: dict[Path, int] = {}
    for entry in entries:  # however each is spelled, and through links
        if (line := first_line.setdefault(entry.path.resolve(), entry.line)) != entry.line:
            raise UserError(f"{table}, line {entry.line}: {entry.file} is already on line {line}")
    return sorted(entries, key=lambda entry: entry.file)


def image_folder(table: Path) -> Path:
    """Where the table's paths start: in its own folder, unless a note beside it names another."""
    note = folder_note(table)
    if not note.exists():
        return table.parent
    content = read_json(note)
    if not isinstance(content, dict) or not isinstance(content.get("folder"), str):
        raise UserError(f"{note} is damaged: it names no folder for the images of {table.name}")
    return table.parent / content["folder"]


def write_folder_note(table: Path, folder: Path) -> None:
    """Lets a table that lies away from its images, as a run's split.csv does, be read where it is."""
    write_json(folder_note(table), {"folder": str(folder.absolute())})


def folder_note(table: Path) -> Path:
    return table.with_suffix(".folder.json")


def _entry(row: Row, folder: Path, split_by: str) -> Entry:
    place = f"{row.path}, line {row.line}"
    cells = {column: composed(row.text(column)) for column in row.cells}
    for column, value in cells.items():
        if value in SPREADSHEET_ERRORS:
            raise UserError(f"{place}: {column} is {value}, left by a formula that failed")
    split, subject = cells.get("split", ""), cells.get(split_by, "")
    if split and split.lower() not in SPLIT_NAMES:
        raise UserError(f"{place}: split is {split!r}, but must be train, val or test")
    if is_rounded(subject):
        raise UserError(
            f"{place}: {split_by} is {subject}, a long number that a spreadsheet has rounded; "
            "make the table again with that column as text"
        )
    file = Path(os.path.normpath(cells["file"].replace("\\", "/"))).as_posix()
    return Entry(
        file=file,
        path=_find_file(folder, file, row.text("file")),
        line=row.line,
        label=cells.get("label", ""),
        attribute=cells.get("attribute", ""),
        split=SPLIT_NAMES.get(split.lower(), ""),
        subject=subject,
        others=row.others,
    )


def _find_file(folder: Path, file: str, as_written: str) -> Path:
    for spelling in (file, as_written):
        if (folder / spelling).is_file():
            return folder / spelling
    path = folder
    for name in Path(file).parts:  # any of them may be stored with its accents apart
        path /= name if (path / name).exists() else unicodedata.normalize("NFD", name)
    return path
