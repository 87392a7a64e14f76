"""Class folders: the user's own, and ImageNet's."""

import sys
from pathlib import Path

from wcl_train.data.locate import child, children, find
from wcl_train.data.splits import Data, Split, by_class
from wcl_train.data.tables import read_class_list, read_table
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"}


def read_folders(recipe: Recipe) -> Data:
    root, imagenet = Path(recipe.data), recipe.dataset == "imagenet"
    train = find(root, ("ILSVRC/Data/CLS-LOC",) if imagenet else (), "train")
    names = [path.name for path in children(train) if path.is_dir()]
    if recipe.classes:
        spelling = {name.lower(): name for name in names} | {name: name for name in names}
        wanted = read_class_list(Path(recipe.classes))
        if absent := [name for name in wanted if name not in spelling and name.lower() not in spelling]:
            raise UserError(f"{recipe.classes} lists classes that {train} lacks: {', '.join(absent[:10])}")
        names = sorted({spelling.get(name) or spelling[name.lower()] for name in wanted})
    if len(names) < 2:
        raise UserError(f"{train} needs a folder of images for each of two or more classes, but has {len(names)}")

    def held_out(folder: Path | None) -> Split | None:
        if folder is None:
            return None
        found = [path.name for path in children(folder) if path.is_dir()]
        if imagenet and not found:
            return _flat_split(folder, root, names)
        if not found:
            raise UserError(f"{folder} has no class folders")
        if not recipe.classes and (unknown := sorted(set(found) - set(names))):
            raise UserError(f"{folder} has classes that {train} lacks: {', '.join(unknown[:10])}")
        return _class_split(folder, names, complete=False)

    val = held_out(child(train.parent, "val", "valid", "validation"))
    test_folder = None if imagenet else child(train.parent, "test")  # ImageNet's test/ has no labels
    if val is not None and test_folder and not any(path.is_dir() for path in children(test_folder)):
        print(f"{test_folder} has no class folders, so scores use the validation images", file=sys.stderr)
        test_folder = None
    test = held_out(test_folder)
    scored = val if test is None else test
    if scored is None:
        raise UserError(f"{train.parent} holds no val{'' if imagenet else ' or test'} folder beside train")
    return Data(names, names, _class_split(train, names, complete=True), scored, val)


def _class_split(folder: Path, names: list[str], *, complete: bool) -> Split:
    paths: list[Path] = []
    labels: list[int] = []
    for label, name in enumerate(names):
        found = _image_files(folder / name) if (folder / name).is_dir() else []
        if complete and not found:
            raise UserError(f"{folder / name} holds no images ({', '.join(sorted(SUFFIXES))})")
        paths += found
        labels += [label] * len(found)
    return by_class(paths, labels)


def _image_files(folder: Path) -> list[Path]:
    found = []
    for path in children(folder):
        if path.suffix.lower() in SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found += _image_files(path)
    return found


def _flat_split(folder: Path, root: Path, names: list[str]) -> Split:
    """Kaggle's ImageNet: one folder of images, labelled by a table."""
    places = (root, folder.parent, *folder.parents[1:4])
    table = next(filter(None, (child(place, "LOC_val_solution.csv") for place in places)), None)
    if table is None:
        raise UserError(f"{folder} has no class folders, and {root} holds no LOC_val_solution.csv to label it")
    files = {path.stem.lower(): path for path in _image_files(folder)}
    label_of = {name.lower(): label for label, name in enumerate(names)}
    samples = []
    for row in read_table(table, ("ImageId", "PredictionString")):
        name, wnid = row.text("ImageId"), row.text("PredictionString").split()[0].lower()
        if wnid in label_of:
            samples.append((label_of[wnid], files.get(name.lower(), folder / f"{name}.JPEG")))
    samples.sort()
    return by_class([path for _, path in samples], [label for label, _ in samples])
