"""A user's own table of files, labels and attributes."""

import contextlib
import csv
import io
import json
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest

from tests.training.support import ATTRIBUTES, LABELS, TINY, read_csv, write_image
from wcl_train.data import own_table, read_data
from wcl_train.data.entries import Entry
from wcl_train.errors import UserError
from wcl_train.recipe_files import load_recipe
from wcl_train.support.text import read_text
from wcl_train.training.run_folder import RunFolder


def read(table, **keys):
    return read_data(load_recipe("table", {"data": str(table), **keys}))


def contents(data):
    """Each file's split, label and group."""
    splits = {"train": data.train, "val": data.val, "test": data.test}
    return [
        (unicodedata.normalize("NFC", path.name), name, data.class_names[label], data.group_names[group])
        for name, split in splits.items()
        for path, label, group in zip(split.images, split.labels, split.groups, strict=True)
    ]


def rewrite(table, change):
    result = change(table.read_text("utf-8"))
    table.write_bytes(result if isinstance(result, bytes) else result.encode())


def columns(text, *places):
    return "".join(",".join(line.split(",")[place] for place in places) + "\n" for line in text.splitlines())


def test_rows_become_splits_classes_and_groups(table):
    data = read(table)
    splits = ("train", "train", "val", "test")
    assert contents(data) == [
        (f"été {i:02}.png", splits[i // 9], LABELS[i % 3], f"{LABELS[i % 3]} / {ATTRIBUTES[i // 3 % 3]}")
        for i in range(36)
    ]
    assert data.attributes(data.test).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_without_an_attribute_each_class_is_a_group(table):
    rewrite(table, lambda text: columns(text, 0, 1, 3))
    data = read(table)
    assert data.group_names == data.class_names == LABELS
    assert not data.has_attribute


def test_a_table_without_test_rows_is_scored_on_its_validation_rows(table):
    rewrite(table, lambda text: text.replace(",test", ",val"))
    data = read(table)
    assert data.test is data.val and len(data.test) == 18


def with_notes(text):
    out = io.StringIO()
    csv.writer(out).writerows([*line.split(","), 'a "note",\nin two lines'] for line in text.splitlines())
    return out.getvalue().replace('split,"a ""note"",\nin two lines"', "split,notes")


SAVED_AS = {
    "Excel in France": lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "Excel's CSV UTF-8": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "Windows paths": lambda text: text.replace("photos/", ".\\photos\\"),
    "capitals": lambda text: text.replace("file,label", "File,LABEL").replace(",val", ",Validation"),
    "a title and blank rows": lambda text: "My images,,,\n,,,\n" + text.replace("\n", "\n,,,\n"),
    "columns in another order": lambda text: columns(text, 3, 1, 0, 2),
    "rows in another order": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "two tables joined": lambda text: text.replace("photos/été 09", "file,label,attribute,split\nphotos/été 09"),
    "notes with line breaks": with_notes,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_spreadsheets_copy_reads_the_same(form, table):
    expected = contents(read(table))
    rewrite(table, SAVED_AS[form])
    assert contents(read(table)) == expected


def test_a_linked_table_finds_the_images_beside_the_link(table, tmp_path):
    expected = contents(read(table))
    table.symlink_to(table.rename(tmp_path / "stored"))
    assert contents(read(table)) == expected


def test_files_with_decomposed_accents_are_found(table):
    expected = contents(read(table))
    for path in list(table.parent.glob("photos/*")):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name)))
    assert contents(read(table)) == expected


