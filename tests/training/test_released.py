"""Every release's run folders keep working."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from tests.training.support import read_csv
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

SMALL_MODEL = ["--model", "mlp", "--image-size", 4, "--head-hidden", 0, "--embedding-dim", 8]
SECOND_RELEASE = [*SMALL_MODEL, "--batch-size", 24, "--epochs", 3, "--log-every", 2]
SIMCLR = ["--method", "simclr", "--optimizer", "sgd"]


@pytest.fixture
def released(tmp_path):
    """`finished` is `wcl train digits --epochs 2`, scored. `stopped` has 20 epochs, and was killed at step 20."""
    with tarfile.open(Path(__file__).parent / "data/run-folders-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_finished_run_is_left_alone_and_scores_as_it_did(released, wcl):
    run = released / "finished"
    files = {path: path.read_bytes() for path in run.glob("*.*")}
    assert "already finished" in wcl("train", "digits", "--epochs", 2, "--out", run)
    assert {path: path.read_bytes() for path in files} == files

    before = json.loads(files[run / "results.json"])
    assert "before training: average accuracy" in wcl("evaluate", run)
    now = json.loads((run / "results.json").read_text())
    assert now.keys() >= before.keys()
    assert (now["step"], now["finished"]) == (18, True) and now["settings"].items() >= before["settings"].items()
    for probe, scores in before["probes"].items():
        for name, group in scores["groups"].items():  # another processor's rounding may move an image or two
            assert now["probes"][probe]["groups"][name] == pytest.approx(group, abs=2.5 / group["count"])
    assert "weights.png" in wcl("weights", run, "--batches", 1)
    assert "1,078 images" in wcl("embed", run, "--out", released / "features.npz")


def test_the_stopped_run_goes_on_like_a_new_one(released, wcl):
    run, new, (first_record,) = released / "stopped", released / "new", read_metrics(released / "stopped")
    assert "these scores are for step 20" in wcl("evaluate", run)
    command = ["train", "digits", "--epochs", 20, "--log-every", 20]
    assert "from step 20 of 180" in wcl(*command, "--out", run)
    wcl(*command, "--stack-views", "--max-steps", 60, "--out", new)
    assert read_metrics(run)[0] == first_record
    losses = [[record["loss"] for record in read_metrics(folder)] for folder in (run, new)]
    assert losses[0][:3] == pytest.approx(losses[1], rel=1e-4)  # it kept its weights and its optimiser's state
    assert torch.load(run / "encoder.pt").keys() == torch.load(released / "finished/encoder.pt").keys()
    assert "not finished" not in wcl("evaluate", run)


@pytest.fixture
def second(tmp_path):
    """Runs of release 29e48d5 on the 72 files in `images`, each with the flags `SECOND_RELEASE`.

    `finished` is scored, and the others were stopped at step 2. `guarded` was trained on `images/guarded.csv`, which is
    the split of `finished` with the classes '+1 and '-1, as that release wrote and then misread +1 and -1.
    """
    with tarfile.open(Path(__file__).parent / "data/run-folders-v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_finished_table_run_keeps_its_split_and_its_scores(second, wcl):
    run, data = second / "finished", ["--data", second / "images/labels.csv"]
    files = {path: path.read_bytes() for path in run.iterdir()}
    assert "already finished" in wcl("train", "table", *data, *SECOND_RELEASE, *SIMCLR, "--out", run)
    assert {path: path.read_bytes() for path in files} == files

    wcl("evaluate", run, *data)
    before, now = json.loads(files[run / "results.json"]), json.loads((run / "results.json").read_text())
    assert now["groups"] == before["groups"] and now["settings"].items() >= before["settings"].items()
    assert (run / "split.csv").read_bytes() == files[run / "split.csv"]
    assert "average accuracy" in wcl("evaluate", run, "--data", run / "split.csv")


def test_a_stopped_table_run_goes_on_with_its_split(second, wcl):
    run, new = second / "stopped", second / "new"
    split = (run / "split.csv").read_bytes()
    command = ["train", "table", "--data", second / "images/labels.csv", *SECOND_RELEASE, "--split-seed", 7]
    assert "from step 2 of 6" in wcl(*command, "--out", run)
    wcl(*command, "--stack-views", "--out", new)
    losses = [[record["loss"] for record in read_metrics(folder)] for folder in (run, new)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert "not finished" not in wcl("evaluate", run)
    assert (run / "split.csv").read_bytes() == split


def test_a_run_without_labels_goes_on_and_then_knows_its_images(second, folder, wcl):
    run, table = second / "unlabelled", second / "images/labels.csv"
    assert "has no record of its images" in wcl("evaluate", run, "--data", table, fails=True)
    assert "these scores are for step 2" in wcl("evaluate", run, "--data", table, "--score-trained-images")
    assert (run / "split.csv").read_bytes() == (second / "finished/split.csv").read_bytes()
    assert "from step 2 of 9" in wcl("train", "folder", "--data", table.parent, *SECOND_RELEASE, *SIMCLR, "--out", run)
    assert "trained on all 12 test images" in wcl("evaluate", run, "--data", table, fails=True)
    assert "average accuracy" in wcl("evaluate", run, "--data", folder)


def test_a_run_whose_class_names_kept_their_apostrophes_goes_on(second, wcl):
    run, table = second / "guarded", second / "images/guarded.csv"
    assert "from step 2 of 6" in wcl("train", "table", "--data", table, *SECOND_RELEASE, *SIMCLR, "--out", run)
    wcl("evaluate", run)
    assert "+1 / blue" in json.loads((run / "results.json").read_text())["groups"]


THIRD_RELEASE = (
    "--model mlp --image-size 4 --head-hidden 8 --embedding-dim 8 --batch-size 8 --max-steps 6 --log-every 1 "
    "--optimizer sgd"
)
THIRD_RUNS = {
    "table": "table --data scans/labels.csv",
    "folder": "folder --data pets --method simclr",
    "digits": "digits --data-seed 100 --method simclr",
}


@pytest.fixture
def third(tmp_path, monkeypatch):
    """Runs of release 0679e64, with batch norm, that were stopped at step 2, and their logs had they gone on.

    A new run would read their data otherwise, or refuse it. The table has the labels cat and Cat, copies, and the
    columns set and patient. The folder has Training/ and Testing/, with some JPEG 2000 files.
    """
    with tarfile.open(Path(__file__).parent / "data/run-folders-v3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return lambda name: ["train", *THIRD_RUNS[name].split(), *THIRD_RELEASE.split(), "--out", name]


@pytest.mark.parametrize("name", THIRD_RUNS)
def test_a_run_resumes_with_the_step_and_the_split_that_it_began_with(name, third, wcl):
    assert "stack_views was True, now False" in wcl(*third(name), "--no-stack-views", fails=True)
    assert "from step 2 of 6" in wcl(*third(name))
    expected = [json.loads(line)["loss"] for line in Path(f"{name}-unstopped.jsonl").read_text().splitlines()]
    assert [record["loss"] for record in read_metrics(Path(name))] == pytest.approx(expected, rel=1e-4)
    Path(name, "encoder.pt").unlink()
    assert "from step 6 of 6" in wcl(*third(name))  # from the files that this release wrote
    assert "features" in wcl("embed", name, "--out", "features.npz")


def test_its_scores_leave_out_what_its_split_let_through(third, wcl):
    split, flags = read_csv(Path("table/split.csv")), ["evaluate", "table", "--data", "scans/labels.csv"]
    assert "--split-by 'patient'" in wcl(*flags, fails=True)
    wcl(*flags, "--split-by", "patient")

    def origin(row):
        """Images 0 to 29 are pairs of one patient, and 50 to 59 are copies of 35 to 44."""
        number = int(Path(row["file"]).stem)
        return number // 2 if number < 30 else number - 15 if number >= 50 else number

    trained = {origin(row) for row in split if row["split"] == "train"}
    leaked = sum(origin(row) in trained for row in split if row["split"] == "test")
    assert json.loads(Path("table/results.json").read_text())["trained_on"]["left_out"] == leaked > 0
    assert [row["split"] for row in read_csv(Path("table/split.csv"))] == [row["split"] for row in split]


def test_an_experiment_that_holds_such_a_run_takes_its_step_throughout(third, wcl):
    Path("out/runs").mkdir(parents=True)
    Path("table").rename("out/runs/wcl-seed0")
    flags = ["--recipe", *THIRD_RUNS["table"].split(), *THIRD_RELEASE.split(), "--split-by", "none", "--seeds", 2]
    printed = wcl("experiment", "weights", *flags, "--out", "out")
    assert "from step 2 of 6" in printed and "An earlier release began" in printed
    old, new = (RunFolder(Path(f"out/runs/wcl-seed{seed}")) for seed in (0, 1))
    assert new.recipe().stack_views and new.split.read_bytes() == old.split.read_bytes()
