"""What the user is told about the data before training on it or scoring on it."""

from wcl_train.data.duplicates import warn_of_duplicates
from wcl_train.data.splits import Data
from wcl_train.errors import some, warn
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table

MOST_ROWS = 40


def report_data(recipe: Recipe, data: Data) -> None:
    if not data.labelled:
        print(
            f"{len(data.train):,} images without labels in {recipe.data}. "
            "Labels come only from a table, or from train/CLASS/ beside val/CLASS/ or test/CLASS/."
        )
        return
    if recipe.dataset == "table":
        print(_table_summary(recipe, data))
    sizes = zip(data.group_names, data.group_sizes(data.test), strict=True)
    if unscored := [name for name, size in sizes if not size]:
        warn(f"these groups have no test image, so the worst group is found without them:{some(unscored)}")
    warn_of_duplicates(data)


def _table_summary(recipe: Recipe, data: Data) -> str:
    splits = {"train": data.train, "val": data.val, "test": data.test}
    if data.val is data.test:
        splits = {"train": data.train, "val, which is scored": data.val}
    sizes = {name: data.group_sizes(split) for name, split in splits.items() if split}
    rows: list[list[Entry]] = [list(row) for row in zip(data.group_names, *sizes.values(), strict=True)]
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS:] = [[f"and {len(rows) - MOST_ROWS:,} more groups"] + [None] * len(sizes)]
    rows.append(["All", *map(sum, sizes.values())])
    text = Table(["Group", *sizes], rows).plain()
    if data.made_split:
        text += (
            f"\nThe table has no split column. This split has the seed {recipe.split_seed}, and goes into split.csv."
        )
    if recipe.split_by:
        text += f"\nEach value of {recipe.split_by} is in one split only."
    elif data.made_split:
        text += "\nIf several images show one patient or product, keep them together with --split-by COLUMN."
    return text
