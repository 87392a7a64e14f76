"""Splitting a table that has no split column, and checking the split of one that has."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from wcl_train.data.entries import Entry
from wcl_train.data.leaks import clusters
from wcl_train.data.names import one_spelling
from wcl_train.errors import UserError, some
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import derive_seed

SPLITS = ("test", "val", "train")
ATTEMPTS = 50  # at choosing test subjects that hold every group and leave every label some training images


def make_split(entries: list[Entry], digests: list[int], recipe: Recipe) -> list[Entry]:
    """Images with one subject, or one of `digests`, stay together."""
    subjects = _together(entries, digests)
    if recipe.subject_column or len(subjects) < len(entries):
        split_of = _split_subjects(subjects, recipe)
    else:
        split_of = _split_images(entries, recipe)
    return [replace(entry, split=split_of[entry.file]) for entry in entries]


def check_given_split(entries: list[Entry], recipe: Recipe) -> None:
    """Refuse a split column that puts one subject into two splits."""
    divided = []
    for members in _together(sorted(entries, key=lambda entry: entry.line), []):
        first_in: dict[str, Entry] = {}
        for entry in members:
            first_in.setdefault(entry.split, entry)
        if len(first_in) > 1:
            divided.append(", ".join(f"{e.subject!r} in {e.split} on line {e.line}" for e in first_in.values()))
    if divided:
        raise UserError(
            f"the split column of {recipe.data} puts {len(divided):,} value(s) of {recipe.split_by} into more than "
            f"one split; correct their rows, or remove that column to have a split made:{some(divided)}"
        )


def _quotas(size: int, recipe: Recipe) -> dict[str, int]:
    """A group's images in each split. It gets one test image or more, and if it has another, one for training."""
    spare = size - 1
    test = max(1, min(spare, round(recipe.test_share * size)))
    val = max(0, min(spare - test, round(recipe.val_share * size)))
    return {"test": test, "val": val, "train": size - test - val}


