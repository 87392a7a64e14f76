"""Finding files and folders whatever their letter case, and however the archive was unpacked."""

from pathlib import Path

from wcl_train.errors import UserError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"}


def children(folder: Path) -> list[Path]:
    """The sorted entries, less the hidden ones and those that archivers and file servers leave."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds."""
    present = {path.name.lower(): path for path in children(folder)} if folder.is_dir() else {}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def find(root: Path, folders: tuple[str, ...], *names: str) -> Path:
    """The first of `names` in `root` or in one of its `folders`."""
    for folder in ("", *folders):
        if found := child(root / folder, *names):
            return found
    also = f" (also looked in {', '.join(folders)})" if folders else ""
    raise UserError(f"{root} holds no {' or '.join(names)}{also}")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in children(folder) if not _is_image(path) and _is_folder(path)]


def loose_images(folder: Path) -> list[Path]:
    return [path for path in children(folder) if _is_image(path)]


def image_files(folder: Path, visited: dict[Path, Path] | None = None) -> list[Path]:
    """The images in `folder` and below. No link may lead upwards, or to a folder that is already in `visited`."""
    visited = {} if visited is None else visited
    real = folder.resolve()
    if folder.is_symlink() and folder.parent.resolve().is_relative_to(real):
        raise UserError(f"{folder} is a link to {real}, which contains it; remove the link")
    if visited.setdefault(real, folder) != folder:
        raise UserError(f"{visited[real]} and {folder} are the same folder, through a link; remove the link")
    found = []
    for path in children(folder):
        if _is_image(path):
            found.append(path)
        elif _is_folder(path):
            found += image_files(path, visited)
    return found


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _is_folder(path: Path) -> bool:
    if not path.exists():
        raise UserError(f"{path} is a link to {path.readlink()}, which is missing; repair or remove the link")
    return path.is_dir()
