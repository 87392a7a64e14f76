"""The user's own table: a row for each image, with its label and perhaps its attribute and its split."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from wcl_train.data import columns
from wcl_train.data.entries import Entry, read_entries
from wcl_train.data.leaks import clusters
from wcl_train.data.names import check_spellings, one_spelling
from wcl_train.data.splits import Data, History, Split
from wcl_train.data.table_split import check_given_split, make_split
from wcl_train.errors import UserError, some
from wcl_train.recipe import Recipe


def read_own_table(recipe: Recipe, history: History, decode: Callable[[Split], Split]) -> Data:
    """`decode` adds the images' digests, which a split that is made here needs to keep copies together."""
    table = Path(recipe.data)
    if (recipe.target, recipe.attribute) != (Recipe.target, Recipe.attribute):
        raise UserError(f"target and attribute are for CelebA; in {table}, name the columns label and attribute")
    entries = read_entries(table, labelled=True, split_by=recipe.subject_column)
    split_column = "split" if entries[0].split else None
    if not split_column and recipe.detect_split and (split_column := columns.split_column(entries, recipe)):
        entries = columns.with_split_from(split_column, entries)
    if not split_column and history.split_of.keys() == {entry.file for entry in entries}:
        entries = [replace(entry, split=history.split_of[entry.file]) for entry in entries]

    classes = sorted({entry.label for entry in entries})
    attributes = sorted({entry.attribute for entry in entries})
    groups = dict(sorted({(entry.label, entry.attribute): entry.group for entry in entries}.items()))
    other_subjects = columns.subject_columns(entries, recipe)
    if len(classes) < 2:
        raise UserError(f"{table} needs two or more classes, but every label is {classes[0]!r}")
    if shared := [name for name, count in Counter(groups.values()).items() if count > 1]:
        raise UserError(f"in {table}, two groups are both called {shared[0]!r}; rename a label or an attribute")
    if not history.earlier_release:
        check_spellings(classes, f"in {table}, the labels")
        check_spellings(attributes, f"in {table}, the attributes")
        columns.check_attribute_column(entries, recipe)
        if split_column and recipe.subject_column:
            check_given_split(entries, recipe)
        columns.check_subjects(entries, other_subjects, recipe)
    elif history.scoring:  # the split stands, so once subjects are named, the divided ones are left out of the scores
        columns.check_subjects(entries, {} if recipe.split_by else other_subjects, recipe)

    label_index, attribute_index, group_index = (
        {name: index for index, name in enumerate(names)} for names in (classes, attributes, groups.values())
    )
    subjects = [one_spelling(entry.subject) or None for entry in entries]
    everything = decode(
        Split(
            images=[entry.path for entry in entries],
            labels=torch.tensor([label_index[entry.label] for entry in entries]),
            groups=torch.tensor([group_index[entry.group] for entry in entries]),
            subjects=clusters(len(entries), subjects, *other_subjects.values()),
        )
    )
    if not entries[0].split:
        entries = make_split(entries, everything.digests, recipe)
    train, val, test = (
        everything.take([row for row, entry in enumerate(entries) if entry.split == name])
        for name in ("train", "val", "test")
    )
    scored = "val" if len(val) and (recipe.test_split == "val" or not len(test)) else "test"
    _check_coverage(table, entries, scored)
    return Data(
        classes,
        list(groups.values()),
        train,
        val if scored == "val" else test,
        val if len(val) else None,
        group_attributes=[attribute_index[attribute] for _, attribute in groups if attribute],
        made_split=[] if split_column else [_as_row(entry, recipe.subject_column) for entry in entries],
        table=table,
        notes=_notes(entries, split_column, recipe),
    )


def _notes(entries: list[Entry], split_column: str | None, recipe: Recipe) -> list[str]:
    if split_column:
        notes = [f"The split comes from the column {split_column!r}."]
    else:
        notes = [
            f"The table has no split column. This split has the seed {recipe.split_seed}, and goes into split.csv."
        ]
    if not entries[0].attribute:
        notes.append("The table has no attribute column, so each class is a group.")
    if recipe.subject_column and not recipe.score_trained_images:
        notes.append(f"No value of {recipe.split_by} is both trained on and scored.")
    elif not recipe.split_by:
        notes.append("If several images show one patient or product, keep them together with --split-by COLUMN.")
    if unread := [column for column in entries[0].others if column != split_column]:
        notes.append(f"Other columns: {', '.join(unread[:10])}.")
    return notes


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
