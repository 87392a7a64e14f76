"""scikit-learn's handwritten digits on a background whose colour nearly gives the class away."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from wcl_train.data.shortcut import COLOURS, both_backgrounds, colours_of, training_backgrounds
from wcl_train.data.splits import TUNING_SHARE, Data, Split
from wcl_train.recipe import Recipe

CLASSES = ["0-4", "5-9"]
NOISE = 0.1
TEST_SHARE = 0.3


def read_digits(recipe: Recipe) -> Data:
    """`split_seed` draws the test digits, which appear once on each background, and `data_seed` all the rest."""
    random = torch.Generator().manual_seed(recipe.data_seed)
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=random)
    ink = torch.from_numpy(digits.images).float()[order, None] / 16
    labels = (torch.from_numpy(digits.target)[order] >= 5).long()

    def paint(rows: Tensor, backgrounds: Tensor) -> Split:
        behind = (colours_of(backgrounds) + NOISE * torch.randn(len(rows), 3, 8, 8, generator=random)).clamp(0, 1)
        images = ink[rows] + (1 - ink[rows]) * behind
        return Split((255 * images).round().byte(), labels[rows], 2 * labels[rows] + backgrounds)

    shuffled = torch.randperm(len(order), generator=torch.Generator().manual_seed(recipe.split_seed))
    in_test = torch.isin(order, shuffled[: round(TEST_SHARE * len(order))])
    test, train = in_test.nonzero()[:, 0], (~in_test).nonzero()[:, 0]
    if recipe.test_split == "tuning":
        test, train = train.tensor_split([round(TUNING_SHARE * len(train))])
    backgrounds, both = training_backgrounds(labels[train], recipe.agreement), both_backgrounds(len(test))
    groups = [f"{name} on {colour}" for name in CLASSES for colour in COLOURS]
    return Data(CLASSES, groups, paint(train, backgrounds), paint(test.repeat(2), both), group_attributes=[0, 1, 0, 1])
