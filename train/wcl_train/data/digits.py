"""scikit-learn's handwritten digits on a background whose colour nearly gives the class away."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from wcl_train.data.splits import Data, Split
from wcl_train.recipe import Recipe

BACKGROUNDS = {"green": (0.15, 0.55, 0.15), "blue": (0.15, 0.25, 0.65)}
CLASSES = ["0-4", "5-9"]
AGREEMENT = 0.95  # share of the training images whose background follows the class
NOISE = 0.1
TEST_SHARE = 0.3


def read_digits(recipe: Recipe) -> Data:
    """The same images for every seed. Each test digit appears once on each background."""
    random = torch.Generator().manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=random)
    ink = torch.from_numpy(digits.images).float()[order, None] / 16
    labels = (torch.from_numpy(digits.target)[order] >= 5).long()

    def paint(rows: Tensor, backgrounds: Tensor) -> Split:
        colours = torch.tensor(list(BACKGROUNDS.values()))[backgrounds, :, None, None]
        behind = (colours + NOISE * torch.randn(len(rows), 3, 8, 8, generator=random)).clamp(0, 1)
        images = ink[rows] + (1 - ink[rows]) * behind
        return Split((255 * images).round().byte(), labels[rows], 2 * labels[rows] + backgrounds)

    test, train = torch.arange(len(labels)).tensor_split([round(TEST_SHARE * len(labels))])
    backgrounds = labels[train].clone()
    for label in (0, 1):
        members = (labels[train] == label).nonzero()[:, 0]
        backgrounds[members[round(AGREEMENT * len(members)) :]] = 1 - label
    groups = [f"{name} on {colour}" for name in CLASSES for colour in BACKGROUNDS]
    both = torch.arange(2).repeat_interleave(len(test))
    return Data(CLASSES, groups, paint(train, backgrounds), paint(test.repeat(2), both), group_attributes=[0, 1, 0, 1])
