"""Finding files and folders whatever their letter case, and however the archive was unpacked."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from PIL import Image, ImageFile

from wcl_train.errors import UserError


def _pillow_suffixes() -> frozenset[str]:
    """Of the formats that Pillow opens, less those that it can only recognise, such as HDF5 and MPEG."""
    suffixes = Image.registered_extensions()
    stubs = ImageFile.StubImageFile.__subclasses__()
    formats = set(Image.OPEN) - {stub.format for stub in stubs} - {"MPEG"}
    return frozenset(suffix for suffix, name in suffixes.items() if name in formats)


SUFFIXES = _pillow_suffixes()


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted, less the hidden ones and those that archivers and file servers leave."""
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: os.path.normcase(entry.name))


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds."""
    present = {entry.name.lower(): Path(entry) for entry in _entries(folder)} if folder.is_dir() else {}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def find(root: Path, folders: tuple[str, ...], *names: str) -> Path:
    """The first of `names` in `root` or in one of its `folders`."""
    for folder in ("", *folders):
        if found := child(root / folder, *names):
            return found
    also = f" (also looked in {', '.join(folders)})" if folders else ""
    raise UserError(f"{root} holds no {' or '.join(names)}{also}")


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if _is_folder(entry)]


def loose_images(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if not entry.is_dir() and _suffix(entry) in SUFFIXES]


class ImageFinder:
    """Lists the images in folders, and counts the other files that it passes."""

    def __init__(self, suffixes: Collection[str] = SUFFIXES) -> None:
        self.suffixes = suffixes
        self.others: Counter[str] = Counter()  # by suffix

    def images(self, folder: Path, visited: dict[Path, Path] | None = None) -> list[Path]:
        """Those in `folder` and below. No link may lead upwards, or to a folder that is already in `visited`."""
        visited = {} if visited is None else visited
        real = folder.resolve()
        if folder.is_symlink() and folder.parent.resolve().is_relative_to(real):
            raise UserError(f"{folder} is a link to {real}, which contains it; remove the link")
        if visited.setdefault(real, folder) != folder:
            raise UserError(f"{visited[real]} and {folder} are the same folder, through a link; remove the link")
        found = []
        for entry in _entries(folder):
            if _is_folder(entry):
                found += self.images(Path(entry), visited)
            elif _suffix(entry) in self.suffixes:
                found.append(Path(entry))
            else:
                self.others[_suffix(entry) or "no suffix"] += 1
        return found

    def notes(self) -> list[str]:
        """A sentence on the other files, if there were any."""
        kinds = ", ".join(f"{suffix} ({count:,})" for suffix, count in self.others.most_common(10))
        return [f"{self.others.total():,} file(s) are not read as images: {kinds}."] if self.others else []

    def no_images(self, folder: Path) -> UserError:
        return UserError(" ".join([f"{folder} holds no images that Pillow can open.", *self.notes()]))


def _suffix(entry: os.DirEntry[str]) -> str:
    return os.path.splitext(entry.name)[1].lower()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and not os.path.exists(entry):
        raise UserError(f"{entry.path} is a link to {os.readlink(entry)}, which is missing; repair or remove the link")
    return entry.is_dir()
