"""The user's own table: a row for each image, with its label and perhaps its attribute and its split."""

from collections import Counter
from pathlib import Path

import torch

from wcl_train.data.entries import Entry, read_entries
from wcl_train.data.splits import Data, Split
from wcl_train.data.table_split import check_given_split, make_split, warn_of_unknown_subjects
from wcl_train.errors import UserError, some, warn
from wcl_train.recipe import Recipe


def read_own_table(recipe: Recipe) -> Data:
    table = Path(recipe.data)
    if (recipe.target, recipe.attribute) != (Recipe.target, Recipe.attribute):
        raise UserError(f"target and attribute are for CelebA; in {table}, name the columns label and attribute")
    entries = read_entries(table, labelled=True, split_by=recipe.split_by)
    if recipe.split_by:
        warn_of_unknown_subjects(entries, recipe)
    given_split = bool(entries[0].split)
    if not given_split:
        entries = make_split(entries, recipe)
    elif recipe.split_by:
        check_given_split(entries, recipe)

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
    return Data(
        classes,
        list(groups.values()),
        train,
        val if scored == "val" else test,
        val if len(val) else None,
        group_attributes=[attributes.index(attribute) for _, attribute in groups if attribute],
        made_split=[] if given_split else [_as_row(entry, recipe.split_by) for entry in entries],
        table=table,
    )


def _as_row(entry: Entry, split_by: str) -> dict[str, str]:
    """The columns that were read, so that the same recipe reads the row again."""
    cells = {"file": entry.file, "label": entry.label, "attribute": entry.attribute, "split": entry.split}
    return {column: value for column, value in (cells | {split_by: entry.subject}).items() if value}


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
