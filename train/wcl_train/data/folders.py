"""Folders of images: the user's own, with or without classes, and ImageNet's."""

from pathlib import Path

from wcl_train.data.locate import SUFFIXES, child, find, image_files, loose_images, subfolders
from wcl_train.data.splits import Data, Split, by_class
from wcl_train.data.tables import read_class_list, read_table
from wcl_train.errors import UserError, some, warn
from wcl_train.recipe import Recipe
from wcl_train.support.text import composed


def read_folders(recipe: Recipe) -> Data:
    root, imagenet = Path(recipe.data), recipe.dataset == "imagenet"
    train = find(root, ("ILSVRC/Data/CLS-LOC",), "train") if imagenet else child(root, "train")
    names = [path.name for path in subfolders(train)] if train and train.is_dir() else []
    if len(names) < 2 and not imagenet and not recipe.classes:
        return _without_labels(train if train and train.is_dir() else root)
    if train is None:
        raise UserError(f"{root} holds no train folder, so it has no classes for {recipe.classes} to choose from")
    if recipe.classes:
        names = read_class_list(Path(recipe.classes), train, names)
    if len(names) < 2:
        raise UserError(f"{train} needs a folder of images for each of two or more classes, but has {len(names)}")

    def held_out(folder: Path | None) -> Split | None:
        if folder is None:
            return None
        found = {composed(path.name) for path in subfolders(folder)}
        if imagenet and not found:
            return _flat_split(folder, root, names)
        if not found:
            raise UserError(f"{folder} has no class folders")
        if not recipe.classes and (unknown := sorted(found - set(map(composed, names)))):
            raise UserError(f"{folder} has classes that {train} lacks: {', '.join(unknown[:10])}")
        return _class_split(folder, names, complete=False)

    val = held_out(child(train.parent, "val", "valid", "validation"))
    test_folder = None if imagenet else child(train.parent, "test")  # ImageNet's test/ has no labels
    if val is not None and test_folder and not subfolders(test_folder):
        warn(f"{test_folder} has no class folders, so scores use the validation images")
        test_folder = None
    test = held_out(test_folder)
    scored = val if test is None else test
    if scored is None:
        raise UserError(
            f"{train.parent} holds no val{'' if imagenet else ' or test'} folder beside train. "
            f"To train without labels, use the folder recipe with --data {train}"
        )
    return Data(names, names, _class_split(train, names, complete=True), scored, val)


def _without_labels(folder: Path) -> Data:
    paths = image_files(folder)
    if not paths:
        raise UserError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    return Data([], ["all images"], by_class(paths, [0] * len(paths)), by_class([], []))


def _class_split(folder: Path, names: list[str], *, complete: bool) -> Split:
    if loose := loose_images(folder):
        warn(f"these images in {folder} are in no class folder, and are left out:{some([p.name for p in loose], 3)}")
    spellings = {composed(path.name): path for path in subfolders(folder)}
    paths: list[Path] = []
    labels: list[int] = []
    visited: dict[Path, Path] = {}
    for label, name in enumerate(names):
        own = folder / name if (folder / name).is_dir() else spellings.get(composed(name))
        found = image_files(own, visited) if own else []
        if complete and not found:
            raise UserError(f"{folder / name} holds no images ({', '.join(sorted(SUFFIXES))})")
        paths += found
        labels += [label] * len(found)
    return by_class(paths, labels)


def _flat_split(folder: Path, root: Path, names: list[str]) -> Split:
    """Kaggle's ImageNet: one folder of images, labelled by a table."""
    places = (root, folder.parent, *folder.parents[1:4])
    table = next(filter(None, (child(place, "LOC_val_solution.csv") for place in places)), None)
    if table is None:
        raise UserError(f"{folder} has no class folders, and {root} holds no LOC_val_solution.csv to label it")
    files = {path.stem.lower(): path for path in image_files(folder)}
    label_of = {name.lower(): label for label, name in enumerate(names)}
    samples = []
    for row in read_table(table, ("ImageId", "PredictionString")):
        name, wnid = row.text("ImageId"), row.text("PredictionString").split()[0].lower()
        if wnid in label_of:
            samples.append((label_of[wnid], files.get(name.lower(), folder / f"{name}.JPEG")))
    samples.sort()
    return by_class([path for _, path in samples], [label for label, _ in samples])
