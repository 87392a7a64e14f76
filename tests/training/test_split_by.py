"""`--split-by` keeps the images of one patient or product in one split."""

import json
import random
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import pytest

from tests.training.support import TINY, read_csv, write_image
from wcl_train.data import read_data
from wcl_train.data.entries import Entry
from wcl_train.data.table_split import make_split
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe


@pytest.fixture
def patients(tmp_path):
    """20 patients with three images each. Half of them are ill."""
    lines = ["file,label,Patient ID"]
    for i in range(60):
        write_image(tmp_path / "scans" / f"{i}.png", i, (4, 4))
        lines.append(f"{i}.png,{'ill' if i // 3 % 2 else 'well'},{i // 3}")
    (path := tmp_path / "scans/labels.csv").write_text("\n".join(lines) + "\n")
    return path


def read(table, **keys):
    return read_data(load_recipe("table", {"data": str(table), "split_by": "patient_id", **keys}))


def split_rows(rows, seed=0):
    """Split rows of (label, attribute, subject), which need no files."""
    entries = [
        Entry(file=f"{i}.png", path=Path(), line=i + 2, label=label, attribute=attribute, split="", subject=subject)
        for i, (label, attribute, subject) in enumerate(rows)
    ]
    return make_split(entries, [], Recipe(dataset="table", split_by="patient", split_seed=seed))


def is_divided(pairs):
    """Whether any subject of these (subject, split) pairs is in two splits."""
    splits = defaultdict(set)
    for subject, split in pairs:
        splits[subject].add(split)
    return any(len(names) > 1 for names in splits.values())


def test_a_run_keeps_each_patient_in_one_split(patients, wcl, tmp_path):
    command = ["train", "table", "--data", patients, *TINY, "--epochs", 0, "--out", run := tmp_path / "run"]
    assert "No value of Patient ID is both trained on and scored" in wcl(*command, "--split-by", "Patient ID")
    rows = read_csv(run / "split.csv")
    assert not is_divided((row["Patient ID"], row["split"]) for row in rows)
    assert Counter(row["split"] for row in rows) == {"train": 42, "val": 6, "test": 12}
    wcl("evaluate", run)
    wcl("evaluate", run, "--data", run / "split.csv")
    assert read_csv(run / "split.csv") == rows
    assert "--split-by 'Patient ID'" in wcl(*command, fails=True)
    assert "trained on other data" in wcl("evaluate", run, "--split-by", "none", fails=True)


@pytest.mark.parametrize(
    "title",
    [
        *("Patient ID", "patientid", "Subject", "case_no", "anon_patient", "mouseId", "PID"),
        *("patient_num", "patientnr", "PatientIdentifier", "patient_pseudonym"),
    ],
)
def test_a_column_of_patients_needs_an_answer(title, patients):
    patients.write_text(patients.read_text().replace("Patient ID", title))
    with pytest.raises(UserError, match=f"--split-by '{title}'.*--split-by none"):
        read(patients, split_by="")
    assert len(read(patients, split_by="none").test) == len(read(patients, split_by=title).test) == 12


@pytest.mark.parametrize(("title", "values"), [("Patient Age", 20), ("class_id", 2), ("image_id", 60), ("patient", 60)])
def test_a_column_that_joins_no_patients_images_needs_none(title, values, patients):
    rows = [f"{i}.png,{'ab'[i % 2]},{i % values}" for i in range(60)]
    patients.write_text("\n".join([f"file,label,{title}", *rows]))
    assert len(read(patients, split_by="").test) == 12


@pytest.mark.parametrize("title", ["Patient ID", "case_id"])
def test_splitting_by_study_must_not_divide_a_patient(title, patients):
    header, *rows = patients.read_text().replace("Patient ID", title).splitlines()
    patients.write_text("\n".join([f"{header},study", *(f"{row},{i}" for i, row in enumerate(rows))]))
    with pytest.raises(UserError, match=f"--split-by '{title}'"):
        read(patients, split_by="study")
    assert len(read(patients, split_by=title).test) == 12


def test_every_divided_column_is_named_and_the_patients_are_offered(patients):
    rows = [f"{i}.png,{'ab'[i % 2]},{i % 5},{i % 20}" for i in range(60)]
    patients.write_text("\n".join(["file,label,scanner_id,patient_id", *rows]))
    with pytest.raises(UserError, match=r"same patient_id or scanner_id .* --split-by 'patient_id'"):
        read(patients, split_by="")


def test_fewer_subjects_than_classes_are_subjects_too(patients):
    rows = [f"{i}.png,class{i % 10},{i % 7}" for i in range(60)]
    patients.write_text("\n".join(["file,label,mouse_id", *rows]))
    with pytest.raises(UserError, match="--split-by 'mouse_id'"):
        read(patients, split_by="")


