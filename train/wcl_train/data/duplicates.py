"""Finding the same image on two sides of a split, by the digests that were taken as the images were decoded."""

from collections import defaultdict

from wcl_train.data.splits import Data, Split
from wcl_train.errors import some, warn
from wcl_train.support.text import readable

EXAMPLES = 5


def warn_of_duplicates(data: Data) -> None:
    splits = {"train": data.train, "val": data.val, "test": None if data.test is data.val else data.test}
    first_rows: dict[int, dict[str, int]] = defaultdict(dict)  # by digest, then by split
    present = {name: split for name, split in splits.items() if split}
    if not all(split.digests for split in present.values()):
        print("Identical images in two splits were not looked for, because check_images is off.")
        return
    for name, split in present.items():
        for row, digest in enumerate(split.digests):
            first_rows[digest].setdefault(name, row)
    shared = [
        " = ".join(f"{_image_name(present[name], row)} ({name})" for name, row in rows.items())
        for rows in first_rows.values()
        if len(rows) > 1
    ]
    if shared:
        trained_on = sum("train" in first_rows[digest] for digest in data.test.digests)
        warn(
            f"{len(shared):,} image(s) are in more than one split, which can make scores too high. {trained_on:,} of "
            f"the {len(data.test):,} scored images are also training images. Keep each image in one split:"
            f"{some(shared, EXAMPLES)}"
        )


def warn_of_earlier_training(data: Data, trained_on: set[int]) -> None:
    """Point out the scored images that a run trained on, although today's training split does not hold them."""
    elsewhere = trained_on - set(data.train.digests)
    if seen := [_image_name(data.test, row) for row, digest in enumerate(data.test.digests) if digest in elsewhere]:
        warn(
            f"the encoder was trained on {len(seen):,} of the {len(data.test):,} scored images, so its scores "
            f"can be higher than on new images:{some(seen, EXAMPLES)}"
        )


def _image_name(split: Split, row: int) -> str:
    return readable(str(split.files[row])) if split.files else f"image {row}"