@pytest.mark.parametrize("name", ["€5", "½", "°", "œuf", "猫", "собака", "🐱"])
@pytest.mark.parametrize("rows", [1, 300])
def test_no_name_is_decoded_as_another(name, rows, tmp_path):
    text = f"{name};label\n" + f"image.jpg;{name}\n" * rows
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        if text.encode(encoding, "replace").decode(encoding) == text:
            (tmp_path / "table.csv").write_bytes(text.encode(encoding))
            assert read_text(tmp_path / "table.csv") == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("été 03", "gone"), "missing from {folder}:\n  line 5: photos/gone.png"),
        (lambda text: text.replace("été 03", "été 01"), "line 5: photos/été 01.png is already on line 3"),
        (lambda text: text.replace("/été 03", "/./été 01"), "line 5: photos/été 01.png is already on line 3"),
        (lambda text: text.replace(",val", ",dev", 1), "line 20: split is 'dev', but must be train, val or test"),
        (lambda text: text.replace(",val", ",", 1), "line 20: split is empty"),
        (lambda text: text.replace(",thé,", ",,", 1), "line 3: label is empty"),
        (lambda text: text.replace(",mer,", ",#N/A,"), "line 5: attribute is #N/A, left by a formula that failed"),
        (lambda text: text.replace(",mer,", ",,", 1), "line 5: attribute is empty"),
        (lambda text: text.replace("thé,mer,test", "thé,mer,val"), "no test image for these groups"),
        (lambda text: text.replace("thé,mer,test", "thé,mer,val"), "'thé / mer', first on line 6"),
        (lambda text: text.replace("thé,mer,test", "the,mer,test"), "no train image for these labels"),
        (lambda text: text.replace("thé", "café").replace("œuf", "café"), "every label is 'café'"),
        (lambda text: text.replace("café,mer", "a / b,c").replace("thé,mer", "a,b / c"), "both called 'a / b / c'"),
        (lambda text: text.replace(",train", ',train,"5 inch', 1), "line 2: a quotation mark opens here"),
        (lambda text: text.replace(",thé,", ",thé, vert,", 1), "line 3: expected 4 values, found 5"),
        (lambda text: text.replace("attribute", "Attributes"), "has a column 'Attributes', but none named attribute"),
        (lambda text: text.replace("thé,mer", "Thé,mer"), "the labels 'Thé' and 'thé' look like two spellings"),
        (lambda text: text.replace("thé,mer", "thé,MER"), "the attributes 'MER' and 'mer' look like two spellings"),
        (lambda text: text.replace("thé", "1").replace("œuf", "1.0"), "the labels '1' and '1.0' look like two"),
        (lambda text: text.replace("label", "class"), "no header with the columns file, label"),
        (lambda text: b"PK\3\4\x14\0\6\0\x8d", "is not text in UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_a_broken_table_is_named_before_anything_is_written(change, message, table, wcl, tmp_path):
    rewrite(table, change)
    error = wcl("train", "table", "--data", table, *TINY, "--out", tmp_path / "run", fails=True)
    assert message.format(folder=table.parent) in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("title", ["set", "Usage", ""])
def test_a_column_of_split_names_is_the_split(title, table):
    expected = contents(read(table))
    rewrite(table, lambda text: text.replace(",split", f",{title}").replace(",test", ",Testing"))
    assert contents(read(table)) == expected


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("fold", ["0", "1", "2"]),
        ("is_test", ["no", "no", "yes"]),
        ("part", ["Training", "PublicTest", "PrivateTest"]),
        ("part", ["train", "", "test"]),
        ("part", ["train", "", ""]),
        ("part", ["train", "train", "train"]),
        ("a,b", ["train,test", "val,train", "test,train"]),
    ],
)
def test_a_column_that_may_be_a_split_is_named(title, values, table):
    header, *rows = columns(table.read_text("utf-8"), 0, 1).splitlines()
    table.write_text(
        "\n".join([f"{header},{title}", *(f"{row},{values[i // 12]}" for i, row in enumerate(rows))]), "utf-8"
    )
    with pytest.raises(UserError, match=f"--no-detect-split.*\n  the column '{title.split(',')[0]}'"):
        read(table)
    assert len(read(table, detect_split=False).made_split) == 36


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ("{label}/{i}.png,{label},{fold}", "the column 'fold'"),
        ("{split}_{i}.png,{label},0", "the files that begin with 'test' and 'train'"),
        ("{label}/{i}.png,{label},0", None),
    ],
)
def test_many_folds_and_the_names_of_files_suggest_a_split_and_a_class_does_not(row, hint, tmp_path):
    cells = [
        {"label": ("test_tube", "cat")[i % 2], "split": ("train", "test")[i // 30], "fold": i % 12} for i in range(40)
    ]
    rows = [row.format(i=i, **each) for i, each in enumerate(cells)]
    for file in (tmp_path / each.split(",")[0] for each in rows):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,fold", *rows]))
    with pytest.raises(UserError, match=hint) if hint else contextlib.nullcontext():
        assert len(read(table).made_split) == 40


def test_paths_that_suggest_a_split_are_named(folder):
    rows = [f"{path.relative_to(folder.parent)},{path.parent.name}" for path in folder.rglob("*.png")]
    (table := folder.parent / "labels.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(UserError, match="the folder 'val'"):
        read(table)
    table.write_text("\n".join(["file,label", *(row for row in rows if "val" in row)]))
    assert len(read(table).made_split) == 6


@pytest.mark.parametrize(("encoding", "told"), [("cp1251", True), ("utf-8", False), ("utf-16", False)])
def test_an_encoding_that_had_to_be_assumed_is_named(encoding, told, tmp_path, capsys):
    (tmp_path / "table.csv").write_text("file,label\n0.png,кот\n", encoding)
    assert ("кот" in read_text(tmp_path / "table.csv")) != told
    assert ("read as Windows-1252. If its names look wrong, save it as UTF-8" in capsys.readouterr().err) == told


def test_attribute_values_are_not_compared_with_each_other(table, monkeypatch):
    comparisons = Counter()

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons["made"] += 1
            return str.__eq__(self, other)

    names = [Name(f"site {i}") for i in range(500)]
    entries = [Entry(f"{i}", table, i, "ab"[i % 2], names[i // 4], "", "") for i in range(2000)]
    monkeypatch.setattr(own_table, "read_entries", lambda *_, **__: entries)
    assert read(table).group_attributes == 2 * list(range(500))
    assert comparisons["made"] < 10 * len(entries)


def test_a_table_and_a_folder_are_not_mistaken_for_each_other(table):
    with pytest.raises(UserError, match="is a folder; name the table in it"):
        read(table.parent)
    with pytest.raises(UserError, match="use the table recipe"):
        read(table, dataset="folder")
    with pytest.raises(UserError, match="are for CelebA"):
        read(table, attribute="site")


def test_a_made_split_shares_out_every_group(tmp_path):
    labels = ["many"] * 30 + ["pair"] * 2 + ["single"] * 1
    for i in range(len(labels)):
        write_image(tmp_path / f"{i}.png", i, (4, 4))
    rows = [f"{i}.png,{'b' if label == 'pair' else 'a'},{label}" for i, label in enumerate(labels)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,attribute", *rows]))
    made = contents(read(table))
    assert Counter((group, split) for _, split, _, group in made) == {
        ("a / many", "train"): 21,
        ("a / many", "val"): 3,
        ("a / many", "test"): 6,
        ("b / pair", "train"): 1,
        ("b / pair", "test"): 1,
        ("a / single", "test"): 1,
    }
    table.write_text("\n".join(["file,label,attribute", *reversed(rows)]))
    assert contents(read(table, seed=1)) == made
    assert contents(read(table, split_seed=1)) != made


def test_a_made_split_is_reported_stored_and_kept(table, wcl, tmp_path):
    rewrite(table, lambda text: columns(text, 0, 1, 2))
    out = wcl("train", "table", "--data", table, *TINY, "--val-share", 0.25, "--out", run := tmp_path / "run")
    assert "no split column" in out and ["All", "18", "9", "9"] in [line.split() for line in out.splitlines()]
    stored = {(row["file"].removeprefix("photos/"), row["split"]) for row in read_csv(run / "split.csv")}
    assert stored == {(file, split) for file, split, _, _ in contents(read(table, val_share=0.25))}
    wcl("evaluate", run)
    assert list(json.loads((run / "results.json").read_text("utf-8"))["groups"])[:2] == ["café / forêt", "café / mer"]
    assert "trained on other data" in wcl("evaluate", run, "--split-seed", 1, fails=True)


def test_a_stored_split_reads_back_as_the_same_data_and_holds_no_formula(tmp_path):
    names = ["+1", "-1", "=A1", "@a", "'=guarded", "'90s", "007", 'a, "b"; c', "é"]
    rows = [["file", "label", "attribute", "-id"]]
    for i in range(6 * len(names)):
        name = names[i // 6]
        write_image(tmp_path / "own" / f"-{i}.png", i, (4, 4))
        cell = f"'{name}" if name == "'=guarded" else name
        rows.append([f"-{i}.png", cell, cell, f"+{i}"])
    with (table := tmp_path / "own/labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    first = read(table, split_by="-id")
    (run := RunFolder(tmp_path / "run")).path.mkdir()
    run.store_split(first)

    for stored in (run.split, shutil.copy(run.split, table.parent)):
        again = read(stored, split_by="-id")
        assert again.class_names == sorted(names)
        assert contents(again) == contents(first) and again.train.images == first.train.images
    cells = [cell for row in read_csv(run.split) for pair in row.items() for cell in pair]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_a_split_that_is_given_back_to_its_run_is_kept(table, folder, wcl, tmp_path):
    rewrite(table, lambda text: columns(text, 0, 1, 2))
    wcl("train", "folder", "--data", folder / "train/cat", *TINY, "--epochs", 0, "--out", run := tmp_path / "run")
    scores = wcl("evaluate", run, "--data", table).splitlines()[-3:]
    stored = (run / "split.csv").read_bytes()
    assert wcl("evaluate", run, "--data", run / "split.csv").splitlines()[-3:] == scores
    assert (run / "split.csv").read_bytes() == stored
    wcl("embed", run, "--data", run / "split.csv", "--out", tmp_path / "features.npz")
    assert np.load(tmp_path / "features.npz")["files"][0] == "photos/été 00.png"


def test_a_folder_and_its_files_may_store_accents_differently(table):
    expected = contents(read(table))
    for path in list(table.parent.glob("photos/*")):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name)))
    (table.parent / "photos").rename(table.parent / "clichés")
    rewrite(table, lambda text: text.replace("photos/", "clichés/"))
    assert contents(read(table)) == expected