def test_a_patient_whom_an_earlier_run_saw_once_is_not_scored(patients, wcl, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    for path in read(patients).test.images[:1] + read(patients).train.images[:3]:
        (pool / path.name).symlink_to(path)
    wcl("train", "folder", "--data", pool, *TINY, "--epochs", 0, "--out", run := tmp_path / "run")
    wcl("evaluate", run, "--data", patients, "--split-by", "patient_id")
    assert json.loads((run / "results.json").read_text())["trained_on"] == {"left_out": 3, "scored": 0}


def test_labels_that_come_later_are_split_by_patient_too(patients, folder, wcl, tmp_path):
    wcl("train", "folder", "--data", folder / "train/cat", *TINY, "--epochs", 0, "--out", run := tmp_path / "run")
    assert "--split-by 'Patient ID'" in wcl("evaluate", run, "--data", patients, fails=True)
    for flags, divided in ((["--split-by", "none"], True), (["--split-by", "patient_id"], False)):
        wcl("evaluate", run, "--data", patients, *flags)
        pairs = [(int(Path(row["file"]).stem) // 3, row["split"]) for row in read_csv(run / "split.csv")]
        assert is_divided(pairs) == divided


def test_only_the_split_seed_changes_the_split(patients):
    expected = read(patients).test.images
    header, *rows = patients.read_text().splitlines()
    patients.write_text("\n".join([header, *(f"{row}-renamed" for row in reversed(rows))]))
    assert read(patients, seed=1).test.images == expected
    assert read(patients, split_seed=1).test.images != expected


@pytest.mark.parametrize(
    "spellings",
    [("{}", "00{}", "{}.0"), ("{}", "{:.1E}", "{:.2e}"), ("P{}", "p{}", "P {}"), ("P{}", "Ｐ{}", "P{}\u200b")],
)
def test_spellings_of_one_patient_stay_together(spellings):
    rows = [("ab"[i % 2], "", spelling.format(i)) for i in range(20) for spelling in spellings]
    assert not is_divided((place // 3, entry.split) for place, entry in enumerate(split_rows(rows)))


@pytest.mark.parametrize("seed", range(5))
def test_every_group_gets_its_shares(seed):
    """Patients differ in size and hold several groups. One has nearly half of all images, and some groups are rare."""
    draw = random.Random(seed)
    patients = [f"p{i}" for i in range(200) for _ in range(1 + i % 7)] + ["large"] * 600
    rows = [(draw.choice("ab"), draw.choices("xy", [9, 1])[0], patient) for patient in patients]
    entries = split_rows(rows, seed)
    assert not is_divided((entry.subject, entry.split) for entry in entries)
    sizes, counts = Counter(e.group for e in entries), Counter((e.group, e.split) for e in entries)
    for group, size in sizes.items():
        for split, share in (("train", 0.7), ("val", 0.1), ("test", 0.2)):
            assert counts[group, split] == pytest.approx(share * size, abs=2)


def test_a_small_table_is_refused_only_if_it_has_no_split():
    def is_usable(rows, test):
        scored = {(label, attribute) for label, attribute, subject in rows if subject in test}
        learnt = {label for label, _, subject in rows if subject not in test}
        return all(label in learnt and (label, attribute) in scored for label, attribute, _ in rows)

    outcomes = Counter()
    for seed in range(200):
        draw = random.Random(seed)
        rows = [(draw.choice("abc"), draw.choice("xy"), draw.choice("pqrst")) for _ in range(12)]
        possible = any(is_usable(rows, choice) for choice in product(*((subject, "") for subject in "pqrst")))
        outcomes[possible] += 1
        if possible:
            entries = split_rows(rows, seed)
            assert not is_divided((entry.subject, entry.split) for entry in entries)
            assert {e.group for e in entries if e.split == "test"} == {e.group for e in entries}
            assert {e.label for e in entries if e.split == "train"} == {e.label for e in entries}
        else:
            with pytest.raises(UserError, match=r"only one value of patient|found no split"):
                split_rows(rows, seed)
    assert min(outcomes[True], outcomes[False]) > 20


def test_a_patient_in_scientific_notation_is_one_patient(patients):
    expected = read(patients).test.images
    patients.write_text(patients.read_text().replace("51.png,ill,17", "51.png,ill,1.7E+01"))
    data = read(patients)
    assert data.test.images == expected
    assert len({subject for split in (data.train, data.val, data.test) for subject in split.subjects}) == 20


def test_a_given_split_that_divides_a_patient_is_refused(patients):
    header, *rows = patients.read_text().splitlines()
    rows = [f"{row},{'test' if i < 12 else 'train'}" for i, row in enumerate(rows)]
    patients.write_text("\n".join([f"{header},split", *rows]))
    assert len(read(patients).test) == 12
    assert len(read(patients, split_by="").test) == 12
    rows[4], rows[59] = "4.png,ill,1,val", "59.png,ill,003,train"
    patients.write_text("\n".join([f"{header},split", *rows]))
    with pytest.raises(UserError, match="--split-by 'Patient ID'"):
        read(patients, split_by="")
    with pytest.raises(UserError, match=r"puts 2 value\(s\) of patient_id into more than one split") as error:
        read(patients)
    assert str(error.value).splitlines()[1:] == [
        "  '1' in test on line 5, '1' in val on line 6",
        "  '3' in test on line 11, '003' in train on line 61",
    ]


@pytest.mark.parametrize(
    ("last_row", "keys", "message"),
    [
        ("59.png,ill,", {}, "line 61: patient_id is empty"),
        ("59.png,ill,N/A", {}, "seem to have no patient_id.*\n  line 61: 'N/A'"),
        ("59.png,ill,#N/A", {}, "line 61: patient_id is #N/A"),
        ("59.png,ill,1.23457E+11", {}, "line 61: patient_id is 1.23457E.11, a long number that a spreadsheet has"),
        ("59.png,rare,19", {}, "only one value of patient_id.*\n  'rare'"),
        ("59.png,ill,19", {"split_by": "person"}, "no header with the columns file, label, person"),
        ("59.png,ill,19", {"split_by": "Label"}, "needs a column of its own"),
        ("59.png,ill,19", {"dataset": "folder"}, "the folder data set has none"),
    ],
)
def test_a_column_that_cannot_be_split_by_is_named(last_row, keys, message, patients):
    patients.write_text(patients.read_text().replace("59.png,ill,19", last_row))
    with pytest.raises(UserError, match=message):
        read(patients, **keys)
