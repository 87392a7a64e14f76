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

from wcl_train import __main__ as entry
from wcl_train.support import storage
from wcl_train.training import learner, run_folder
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

# Batch norm, Adam, two encoders and a schedule: everything that has state. Checkpoints fall inside epochs.
STATEFUL = "train digits --model convnet --batch-size 33 --schedule cosine --log-every 2 --checkpoint-seconds 0"
LONG = [*STATEFUL.split(), "--max-steps", "50", "--device", "cpu", "--knn-every", "1"]


def assert_same_run(first, second):
    torch.testing.assert_close(*(RunFolder(run).load()["networks"] for run in (first, second)), rtol=0, atol=0)
    logs = [
        [(record["step"], record["loss"], record["mean_cosine"]) for record in read_metrics(run)]
        for run in (first, second)
    ]
    assert logs[0] == logs[1]


@contextlib.contextmanager
def running_until(reached, command, env):
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not reached():
                assert process.poll() is None, "the run ended too soon"
                time.sleep(0.005)
            yield process
        finally:
            process.terminate()


def test_a_killed_run_ends_like_one_left_alone(wcl, child_env, tmp_path):
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    command = [sys.executable, "-m", "wcl_train", *LONG, "--out", killed]
    with running_until((killed / "checkpoint.pt").exists, command, child_env) as process:
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert 0 < RunFolder(killed).load()["step"] < 50
    with (killed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 49, "loss": 0.0}\n{"step": 50, "lo')  # records that got ahead of the checkpoint
    assert "not finished" in wcl("evaluate", killed)
    assert "Resuming" in wcl(*LONG, "--out", killed)
    wcl(*LONG, "--out", alone)
    assert_same_run(killed, alone)


def test_torchrun_resumes_after_sigterm_and_after_one_rank_is_killed(child_env, tmp_path):
    """Two ranks with 17 and 16 pairs, each in micro-batches. They are forked, as importing costs more than training."""

    def torchrun(run, *more):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = "import wcl_train.cli, torch.distributed.run as torchrun; torchrun.main()"
        ranks = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --max-restarts 1 --start-method fork"
        flags = [*LONG, "--micro-batch", "16", "--log-every", "1", "--max-steps", "16", "--out", run, *more]
        return [sys.executable, "-c", launcher, *ranks.split(), "--run-path", entry.__file__, *flags]

    killed, alone = tmp_path / "killed", tmp_path / "alone"
    untimed = torchrun(killed, "--checkpoint-seconds", "9999")
    with running_until(lambda: read_metrics(killed), untimed, child_env) as launcher:
        launcher.terminate()
        launcher.communicate(timeout=300)
    stopped_at = RunFolder(killed).load()["step"]
    assert stopped_at == read_metrics(killed)[-1]["step"] < 12

    with running_until(lambda: read_metrics(killed)[-1]["step"] > stopped_at, torchrun(killed), child_env) as launcher:
        _, rank = sorted(psutil.Process(launcher.pid).children(), key=lambda child: (child.create_time(), child.pid))
        rank.kill()
        out, _ = launcher.communicate(timeout=300)
        assert launcher.returncode == 0
    assert out.count("Resuming") == 2 and f"from step {stopped_at} " in out
    subprocess.run(torchrun(alone), env=child_env, check=True, timeout=300)
    assert_same_run(killed, alone)
    assert [record["step"] for record in read_metrics(alone)] == list(range(1, 17))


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


@pytest.fixture
def stopped(wcl, tmp_path):
    """A run whose checkpoint is its last, and the command that would finish it."""
    command = ["train", "digits", "--max-steps", 2, "--log-every", 1, "--out", tmp_path / "run"]
    wcl(*command)
    (tmp_path / "run/encoder.pt").unlink()
    return tmp_path / "run", command


def test_zeros_inside_a_checkpoint_are_found(stopped, wcl):
    run, command = stopped
    whole = (run / "checkpoint.pt").read_bytes()
    (run / "checkpoint.pt").write_bytes(whole[:40960] + bytes(4096) + whole[45056:])
    for arguments in (command, ["evaluate", run], ["weights", run], ["embed", run, "--out", run / "x.npz"]):
        assert "fails its checksum" in wcl(*arguments, fails=True)


def test_an_empty_encoder_is_not_a_finished_run(stopped, wcl):
    run, command = stopped
    (run / "encoder.pt").touch()
    for arguments in (command, ["evaluate", run]):
        assert "encoder.pt is damaged" in (error := wcl(*arguments, fails=True))
    assert "Delete it and repeat" in error
    (run / "encoder.pt").unlink()
    wcl(*command)
    assert RunFolder(run).is_finished()


@pytest.mark.parametrize(
    ("flags", "first_release", "message"),
    [
        ("--seed 1", False, "belongs to another run (seed was 1, now 0)"),
        ("--method dcl", True, "it has the networks main, not main, biased"),
        ("--embedding-dim 8", True, "its weights do not fit the model"),
    ],
)
def test_another_runs_checkpoint_is_named(flags, first_release, message, stopped, wcl, tmp_path):
    run, command = stopped
    wcl(*command, *flags.split(), "--out", tmp_path / "other")
    state = torch.load(tmp_path / "other/checkpoint.pt")
    if first_release:
        del state["recipe"], state["data"]
    torch.save(state, run / "checkpoint.pt")
    assert message in wcl(*command, fails=True)
    assert message in wcl("evaluate", run, fails=True)


def test_an_edited_log_is_kept_and_a_broken_one_is_named(stopped, wcl):
    run, command = stopped
    records, (first, second) = read_metrics(run), (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text(f"{first}\nmy note\n{second}\n")
    assert "metrics.jsonl, line 2 is not a record" in wcl(*command, fails=True)
    (run / "metrics.jsonl").write_bytes(f"{first}\r\n\r\n{second}".encode("utf-8-sig"))
    wcl(*command)
    assert read_metrics(run) == records
