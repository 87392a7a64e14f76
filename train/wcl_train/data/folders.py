"""Folders of images: the user's own, with or without classes, and ImageNet's."""

from pathlib import Path

from wcl_train.data.locate import ImageFinder, child, find, loose_images, subfolders
from wcl_train.data.names import HELD_OUT, SPLIT_NAMES, check_spellings, suggests
from wcl_train.data.splits import Data, History, Split, by_class
from wcl_train.data.tables import read_class_list, read_table
from wcl_train.errors import UserError, some, warn
from wcl_train.recipe import Recipe
from wcl_train.support.text import composed

# The only files that the first three releases took for images, and so the only ones that their runs go on with.
EARLIER_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .ppm .pgm .tif .tiff .webp .avif"


def read_folders(recipe: Recipe, history: History) -> Data:
    root, imagenet = Path(recipe.data), recipe.dataset == "imagenet"
    finder = ImageFinder(EARLIER_SUFFIXES.split()) if history.earlier_release else ImageFinder()
    train: Path | None
    if imagenet:
        train = find(root, ("ILSVRC/Data/CLS-LOC",), "train")
    else:
        train = _split_folder(root, "train", recipe) if recipe.detect_split else child(root, "train")
    names = [path.name for path in subfolders(train)] if train and train.is_dir() else []
    if len(names) < 2 and not imagenet and not recipe.classes:
        return _without_labels(train if train and train.is_dir() else root, finder, recipe)
    if train is None:
        raise UserError(f"{root} holds no train folder, so it has no classes for {recipe.classes} to choose from")
    if recipe.classes:
        names = read_class_list(Path(recipe.classes), train, names)
    if len(names) < 2:
        raise UserError(f"{train} needs a folder of images for each of two or more classes, but has {len(names)}")
    if not history.earlier_release:
        check_spellings(names, f"in {train}, the classes")

    def held_out(folder: Path | None) -> Split | None:
        if folder is None:
            return None
        found = {composed(path.name) for path in subfolders(folder)}
        if imagenet and not found:
            return _flat_split(folder, root, names, finder)
        if not found:
            raise UserError(f"{folder} has no class folders")
        if not recipe.classes and (unknown := sorted(found - set(map(composed, names)))):
            raise UserError(f"{folder} has classes that {train} lacks: {', '.join(unknown[:10])}")
        return _class_split(folder, names, finder, complete=False)

    val = held_out(_split_folder(train.parent, "val", recipe))
    test_folder = None if imagenet else _split_folder(train.parent, "test", recipe)  # ImageNet's test/ has no labels
    if test_folder is None and not imagenet:
        _refuse_held_out([path for path in subfolders(root) if path.name.lower() not in SPLIT_NAMES], recipe)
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
    trained = _class_split(train, names, finder, complete=True)
    return Data(names, names, trained, scored, val, notes=finder.notes())


def _split_folder(root: Path, split: str, recipe: Recipe) -> Path | None:
    """The subfolder with one of that split's usual names."""
    spellings = [name for name, meaning in SPLIT_NAMES.items() if meaning == split]
    found = [path for name in spellings if (path := child(root, name)) and path.is_dir()]
    if len(found) > 1 and recipe.detect_split:
        raise UserError(f"{found[0]} and {found[1]} could both be the {split} split; rename or move one of them")
    return found[0] if found else None


def _refuse_held_out(folders: list[Path], recipe: Recipe) -> None:
    if recipe.detect_split and (suspects := [str(path) for path in folders if suggests(HELD_OUT, path.name)]):
        raise UserError(
            "these folders may hold images that you keep for scoring. Give as --data a folder that holds train beside "
            f"val or test, under those names, or pass --no-detect-split if they are not held out:{some(suspects)}"
        )


def _without_labels(folder: Path, finder: ImageFinder, recipe: Recipe) -> Data:
    visited: dict[Path, Path] = {}
    if not (paths := finder.images(folder, visited)):
        raise finder.no_images(folder)
    _refuse_held_out([path for path in visited.values() if path != folder], recipe)
    return Data([], ["all images"], by_class(paths, [0] * len(paths)), by_class([], []), notes=finder.notes())


def _class_split(folder: Path, names: list[str], finder: ImageFinder, *, complete: bool) -> Split:
    if loose := loose_images(folder):
        warn(f"these images in {folder} are in no class folder, and are left out:{some([p.name for p in loose], 3)}")
    spellings = {composed(path.name): path for path in subfolders(folder)}
    paths: list[Path] = []
    labels: list[int] = []
    visited: dict[Path, Path] = {}
    for label, name in enumerate(names):
        own = folder / name if (folder / name).is_dir() else spellings.get(composed(name))
        found = finder.images(own, visited) if own else []
        if complete and not found:
            raise finder.no_images(folder / name)
        paths += found
        labels += [label] * len(found)
    return by_class(paths, labels)


def _flat_split(folder: Path, root: Path, names: list[str], finder: ImageFinder) -> Split:
    """Kaggle's ImageNet: one folder of images, labelled by a table."""
    places = (root, folder.parent, *folder.parents[1:4])
    table = next(filter(None, (child(place, "LOC_val_solution.csv") for place in places)), None)
    if table is None:
        raise UserError(f"{folder} has no class folders, and {root} holds no LOC_val_solution.csv to label it")
    files = {path.stem.lower(): path for path in finder.images(folder)}
    label_of = {name.lower(): label for label, name in enumerate(names)}
    samples = []
    for row in read_table(table, ("ImageId", "PredictionString")):
        name, wnid = row.text("ImageId"), row.text("PredictionString").split()[0].lower()
        if wnid in label_of:
            samples.append((label_of[wnid], files.get(name.lower(), folder / f"{name}.JPEG")))
    samples.sort()
    return by_class([path for _, path in samples], [label for label, _ in samples])
