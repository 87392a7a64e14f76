"""What every reader returns."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Split:
    images: Tensor | list[Path]  # uint8 [n, 1 or 3, height, width], or n files
    labels: Tensor  # int64 [n]
    groups: Tensor  # int64 [n]; the labels again where there is no attribute

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor) -> "Split":
        images = self.images[rows] if isinstance(self.images, Tensor) else [self.images[i] for i in rows.tolist()]
        return Split(images, self.labels[rows], self.groups[rows])

    def sample(self, limit: int) -> "Split":
        """At most `limit` images, the same ones on every call."""
        if len(self) <= limit:
            return self
        return self.take(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:limit])


@dataclass(frozen=True)
class Data:
    class_names: list[str]
    group_names: list[str]
    train: Split
    test: Split
    val: Split | None = None
    unlabelled: Split | None = None  # replaces `train` for the contrastive methods

    def fingerprint(self) -> str:
        """Identifies the classes, labels and groups, wherever the files lie."""
        digest = hashlib.sha256(repr((self.class_names, self.group_names)).encode())
        for split in (self.train, self.test):
            digest.update(torch.stack([split.labels, split.groups]).numpy().tobytes())
        return digest.hexdigest()[:16]


def by_class(images: Tensor | list[Path], labels: Tensor | list[int]) -> Split:
    classes = torch.as_tensor(labels, dtype=torch.int64)
    return Split(images, classes, classes)
