"""What every reader returns."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

# What people call a split, and what the trainer calls it.
SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Split:
    images: Tensor | list[Path]  # uint8 [n, 1 or 3, height, width], or n files
    labels: Tensor  # int64 [n]
    groups: Tensor  # int64 [n]; the labels again where there is no attribute
    content: bytes = b""  # a digest of some of the images, wherever they lie and whatever they are called
    files: list[Path] = field(default_factory=list)  # where `images` came from, once they are decoded
    digests: list[int] = field(default_factory=list)  # of each image's pixels; none if the files were not checked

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
    """Images without labels have no class names, one group, and an empty test split."""

    class_names: list[str]
    group_names: list[str]
    train: Split
    test: Split
    val: Split | None = None
    unlabelled: Split | None = None  # replaces `train` for the contrastive methods
    group_attributes: list[int] = field(default_factory=list)  # each group's attribute value, if there is one
    made_split: list[dict[str, str]] = field(default_factory=list)  # a table's rows, with the split made for them
    table: Path | None = None  # the user's own table, if the data came from one

    @property
    def labelled(self) -> bool:
        return bool(self.class_names)

    @property
    def has_attribute(self) -> bool:
        return bool(self.group_attributes)

    def attributes(self, split: Split) -> Tensor:
        """Each image's attribute value, or zeros where there is no attribute."""
        if not self.has_attribute:
            return torch.zeros_like(split.groups)
        return torch.tensor(self.group_attributes)[split.groups]

    def group_sizes(self, split: Split) -> list[int]:
        return split.groups.bincount(minlength=len(self.group_names)).tolist()

    def fingerprint(self, *, test: bool = False) -> str:
        """Identifies the training or the test split by its classes, labels, groups and `content`."""
        split = self.test if test else self.train
        digest = hashlib.sha256(repr((self.class_names, self.group_names)).encode() + split.content)
        digest.update(torch.stack([split.labels, split.groups]).numpy().tobytes())
        return digest.hexdigest()[:16]


def digest_files(paths: list[Path]) -> bytes:
    """Reads at most 64 files, evenly spaced."""
    digest = hashlib.sha256()
    for path in paths[:: max(1, -(-len(paths) // 64))]:
        digest.update(path.read_bytes())
    return digest.digest()


def by_class(images: Tensor | list[Path], labels: Tensor | list[int]) -> Split:
    classes = torch.as_tensor(labels, dtype=torch.int64)
    return Split(images, classes, classes)
