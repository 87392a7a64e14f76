"""What the user is told about the data before training on it or scoring on it."""

from wcl_train.data.splits import Data
from wcl_train.errors import some, warn
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table
from wcl_train.support.text import readable

MOST_ROWS, EXAMPLES = 40, 5


def report_data(recipe: Recipe, data: Data) -> None:
    if not data.labelled:
        print(
            f"{len(data.train):,} images without labels in {recipe.data}. "
            "Labels come only from a table, or from train/CLASS/ beside val/CLASS/ or test/CLASS/."
        )
    if recipe.dataset == "table":
        print(_group_sizes(data))
    for note in data.notes:
        print(readable(note))
    if data.labelled and not data.train.digests:
        print("Copies of the training images were not looked for. Scoring will look for them.")
    if left_out := data.overlap.left_out:
        warn(
            f"{len(left_out):,} test image(s) are left out of the scores, because the encoder trains on them, on "
            f"copies of them or on their subjects:{some([readable(str(file)) for file in left_out.files], EXAMPLES)}"
        )
    if data.overlap.scored:
        cause = "--score-trained-images asks" if recipe.score_trained_images else "this data set's protocol has it"
        warn(f"the encoder trains on {data.overlap.scored:,} of the {len(data.test):,} scored images, as {cause}")


def _group_sizes(data: Data) -> str:
    splits = {"train": data.train, "val": data.val, "test": data.test}
    if data.val is data.test:
        splits = {"train": data.train, "val, which is scored": data.val}
    sizes = {name: data.group_sizes(split) for name, split in splits.items() if split}
    rows: list[list[Entry]] = [list(row) for row in zip(data.group_names, *sizes.values(), strict=True)]
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS:] = [[f"and {len(rows) - MOST_ROWS:,} more groups"] + [None] * len(sizes)]
    rows.append(["All", *map(sum, sizes.values())])
    return Table(["Group", *sizes], rows).plain()
