"""Keeping what is scored apart from what is trained on, and from what a setting is chosen on."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import islice

import torch

from wcl_train.data.splits import TUNING_SHARE, Data, Overlap, Split
from wcl_train.errors import UserError, some
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import derive_seed


def clusters(count: int, *columns: Sequence[Hashable]) -> list[int]:
    """A number for each of `count` rows, which rows share if equal values link them, directly or through others.

    A column has a value for each row, or is empty. None links nothing.
    """
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for column in columns:
        first_rows: dict[Hashable, int] = {}
        for row, value in enumerate(column):
            if value is not None:
                parents[root(row)] = root(first_rows.setdefault(value, row))
    return [root(row) for row in range(count)]


def _clusters_of(splits: list[Split]) -> list[list[int]]:
    """For each split, its images' clusters. Copies, and the images of one subject, are one cluster in all splits."""
    digests = [digest for split in splits for digest in split.digests]
    subjects = [subject for split in splits for subject in split.subjects]
    numbers = iter(clusters(sum(map(len, splits)), digests, subjects))
    return [list(islice(numbers, len(split))) for split in splits]


def without_trained_images(data: Data, recipe: Recipe, trained_on: frozenset[int] | None) -> Data:
    """Leave out the scored images whose cluster reaches the training split, or the digests `trained_on`.

    Validation images must also stay clear of the scored ones. A public data set keeps its own splits as they are.
    """
    if not data.test.digests:
        return data
    val = data.val if data.val is not None and data.val is not data.test else data.test.take([])
    splits = [data.train, data.test, val]
    of_train, of_test, of_val = of_splits = _clusters_of(splits)
    elsewhere = (trained_on or frozenset()).difference(data.train.digests)
    trained_earlier = {
        cluster
        for split, numbers in zip(splits, of_splits, strict=True)
        for digest, cluster in zip(split.digests, numbers, strict=True)
        if digest in elsewhere
    }
    trained = trained_earlier.union(of_train)
    barred = trained_earlier if recipe.is_public else trained
    barred_from_val = barred if recipe.is_public else barred.union(of_test)
    if recipe.score_trained_images:
        barred = set()

    test = data.test.take([row for row, cluster in enumerate(of_test) if cluster not in barred])
    val = val.take([row for row, cluster in enumerate(of_val) if cluster not in barred_from_val])
    overlap = Overlap(
        left_out=data.test.take([row for row, cluster in enumerate(of_test) if cluster in barred]),
        scored=None if trained_on is None else sum(each in trained and each not in barred for each in of_test),
    )
    return replace(data, test=test, val=test if data.val is data.test else val or None, overlap=overlap)


def for_tuning(data: Data) -> Data:
    """The data with images to choose a setting on, in place of the scored ones.

    They are the validation split. If there is none, or it is the one that is scored, they are taken out of each
    group's training images, in whole clusters.
    """
    if data.val and data.val is not data.test:
        return replace(data, test=data.val, overlap=Overlap())
    (of_train,) = _clusters_of([data.train])
    sizes, candidates = Counter(of_train), defaultdict(list)
    for cluster, group in dict(zip(of_train, data.train.groups.tolist(), strict=True)).items():
        candidates[group].append(cluster)  # one that spans groups counts for the last
    held_out = set()
    for members in candidates.values():
        members.sort(key=lambda cluster: derive_seed("tuning", cluster))
        wanted = TUNING_SHARE * sum(sizes[cluster] for cluster in members)
        for cluster in members[1:]:  # the first is always trained on
            if wanted > 0:
                held_out.add(cluster)
                wanted -= sizes[cluster]
    train = data.train.take([row for row, cluster in enumerate(of_train) if cluster not in held_out])
    test = data.train.take([row for row, cluster in enumerate(of_train) if cluster in held_out])
    return replace(data, train=train, test=test, val=None, overlap=Overlap())


def unscored_groups(data: Data) -> list[str]:
    """The groups that have images but none to score, so that the worst group cannot be known."""
    present = torch.cat([data.train.groups, data.overlap.left_out.groups]).unique().tolist()
    scored = set(data.test.groups.tolist())
    return [data.group_names[group] for group in present if group not in scored]


def check_every_group_is_scored(data: Data, recipe: Recipe) -> None:
    if data.labelled and (unscored := unscored_groups(data)):
        copies = " that is not a copy of a training image" if data.overlap.left_out else ""
        remedy = ", or keep only the other classes with --classes FILE" if recipe.dataset == "folder" else ""
        raise UserError(
            f"these groups have no {recipe.test_split} image{copies}, so the worst group cannot be found. "
            f"Add images{remedy}:{some(unscored)}"
        )
