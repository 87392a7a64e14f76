"""Nothing lost: kills, clashes, divergence and damaged files."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from filelock import FileLock

from wcl_train.support import storage
from wcl_train.training import learner, run_folder
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

# Batch norm, Adam, two encoders and a schedule: everything that has state. Checkpoints fall inside epochs.
STATEFUL = "train digits --model convnet --batch-size 33 --schedule cosine --log-every 2 --checkpoint-seconds 0"
LONG = [*STATEFUL.split(), "--max-steps", "50", "--device", "cpu", "--knn-every", "1"]


def assert_same_run(first, second):
    torch.testing.assert_close(*(RunFolder(run).load()["networks"] for run in (first, second)), rtol=0, atol=0)
    logs = [[(record["step"], record["loss"]) for record in read_metrics(run)] for run in (first, second)]
    assert logs[0] == logs[1]


@contextlib.contextmanager
def past_first_checkpoint(command, env, run):
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not (run / "checkpoint.pt").exists():
                assert process.poll() is None, "the run ended before its first checkpoint"
                time.sleep(0.005)
            yield process
        finally:
            process.terminate()


def test_a_killed_run_ends_like_one_left_alone(wcl, child_env, tmp_path):
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    with past_first_checkpoint(
        [sys.executable, "-m", "wcl_train", *LONG, "--out", killed], child_env, killed
    ) as process:
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert 0 < RunFolder(killed).load()["step"] < 50
    with (killed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 49, "loss": 0.0}\n{"step": 50, "lo')  # records that got ahead of the checkpoint
    assert "not finished" in wcl("evaluate", killed)
    assert "Resuming" in wcl(*LONG, "--out", killed)
    wcl(*LONG, "--out", alone)
    assert_same_run(killed, alone)


def test_torchrun_resumes_after_one_rank_is_killed(child_env, tmp_path):
    """Two ranks with 17 and 16 pairs, each in micro-batches."""

    def torchrun(run):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        flags = [*LONG, "--micro-batch", "16", "--max-steps", "16", "--out", run]
        return [sys.executable, *launcher.split(), "--max-restarts", "1", "-m", "wcl_train", *flags]

    killed, alone = tmp_path / "killed", tmp_path / "alone"
    with past_first_checkpoint(torchrun(killed), child_env, killed) as launcher:
        (rank,) = (child for child in psutil.Process(launcher.pid).children() if child.environ().get("RANK") == "1")
        rank.kill()
        out, _ = launcher.communicate(timeout=300)
        assert launcher.returncode == 0
    assert out.count("Resuming") == 1
    subprocess.run(torchrun(alone), env=child_env, check=True, timeout=300)
    assert_same_run(killed, alone)
    assert [record["step"] for record in read_metrics(alone)] == list(range(2, 17, 2))


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def test_an_existing_run_is_never_overwritten(wcl, tmp_path):
    command = ["train", "digits", "--max-steps", 1, "--out", tmp_path]
    wcl(*command)
    before = snapshot(tmp_path)
    assert "already finished" in wcl(*command, "--backend", "reference")
    assert "lr was 0.001, now 0.5" in wcl(*command, "--lr", 0.5, fails=True)
    assert snapshot(tmp_path) == before


def test_a_folder_in_other_use_is_refused(wcl, monkeypatch, tmp_path):
    monkeypatch.setattr(run_folder, "LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".lock"):
        assert "another process is training" in wcl("train", "digits", "--out", tmp_path, fails=True)
    (tmp_path / "thesis.tex").write_text("precious")
    assert "is not empty and is not a run" in wcl("train", "digits", "--out", tmp_path, fails=True)
    assert "is a file" in wcl("train", "digits", "--out", tmp_path / "thesis.tex", fails=True)
    assert snapshot(tmp_path) == {tmp_path / "thesis.tex": b"precious"}


@pytest.mark.parametrize(
    ("spoiled", "spoil", "message"),
    [
        (5, lambda loss: loss * torch.nan, "the loss is not finite at step 5"),
        # A finite loss with a NaN gradient, on the very step that would be saved.
        (6, lambda loss: loss + (loss - loss.detach()).sqrt() * 0, "the weights are not finite after step 6"),
    ],
)
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    spoiled, spoil, message, wcl, monkeypatch, tmp_path
):
    steps, compute = iter(range(1, 100)), learner.compute_losses

    def faulty(*arguments):
        losses = compute(*arguments)
        return losses | {"loss": spoil(losses["loss"])} if next(steps) == spoiled else losses

    monkeypatch.setattr(learner, "compute_losses", faulty)
    assert message in wcl(*LONG, "--out", tmp_path, fails=True)
    state = RunFolder(tmp_path).load()
    assert state["step"] == 4
    assert all(value.isfinite().all() for value in state["networks"]["main"].values())
    assert not (tmp_path / "encoder.pt").exists()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    storage.write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="disk is full"), storage.atomic(tmp_path / "file") as file:
        file.write(b"ne")
        raise OSError("the disk is full")
    assert snapshot(tmp_path) == {tmp_path / "file": b"old"}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_bad_checkpoint_is_named_and_runs_no_code(wcl, tmp_path):
    wcl("train", "digits", "--max-steps", 1, "--out", tmp_path)
    path = tmp_path / "checkpoint.pt"
    state, whole = torch.load(path), path.read_bytes()
    torch.save(state | {"format": 2}, path)
    assert "has format 2, but this version of wcl reads format 1" in wcl("evaluate", tmp_path, fails=True)
    torch.save(state | {"step": MakesAFolder(tmp_path / "ran")}, path)
    assert "holds more than tensors" in wcl("evaluate", tmp_path, fails=True)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(whole[: len(whole) // 2])
    assert f"{path} is damaged" in wcl("evaluate", tmp_path, fails=True)
