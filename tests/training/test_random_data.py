"""On random tables and folders, with copies and patients, nothing that is scored reaches training or tuning."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from tests.training.support import write_image
from wcl_train.data import History, load_data
from wcl_train.errors import UserError
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World
from wcl_train.training.features import monitor_data

CPU = World(torch.device("cpu"))
SPELLINGS = {"train": ["train", "Training"], "val": ["val", "Validation", "valid"], "test": ["test", "Testing", "TEST"]}


@dataclass(frozen=True)
class Picture:
    pixels: int  # their seed, which copies share
    patient: int | None
    label: str
    split: str


def draw_pictures(draw, patients):
    splits = draw.choice([["train", "test"], ["train", "val"], ["train", "val", "test"]])
    split_of = [draw.choice(["train", *splits]) for _ in range(30)]
    pictures = []
    for number in range(60):
        person = draw.randrange(30)
        pixels = draw.choice(pictures).pixels if pictures and draw.random() < 0.1 else number
        pictures.append(Picture(pixels, person if patients else None, draw.choice("ab"), split_of[person]))
    return pictures


def write_folders(root, draw):
    names = {split: draw.choice(spellings) for split, spellings in SPELLINGS.items()}
    pictures = draw_pictures(draw, patients=False)
    files = {root / names[each.split] / each.label / f"{n}.png": each for n, each in enumerate(pictures)}
    return files, {"dataset": "folder", "data": str(root)}


def write_table(root, draw):
    patient, split = draw.choice(["", "Patient ID", "subject"]), draw.choice(["", "", "split", "set", "Usage"])
    files = {root / f"{n}.{draw.choice(['png', 'bmp'])}": each for n, each in enumerate(draw_pictures(draw, patient))}
    lines = [f"file,label,{patient},{split}"]
    for path, each in files.items():
        spelling = draw.choice(["{}", "{:03}", "{}.0", "{:.2E}"]).format(each.patient) if patient else ""
        lines.append(f"{path.name},{each.label},{spelling},{draw.choice(SPELLINGS[each.split]) if split else ''}")
    root.mkdir()
    (root / "labels.csv").write_text("\n".join(lines))
    keys = {"split_by": draw.choice(["", patient, patient]), "split_seed": draw.randrange(100)}
    return files, {"dataset": "table", "data": str(root / "labels.csv"), **keys}


def traces(paths, files):
    """What two sets of images must not share."""
    pictures = [files[path] for path in paths]
    return {("pixels", p.pixels) for p in pictures} | {
        ("patient", p.patient) for p in pictures if p.patient is not None
    }


@pytest.mark.parametrize("write", [write_table, write_folders])
def test_no_scored_image_or_patient_is_trained_or_tuned_on(write, tmp_path):
    outcomes = Counter()
    for seed in range(24):
        draw = random.Random(seed)
        files, keys = write(tmp_path / str(seed), draw)
        for path, picture in files.items():
            write_image(path, picture.pixels, (4, 4))
        keys |= {"image_size": draw.choice([4, 72])}
        try:
            data = load_data(load_recipe("folder", keys), CPU)
        except UserError as error:
            assert "--split-by" in str(error) or "no test image" in str(error) or "no val image" in str(error)
            outcomes["stopped"] += 1
            continue
        scored, monitor = traces(data.test.files, files), monitor_data(data)
        tuning = load_data(load_recipe("folder", keys | {"test_split": "tuning"}), CPU, History(started=True))
        for split in (data.train, monitor.train, monitor.test, tuning.train, tuning.test):
            assert split.files and not scored & traces(split.files, files), seed
        assert not traces(tuning.test.files, files) & traces(tuning.train.files, files), seed
        if data.made_split:
            assert len(data.train) + len(data.val or ()) + len(data.test) == len(files), seed
        else:
            assert set(data.train.files) == {path for path, each in files.items() if each.split == "train"}, seed

        earlier = data.test.take([draw.randrange(len(data.test))])  # what a run without labels may have trained on
        later = load_data(
            load_recipe("folder", keys), CPU, History(started=True, trained_on=frozenset(earlier.digests))
        )
        assert not traces(earlier.files, files) & traces(later.test.files, files), seed
        outcomes["left out" if data.overlap.left_out else "clean"] += 1
    assert outcomes["left out"] >= 5 and outcomes["stopped"] < 10
