"""Waterbirds and CelebA: two classes, each split into two groups by an attribute."""

from pathlib import Path

import torch

from wcl_train.data.locate import find
from wcl_train.data.splits import Data, Split
from wcl_train.data.tables import read_table
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe

Sample = tuple[Path, int, int, int]  # file, split (0 train, 1 validation, 2 test), label, attribute


def read_waterbirds(recipe: Recipe) -> Data:
    table = find(Path(recipe.data), ("waterbird_complete95_forest2water2",), "metadata.csv")
    samples = [
        (
            table.parent / row.text("img_filename").replace("\\", "/"),
            row.choice("split", (0, 1, 2)),
            row.choice("y", (0, 1)),
            row.choice("place", (0, 1)),
        )
        for row in read_table(table, ("img_filename", "y", "split", "place"))
    ]
    return _assemble(samples, ["landbird", "waterbird"], ["LoL", "LoW", "WoL", "WoW"])


def read_celeba(recipe: Recipe) -> Data:
    root, target, attribute = Path(recipe.data), recipe.target, recipe.attribute
    if target.lower() == attribute.lower():
        raise UserError(f"target and attribute are both {target!r}; they must differ")
    attributes = find(root, ("celeba", "Anno"), "list_attr_celeba.txt", "list_attr_celeba.csv")
    partitions = find(root, ("celeba", "Eval"), "list_eval_partition.txt", "list_eval_partition.csv")
    images = find(root, ("celeba", "Img"), "img_align_celeba")
    if (images / images.name).is_dir():
        images /= images.name

    split_of = {
        row.text("image_id"): row.choice("partition", (0, 1, 2))
        for row in read_table(partitions, ("image_id", "partition"), unnamed_key=True, headless=True)
    }
    samples = []
    for row in read_table(attributes, ("image_id", target, attribute), unnamed_key=True):
        name = row.text("image_id")
        if name not in split_of:
            raise UserError(f"{partitions} has no row for {name}, which {attributes.name} lists on line {row.line}")
        label, flag = (int(row.choice(column, (-1, 0, 1)) == 1) for column in (target, attribute))
        samples.append((images / name, split_of.pop(name), label, flag))
    if split_of:
        raise UserError(f"{attributes} has no row for {next(iter(split_of))}, which {partitions.name} lists")
    classes = [f"not {target}", target]
    return _assemble(samples, classes, [f"{y}, {a}" for y in classes for a in (f"not {attribute}", attribute)])


def _assemble(samples: list[Sample], class_names: list[str], group_names: list[str]) -> Data:
    samples = sorted(samples)  # so that sorting the table in a spreadsheet changes nothing
    splits, labels, attributes = torch.tensor([sample[1:] for sample in samples]).T
    everything = Split([sample[0] for sample in samples], labels, 2 * labels + attributes)
    train, val, test = (everything.take((splits == part).nonzero()[:, 0]) for part in range(3))
    return Data(class_names, group_names, train, test, val if len(val) else None, group_attributes=[0, 1, 0, 1])
