"""CIFAR-10's vehicles and animals, on a photograph or in a colour that nearly gives the class away."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image
from torch import Tensor

from wcl_train.data.folders import read_folders
from wcl_train.data.images import digest_images, load_images
from wcl_train.data.locate import child
from wcl_train.data.shortcut import COLOURS, both_backgrounds, colours_of, training_backgrounds
from wcl_train.data.splits import TUNING_SHARE, Data, History, Split
from wcl_train.data.standard import read_cifar
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import generator

CLASSES = {
    "vehicle": ("airplane", "automobile", "ship", "truck"),
    "animal": ("bird", "cat", "deer", "dog", "frog", "horse"),
}
PHOTOGRAPHS = {"temple": "china.jpg", "flower": "flower.jpg"}  # scikit-learn ships both
TRAIN_OBJECTS, TEST_OBJECTS = 960, 480  # of each class
TINTED_TRAIN_OBJECTS, TINTED_TEST_OBJECTS = 2400, 720
TINT = 0.5  # the colour's share of a pixel
CIFAR_SIDE, CROP_SIDE = 32, 64
OBJECT_SHARE = 44 / 64  # of the image's side


def read_cifar_backgrounds(recipe: Recipe) -> Data:
    """The same images for every seed. Each test object appears once on each photograph."""
    cifar, random = _read_cifar10(recipe), generator("backgrounds")

    objects, labels = _objects(cifar, cifar.train, TRAIN_OBJECTS)
    backgrounds = training_backgrounds(labels, recipe.agreement, random)
    train = _paste(objects, labels, backgrounds, recipe.image_size, random)

    objects, labels = _objects(cifar, cifar.test, TEST_OBJECTS)
    backgrounds = both_backgrounds(len(labels))
    test = _paste(objects.repeat(2, 1, 1, 1), labels.repeat(2), backgrounds, recipe.image_size, random)
    groups = [f"{name} on {photograph}" for name in CLASSES for photograph in PHOTOGRAPHS]
    return Data(list(CLASSES), groups, train, test, group_attributes=[0, 1, 0, 1])


def read_cifar_tinted(recipe: Recipe) -> Data:
    """`data_seed` draws the training images' colours. Each test object appears once in each colour."""
    cifar, random = _read_cifar10(recipe), generator("tints", recipe.data_seed)

    objects, labels = _objects(cifar, cifar.train, TINTED_TRAIN_OBJECTS)
    if recipe.test_split == "tuning":
        held_out, kept = torch.randperm(len(labels), generator=random).tensor_split([round(TUNING_SHARE * len(labels))])
        scored, answers = objects[held_out], labels[held_out]
        objects, labels = objects[kept], labels[kept]
    else:
        scored, answers = _objects(cifar, cifar.test, TINTED_TEST_OBJECTS)
    train = _tint(objects, labels, training_backgrounds(labels, recipe.agreement, random), recipe.image_size)
    test = _tint(scored.repeat(2, 1, 1, 1), answers.repeat(2), both_backgrounds(len(answers)), recipe.image_size)
    groups = [f"{name} on {colour}" for name in CLASSES for colour in COLOURS]
    return Data(list(CLASSES), groups, train, test, group_attributes=[0, 1, 0, 1])


def _read_cifar10(recipe: Recipe) -> Data:
    in_folders = recipe.data and child(Path(recipe.data), "train")
    cifar = read_folders(recipe, History()) if in_folders else read_cifar(replace(recipe, dataset="cifar10"))
    kinds = [name.lower() for name in cifar.class_names]
    if absent := [kind for members in CLASSES.values() for kind in members if kind not in kinds]:
        raise UserError(f"{recipe.data} is not CIFAR-10: it lacks the classes {', '.join(absent)}")
    return cifar


def _objects(cifar: Data, split: Split, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` vehicles and as many animals, the first of each kind in equal parts, and their labels."""
    kinds = [name.lower() for name in cifar.class_names]
    rows, labels = [], []
    for label, members in enumerate(CLASSES.values()):
        for kind in members:
            first = (split.labels == kinds.index(kind)).nonzero()[: count // len(members), 0]
            rows.append(first)
            labels += [label] * len(first)
    images = split.take(torch.cat(rows)).images
    return images if isinstance(images, Tensor) else load_images(images, CIFAR_SIDE).images, torch.tensor(labels)


def _paste(objects: Tensor, labels: Tensor, backgrounds: Tensor, size: int, random: torch.Generator) -> Split:
    """Each object in the middle of a random crop of its photograph."""
    photographs = [torch.tensor(load_sample_image(name)).permute(2, 0, 1) for name in PHOTOGRAPHS.values()]
    side = round(OBJECT_SHARE * size)
    middle = slice((size - side) // 2, (size + side) // 2)
    images = torch.empty(len(objects), 3, size, size, dtype=torch.uint8)
    for image, thing, background in zip(images, objects, backgrounds.tolist(), strict=True):
        photograph = photographs[background]
        _, height, width = photograph.shape
        top, left = (int(torch.randint(length - CROP_SIDE + 1, (), generator=random)) for length in (height, width))
        image[:] = _resize(photograph[:, top : top + CROP_SIDE, left : left + CROP_SIDE], size)
        image[:, middle, middle] = _resize(thing, side)
    return _split(images, objects, labels, backgrounds)


def _tint(objects: Tensor, labels: Tensor, backgrounds: Tensor, size: int) -> Split:
    images = F.adaptive_avg_pool2d(objects.float(), size).lerp(255 * colours_of(backgrounds), TINT)
    return _split(images.round().byte(), objects, labels, backgrounds)


def _split(images: Tensor, objects: Tensor, labels: Tensor, backgrounds: Tensor) -> Split:
    content = hashlib.sha256(objects.contiguous().numpy().tobytes()).digest()
    return Split(images, labels, 2 * labels + backgrounds, content, digests=digest_images(objects))


def _resize(image: Tensor, side: int) -> Tensor:
    return F.interpolate(image[None].float(), (side, side), mode="bilinear", antialias=True)[0].round().byte()
