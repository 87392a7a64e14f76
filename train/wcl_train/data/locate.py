"""Finding files and folders whatever their letter case, and however the archive was unpacked."""

from pathlib import Path

from wcl_train.errors import UserError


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
