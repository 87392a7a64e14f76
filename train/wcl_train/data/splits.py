"""What every reader returns."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
TUNING_SHARE = 1 / 6  # of the training images, where they must stand in for a validation split


@dataclass(frozen=True)
class Split:
    images: Tensor | list[Path]  # uint8 [n, 1 or 3, height, width], or n files
    labels: Tensor  # int64 [n]
    groups: Tensor  # int64 [n]; the labels again where there is no attribute
    content: bytes = b""  # a digest of some of the images, wherever they lie and whatever they are called
    files: list[Path] = field(default_factory=list)  # where `images` came from, once they are decoded
    digests: list[int] = field(default_factory=list)  # of each image's pixels; none if the files were not checked
    subjects: list[int] = field(default_factory=list)  # a number for each image's patient or the like, from a table

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | Sequence[int]) -> "Split":
        chosen = torch.as_tensor(rows, dtype=torch.int64)
        numbers = chosen.tolist()

        def pick(values: list[T]) -> list[T]:
            return [values[row] for row in numbers] if values else []

        return Split(
            images=self.images[chosen] if isinstance(self.images, Tensor) else pick(self.images),
            labels=self.labels[chosen],
            groups=self.groups[chosen],
            content=self.content,
            files=pick(self.files),
            digests=pick(self.digests),
            subjects=pick(self.subjects),
        )

    def sample(self, limit: int) -> "Split":
        """At most `limit` images, the same ones on every call."""
        if len(self) <= limit:
            return self
        return self.take(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:limit])


@dataclass(frozen=True)
class Overlap:
    """The test images that the encoder was trained on: themselves, as copies, or through their subjects."""

    left_out: Split = field(default_factory=lambda: by_class([], []))
    scored: int | None = 0  # those that are scored all the same; None if the run has no record of its images


@dataclass(frozen=True)
class History:
    """What a run's past means for the data that is loaded for it. A new run has the defaults."""

    started: bool = False
    scoring: bool = False  # the data will be scored
    trained_on: frozenset[int] | None = frozenset()  # digests; None if the run has no record of them
    split_of: Mapping[str, str] = field(default_factory=dict)  # by file, if a split was made for the run's table
    earlier_release: bool = False  # the data is the run's own, and is read as the release that began it did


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
    notes: list[str] = field(default_factory=list)  # sentences on how the data was read
    overlap: Overlap = field(default_factory=Overlap)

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
