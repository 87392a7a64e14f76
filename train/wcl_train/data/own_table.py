"""The user's own table: a row for each image, with its label and perhaps its attribute and its split."""

import os
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from wcl_train.data.splits import SPLIT_NAMES, Data, Split
from wcl_train.data.tables import Row, read_table
from wcl_train.errors import UserError, some, warn
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import derive_seed
from wcl_train.support.text import composed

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

    @property
    def group(self) -> str:
        return f"{self.label} / {self.attribute}" if self.attribute else self.label


def read_own_table(recipe: Recipe) -> Data:
    table = Path(recipe.data)
    if (recipe.target, recipe.attribute) != (Recipe.target, Recipe.attribute):
        raise UserError(f"target and attribute are for CelebA; in {table}, name the columns label and attribute")
    entries = read_entries(table, labelled=True)
    given_split = bool(entries[0].split)
    if not given_split:
        entries = _make_split(entries, recipe)

    classes = sorted({entry.label for entry in entries})
    attributes = sorted({entry.attribute for entry in entries})
    groups = {(entry.label, entry.attribute): entry.group for entry in entries}
    groups = dict(sorted(groups.items()))
    if len(classes) < 2:
        raise UserError(f"{table} needs two or more classes, but every label is {classes[0]!r}")
    if shared := [name for name, count in Counter(groups.values()).items() if count > 1]:
        raise UserError(f"in {table}, two groups are both called {shared[0]!r}; rename a label or an attribute")
    for names in (classes, attributes):
        spellings = Counter(name.casefold() for name in names)
        if alike := [repr(name) for name in names if spellings[name.casefold()] > 1]:
            warn(f"in {table}, these differ only in letter case, and count as different: {', '.join(alike[:10])}")
    label_index = {name: index for index, name in enumerate(classes)}
    group_index = {name: index for index, name in enumerate(groups.values())}

    def split(name: str) -> Split:
        members = [entry for entry in entries if entry.split == name]
        return Split(
            [entry.path for entry in members],
            torch.tensor([label_index[entry.label] for entry in members], dtype=torch.int64),
            torch.tensor([group_index[entry.group] for entry in members], dtype=torch.int64),
        )

    train, val, test = split("train"), split("val"), split("test")
    scored = "val" if len(val) and (recipe.test_split == "val" or not len(test)) else "test"
    _check_coverage(table, entries, scored)
    columns = ("file", "label", "attribute", "split") if entries[0].attribute else ("file", "label", "split")
    return Data(
        classes,
        list(groups.values()),
        train,
        val if scored == "val" else test,
        val if len(val) else None,
        group_attributes=[attributes.index(attribute) for _, attribute in groups if attribute],
        made_split=[] if given_split else [{name: getattr(entry, name) for name in columns} for entry in entries],
    )


def read_entries(table: Path, *, labelled: bool) -> list[Entry]:
    """Sorted by file, so that sorting the table in a spreadsheet changes nothing."""
    required = ("file", "label") if labelled else ("file",)
    optional = [name for name in ("label", "attribute", "split") if name not in required]
    entries = [_entry(row) for row in read_table(table, required, optional=optional)]
    if missing := [f"line {entry.line}: {entry.file}" for entry in entries if not entry.path.is_file()]:
        raise UserError(f"{table} lists files that are missing from {table.parent}:{some(missing)}")
    first_line: dict[Path, int] = {}
    for entry in entries:  # however each is spelled, and through links
        if (line := first_line.setdefault(entry.path.resolve(), entry.line)) != entry.line:
            raise UserError(f"{table}, line {entry.line}: {entry.file} is already on line {line}")
    return sorted(entries, key=lambda entry: entry.file)


def _entry(row: Row) -> Entry:
    cells = {column: composed(row.text(column)) for column in row.cells}
    for column, value in cells.items():
        if value in SPREADSHEET_ERRORS:
            raise UserError(f"{row.path}, line {row.line}: {column} is {value}, left by a formula that failed")
    file = Path(os.path.normpath(cells["file"].replace("\\", "/"))).as_posix()
    spellings = [file, row.text("file"), unicodedata.normalize("NFD", file)]
    path = next((path for name in spellings if (path := row.path.parent / name).is_file()), row.path.parent / file)
    split = cells.get("split", "")
    if split and split.lower() not in SPLIT_NAMES:
        raise UserError(f"{row.path}, line {row.line}: split is {split!r}, but must be train, val or test")
    label, attribute = cells.get("label", ""), cells.get("attribute", "")
    return Entry(file, path, row.line, label, attribute, SPLIT_NAMES.get(split.lower(), ""))


def _make_split(entries: list[Entry], recipe: Recipe) -> list[Entry]:
    """Split each group by itself. It gets one test image or more, and if it has another, one for training."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.group].append(entry)
    split_of = {}
    for members in groups.values():
        members.sort(key=lambda entry: derive_seed(recipe.split_seed, "split", entry.file))
        spare = len(members) - 1
        test = max(1, min(spare, round(recipe.test_share * len(members))))
        val = min(spare - test, round(recipe.val_share * len(members)))
        for place, entry in enumerate(members):
            split_of[entry.file] = "test" if place < test else "val" if place < test + val else "train"
    return [replace(entry, split=split_of[entry.file]) for entry in entries]


def _check_coverage(table: Path, entries: list[Entry], scored: str) -> None:
    """The worst group cannot be found unless every class is learnt and every group is scored."""
    for kind, split in (("label", "train"), ("group", scored)):
        covered = {getattr(entry, kind) for entry in entries if entry.split == split}
        first_line: dict[str, int] = {}
        for entry in sorted(entries, key=lambda entry: entry.line):
            if getattr(entry, kind) not in covered:
                first_line.setdefault(getattr(entry, kind), entry.line)
        if first_line:
            names = [f"{name!r}, first on line {line}" for name, line in first_line.items()]
            raise UserError(
                f"{table} has no {split} image for these {kind}s; correct their rows or add more:{some(names)}"
            )
