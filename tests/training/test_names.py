"""Users' names stay text in every table, CSV file, JSON file and plot."""

import json
import os
from unittest import mock

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg

from tests.training.support import TINY, read_csv, write_image
from wcl_train.support.tables import Table


def test_a_table_as_markdown_and_csv(tmp_path):
    table = Table(["Name", "Score", "Paper"], [["a, b", [1.0, 3.0], 2.25], ["007", [-4.0, float("nan")], None]])
    assert table.markdown().splitlines()[2:] == ["| a, b   | 2.0 ± 1.4 | 2.25    |", "| 007    | -4.0      | –       |"]
    table.write_csv(tmp_path / "table.csv")
    assert (
        tmp_path / "table.csv"
    ).read_text() == 'Name,Score mean,Score sd,Paper\n"a, b",2.0,1.4142,2.25\n007,-4.0,,\n'


def test_names_are_neither_markup_nor_formulas(tmp_path):
    names = ["a|b", "*x* _y_", "<b>[l](u)", "$1 `c` \\", "two\nlines", "=1+1", "+1", "-1", "@a", "é"]
    table = Table(["=Name"], [[name] for name in names])
    cells = [line[1:-1].strip() for line in table.markdown().splitlines()[2:]]
    assert cells == [r"a\|b", r"\*x\* \_y\_", r"\<b\>\[l\](u)", r"\$1 \`c\` \\", "two lines", *names[5:]]
    table.write_csv(tmp_path / "table.csv")
    assert [row["'=Name"] for row in read_csv(tmp_path / "table.csv")][5:] == ["'=1+1", "'+1", "'-1", "'@a", "é"]
    assert (tmp_path / "table.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_odd_class_names_go_through_every_output(wcl, tmp_path):
    root = tmp_path / os.fsdecode(b"donn\xe9es")
    shown = {"under_$5_or_$10": "under_$5_or_$10", "_hidden": "_hidden", os.fsdecode(b"caf\xe9"): r"caf\xe9"}
    for label, name in enumerate(shown):
        for i, split in enumerate(["train"] * 4 + ["val"] * 2):
            write_image(root / split / name / f"{i}.png", [label, i])
    flags = ["--recipe", "folder", "--data", root, *TINY, "--seeds", 1, "--out", tmp_path / "out"]
    run = tmp_path / "out/runs/wcl-seed0"

    with mock.patch.object(RendererAgg, "draw_text", autospec=True) as draw:
        wcl("experiment", "cosines", *flags)
        legend = {call.args[4] for call in draw.call_args_list}
        wcl("weights", run, "--batches", 4)
    drawn = {call.args[4] for call in draw.call_args_list if not call.kwargs["ismath"]}
    for name in shown.values():
        assert name in legend and {name, f"Anchor: {name}"} <= drawn
        assert any(text.startswith(f"{name}: 1.") for text in drawn)

    wcl("embed", run, "--out", tmp_path / "features.npz")
    arrays = np.load(tmp_path / "features.npz")
    assert all((root / file).is_file() for file in arrays["files"])
    assert set(arrays["labels"]) == set(shown.values())
    assert {row["Anchor"] for row in read_csv(run / "weights.csv")} == set(shown.values())
    assert set(json.loads((run / "results.json").read_text())["groups"]) == set(shown.values())
