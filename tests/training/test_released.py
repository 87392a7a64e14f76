"""The first release's flags and run folders keep working."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from wcl_train.cli import build_parser
from wcl_train.recipe import KEYS
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

FLAGS = json.loads((Path(__file__).parents[1] / "data/released_api.json").read_text())["commands"]
POSITIONAL = {"demo": [], "train": ["digits"], "evaluate": ["run"], "experiment": ["methods"], "throughput": ["digits"]}


@pytest.fixture
def released(tmp_path):
    """`finished` is `wcl train digits --epochs 2`, scored. `stopped` has 20 epochs, and was killed at step 20."""
    with tarfile.open(Path(__file__).parent / "data/run-folders-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_accepted(command, released):
    values = RunFolder.read(released / "finished/run.json")["recipe"]
    values |= {"out": "out", "probe": "balanced", "recipe": "digits", "seeds": 2, "steps": 2}
    parser = build_parser()
    for flag in set(FLAGS[command].split()) - {"--help"}:
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        switch = name in KEYS and isinstance(values[name], bool)
        parsed = parser.parse_args([command, *POSITIONAL[command], flag, *([] if switch else [str(values[name])])])
        assert str(getattr(parsed, name)) == str(not flag.startswith("--no-") if switch else values[name])


def test_the_finished_run_is_left_alone_and_scores_as_it_did(released, wcl):
    run = released / "finished"
    files = {path: path.read_bytes() for path in run.glob("*.*")}
    assert "already finished" in wcl("train", "digits", "--epochs", 2, "--out", run)
    assert {path: path.read_bytes() for path in files} == files

    before = json.loads(files[run / "results.json"])
    wcl("evaluate", run)
    now = json.loads((run / "results.json").read_text())
    assert now.keys() >= before.keys()
    assert (now["step"], now["finished"], now["settings"]) == (18, True, before["settings"])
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
    wcl(*command, "--max-steps", 60, "--out", new)
    assert read_metrics(run)[0] == first_record
    losses = [[record["loss"] for record in read_metrics(folder)] for folder in (run, new)]
    assert losses[0][:3] == pytest.approx(losses[1], rel=1e-4)  # it kept its weights and its optimiser's state
    assert torch.load(run / "encoder.pt").keys() == torch.load(released / "finished/encoder.pt").keys()
    assert "not finished" not in wcl("evaluate", run)
