"""A table's other columns, and its paths: whether they hold a split, subjects, or a misspelt attribute."""

import re
from collections import defaultdict
from dataclasses import replace
from difflib import get_close_matches

from wcl_train.data import names
from wcl_train.data.entries import Entry
from wcl_train.data.names import SPLIT_NAMES, one_spelling, suggests
from wcl_train.data.tables import plain_name
from wcl_train.errors import UserError, some
from wcl_train.recipe import Recipe

MOST_PARTS = 10  # a column with more values is no split, unless its name says so


def split_column(entries: list[Entry], recipe: Recipe) -> str | None:
    """For a table with no column named split: the one that holds only names of splits, if there is one."""
    certain, possible = [], []
    for column in entries[0].others:
        values = {entry.others[column] for entry in entries}
        splits = {SPLIT_NAMES.get(value.lower()) for value in values}
        if None not in splits:
            possible.append(column)
            if len(splits) > 1:
                certain.append(column)
        elif 1 < len(values) < len(entries) and _may_be_split(column, values):
            possible.append(column)
    if len(certain) == 1:
        return certain[0]
    hints = [f"the column {column!r}" for column in possible] + _held_out_paths(entries)
    if hints:
        raise UserError(
            f"{recipe.data} has no column named split, but these may mark images that you hold out. Give it such a "
            f"column, with the values train, val and test, or pass --no-detect-split to have a split made:{some(hints)}"
        )
    return None


def _may_be_split(column: str, values: set[str]) -> bool:
    if suggests(names.SPLIT_COLUMN, column) or suggests(names.HELD_OUT, column):
        return True
    marked = (value.lower() in SPLIT_NAMES or suggests(names.HELD_OUT, value) for value in values)
    return len(values) <= MOST_PARTS and any(marked)


def _held_out_paths(entries: list[Entry]) -> list[str]:
    """A folder that holds every image sets none apart, and neither does one that is named after its images' class."""
    by_label = {(entry.file.rpartition("/")[0], entry.label) for entry in entries}
    paths = [set(folder.split("/")) - {label} for folder, label in by_label]
    folders = set.union(*paths) - set.intersection(*paths)
    found = [f"the folder {name!r}" for name in sorted(folders) if suggests(names.HELD_OUT, name)]
    prefixes = {re.split(r"[\W\d_]", entry.file.rpartition("/")[2].lower())[0] for entry in entries}
    splits = sorted(prefixes & SPLIT_NAMES.keys())
    return found + ([f"the files that begin with {' and '.join(map(repr, splits))}"] if len(splits) > 1 else [])


def with_split_from(column: str, entries: list[Entry]) -> list[Entry]:
    return [replace(entry, split=SPLIT_NAMES[entry.others[column].lower()]) for entry in entries]


def subject_columns(entries: list[Entry], recipe: Recipe) -> dict[str, list[str | None]]:
    """The other columns that seem to name a patient or the like, with each row's subject where it has one."""
    if recipe.split_by and not recipe.subject_column:
        return {}
    found = {}
    for column in sorted(entries[0].others, key=lambda column: not suggests(names.PERSON_COLUMN, column)):
        named = suggests(names.PERSON_COLUMN, column)
        if named or suggests(names.CASE_COLUMN, column) or (not recipe.split_by and suggests(names.ID_COLUMN, column)):
            values = [one_spelling(entry.others[column]) for entry in entries]
            groups = [entry.group for entry in entries]
            numbers_the_groups = len(set(zip(groups, values, strict=True))) == len(set(groups))
            if named or not numbers_the_groups:
                found[column] = [None if value in names.NO_VALUE else value for value in values]
    return found


def check_subjects(entries: list[Entry], others: dict[str, list[str | None]], recipe: Recipe) -> None:
    """Refuse a table in which one subject's images may be both trained on and scored."""
    if recipe.subject_column:
        gaps = sorted((entry.line, entry.subject) for entry in entries if one_spelling(entry.subject) in names.NO_VALUE)
        if gaps:
            raise UserError(
                f"in {recipe.data}, {len(gaps):,} row(s) seem to have no {recipe.split_by}, so no split is safe for "
                f"them. Give each a value, or remove them:{some([f'line {line}: {text!r}' for line, text in gaps])}"
            )
    # Rows are sure to stay together if they have one split already, or else one value of `split_by`.
    sides = [entry.split or one_spelling(entry.subject) or entry.file for entry in entries]

    def is_divided(subjects: list[str | None]) -> bool:
        sides_of = defaultdict(set)
        for subject, side in zip(subjects, sides, strict=True):
            sides_of[subject].add(side)
        return any(len(each) > 1 for subject, each in sides_of.items() if subject)

    if divided := [column for column, subjects in others.items() if is_divided(subjects)]:  # patients come first
        no = "rename the column" if recipe.split_by else "pass --split-by none"
        raise UserError(
            f"in {recipe.data}, rows with the same {' or '.join(divided)} could be both trained on and scored, which "
            f"makes scores too high. Pass --split-by {divided[0]!r} to keep them in one split, or {no} if all "
            "those images are unrelated"
        )


def check_attribute_column(entries: list[Entry], recipe: Recipe) -> None:
    """Without the attribute, the worst group would be the worst class, which scores higher."""
    for column in entries[0].others:
        if not entries[0].attribute and get_close_matches(plain_name(column), ["attribute", "attr"], cutoff=0.8):
            raise UserError(
                f"{recipe.data} has a column {column!r}, but none named attribute. "
                "Rename it to attribute if it defines the groups, and to something unlike that if not"
            )
