"""What the made-up data sets share: a background that follows the class in most training images."""

import torch
from torch import Tensor

COLOURS = {"green": (0.15, 0.55, 0.15), "blue": (0.15, 0.25, 0.65)}


def training_backgrounds(labels: Tensor, agreement: float, random: torch.Generator | None = None) -> Tensor:
    """0 or 1, which equals the label in that share of each class. Without `random`, the last images are the others."""
    backgrounds = labels.clone()
    for label in (0, 1):
        members = (labels == label).nonzero()[:, 0]
        if random is not None:
            members = members[torch.randperm(len(members), generator=random)]
        backgrounds[members[round(agreement * len(members)) :]] = 1 - label
    return backgrounds


def both_backgrounds(count: int) -> Tensor:
    """For `count` test images that are repeated, so that each appears once on each background."""
    return torch.arange(2).repeat_interleave(count)


def colours_of(backgrounds: Tensor) -> Tensor:
    """[n, 3, 1, 1], from 0 to 1."""
    return torch.tensor(list(COLOURS.values()))[backgrounds, :, None, None]