def _split_images(entries: list[Entry], recipe: Recipe) -> dict[str, str]:
    """Each file's split, with each group shared out by itself."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.group].append(entry.file)
    split_of: dict[str, str] = {}
    for files in groups.values():
        files.sort(key=lambda file: derive_seed(recipe.split_seed, "split", file))
        quotas = _quotas(len(files), recipe)
        places = [split for split in SPLITS for _ in range(quotas[split])]
        split_of.update(zip(files, places, strict=True))
    return split_of


def _together(entries: list[Entry], digests: list[int]) -> list[list[Entry]]:
    subjects = [one_spelling(entry.subject) or None for entry in entries]
    members = defaultdict(list)
    for entry, cluster in zip(entries, clusters(len(entries), subjects, digests), strict=True):
        members[cluster].append(entry)
    return list(members.values())


@dataclass(frozen=True, eq=False)
class Subject:
    """Images that stay together, counted by group and by label."""

    files: list[str]
    groups: Counter[str]
    labels: Counter[str]


class Allocation:
    """Which split each subject is in, and how far that is from the quotas. All subjects start in train."""

    def __init__(self, subjects: list[Subject], recipe: Recipe) -> None:
        self.split_of = dict.fromkeys(subjects, "train")
        sizes: Counter[str] = Counter()
        self.labels_in_train: Counter[str] = Counter()
        for subject in subjects:
            sizes.update(subject.groups)
            self.labels_in_train.update(subject.labels)
        self.held = {"test": Counter[str](), "val": Counter[str](), "train": sizes.copy()}
        self.quotas = {group: _quotas(size, recipe) for group, size in sizes.items()}
        total = sizes.total()
        self.weights = {group: total // size for group, size in sizes.items()}  # an image counts more in a small group

    def room(self, group: str, split: str) -> int:
        return self.quotas[group][split] - self.held[split][group]

    def overflow(self, subject: Subject, split: str) -> int:
        """The weighted number of images by which `split` would exceed its quotas if it took the subject."""
        return sum(
            self.weights[group] * max(0, count - self.room(group, split)) for group, count in subject.groups.items()
        )

    def gain(self, subject: Subject, split: str) -> int:
        """Half of what the move would take off the weighted sum of squared distances from the quotas."""
        source = self.split_of[subject]
        return sum(
            self.weights[group] * count * (self.room(group, split) - self.room(group, source) - count)
            for group, count in subject.groups.items()
        )

    def may_leave(self, subject: Subject) -> bool:
        """Not if it has the last training images of a label, or the last test images of a group."""
        if self.split_of[subject] == "train":
            return all(self.labels_in_train[label] > count for label, count in subject.labels.items())
        if self.split_of[subject] == "test":
            return all(self.held["test"][group] > count for group, count in subject.groups.items())
        return True

    def move(self, subject: Subject, split: str) -> None:
        source = self.split_of[subject]
        self.held[source].subtract(subject.groups)
        self.held[split].update(subject.groups)
        if source == "train":
            self.labels_in_train.subtract(subject.labels)
        if split == "train":
            self.labels_in_train.update(subject.labels)
        self.split_of[subject] = split


def _split_subjects(together: list[list[Entry]], recipe: Recipe) -> dict[str, str]:
    """Each file's split, with every subject in one split and every group as near to its quotas as that allows."""
    subjects = [
        Subject([e.file for e in members], Counter(e.group for e in members), Counter(e.label for e in members))
        for members in together
    ]
    kind = f"value of {recipe.split_by}" if recipe.subject_column else "image"
    subject_counts = Counter(label for subject in subjects for label in subject.labels)
    if alone := [repr(label) for label, count in subject_counts.items() if count == 1]:
        raise UserError(
            f"in {recipe.data}, each of these labels has only one {kind}, counting copies as one, so it cannot be "
            f"both trained on and scored; add another, or remove the label's rows:{some(alone)}"
        )
    for attempt in range(ATTEMPTS):
        # Shuffled by file, so that renaming the subjects changes nothing.
        subjects.sort(key=lambda subject: derive_seed(recipe.split_seed, attempt, min(subject.files)))
        allocation = Allocation(subjects, recipe)
        unscored = _score_every_group(subjects, allocation, by_fit=attempt == 0)
        if not unscored:
            _approach_quotas(subjects, allocation)
            return {file: split for subject, split in allocation.split_of.items() for file in subject.files}
    raise UserError(
        f"found no split of {recipe.data} that keeps each {kind} and its copies together, and gives every label "
        f"training images and every group test images. Write a split column, or add another {kind} to these groups:"
        f"{some([repr(group) for group in unscored])}"
    )


def _score_every_group(subjects: list[Subject], allocation: Allocation, *, by_fit: bool) -> list[str]:
    """Move a subject of each group into test, starting with the rarest group. Returns the groups that got none.

    The subject is the first that may leave train, or with `by_fit` the first that overflows the quotas least.
    """
    subjects_of = defaultdict(list)
    for subject in subjects:
        for group in subject.groups:
            subjects_of[group].append(subject)
    unscored = []
    for group in sorted(subjects_of, key=lambda group: len(subjects_of[group])):
        if allocation.held["test"][group]:
            continue
        candidates = [subject for subject in subjects_of[group] if allocation.may_leave(subject)]
        if not candidates:
            unscored.append(group)
        elif by_fit:
            allocation.move(min(candidates, key=lambda subject: allocation.overflow(subject, "test")), "test")
        else:
            allocation.move(candidates[0], "test")
    return unscored


def _approach_quotas(subjects: list[Subject], allocation: Allocation) -> None:
    """Fill test and val with subjects that fit, then move any subject for as long as that comes nearer."""
    for split in ("test", "val"):
        for subject in subjects:
            in_train = allocation.split_of[subject] == "train"
            if in_train and not allocation.overflow(subject, split) and allocation.may_leave(subject):
                allocation.move(subject, split)
    moved = True
    while moved:  # it ends, because every move lowers a sum of whole numbers that cannot be negative
        moved = False
        for subject in subjects:
            gains = {split: allocation.gain(subject, split) for split in SPLITS}
            best = max(gains, key=gains.__getitem__)
            if gains[best] > 0 and allocation.may_leave(subject):
                allocation.move(subject, best)
                moved = True
