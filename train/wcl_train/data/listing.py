"""Every image that a table lists or a folder holds, for uses that need no splits and no labels."""

from dataclasses import dataclass
from pathlib import Path

from wcl_train.data.entries import read_entries
from wcl_train.data.locate import ImageFinder
from wcl_train.data.names import SPLIT_NAMES
from wcl_train.errors import UserError


@dataclass(frozen=True)
class Listing:
    paths: list[Path]
    labels: list[str]  # one name for each image, or none at all
    groups: list[str]


def list_images(source: Path) -> Listing:
    if source.is_file():
        entries = read_entries(source, labelled=False)
        labelled = [entry for entry in entries if entry.label]
        return Listing([e.path for e in entries], [e.label for e in labelled], [e.group for e in labelled])
    if not source.is_dir():
        raise UserError(f"--data {source} is neither a table nor a folder")
    finder = ImageFinder()
    if not (paths := finder.images(source)):
        raise finder.no_images(source)
    for note in finder.notes():
        print(note)
    labels = [_class_folder(path.relative_to(source)) for path in paths]
    return Listing(paths, labels, labels) if all(labels) else Listing(paths, [], [])


def _class_folder(file: Path) -> str:
    """CLASS in CLASS/… and in SPLIT/CLASS/…, or nothing."""
    folders = list(file.parent.parts)
    if folders and folders[0].lower() in SPLIT_NAMES:
        del folders[0]
    return folders[0] if folders else ""
