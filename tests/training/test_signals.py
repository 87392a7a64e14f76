"""Ctrl-C and SIGTERM lose no step."""

import os
import signal
import subprocess
import sys
import time
from itertools import count

import pytest
import torch

from wcl_train.__main__ import main
from wcl_train.support import signals
from wcl_train.training.learner import Learner
from wcl_train.training.metrics import read_metrics
from wcl_train.training.run_folder import RunFolder

COMMAND = ["train", "digits", "--model", "convnet", "--batch-size", "16", "--max-steps", "6", "--device", "cpu"]


@pytest.fixture
def signalled(monkeypatch):
    """Run a command that gets signals in the middle of a step. Returns its exit status."""

    def run(command, at_step, *numbers):
        steps, take_step = count(1), Learner.step

        def step(*arguments):
            for number in numbers if next(steps) == at_step else ():
                signal.raise_signal(number)
            return take_step(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Learner, "step", step)
            return main(list(map(str, command)))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield run
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def assert_same_state(*runs):
    states = [RunFolder(run).load() for run in runs]
    for part in ("step", "networks", "optimizer"):
        torch.testing.assert_close(*(state[part] for state in states), rtol=0, atol=0)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_step_ends_and_is_saved(number, status, signalled, wcl, tmp_path):
    stopped, alone = tmp_path / "stopped", tmp_path / "alone"
    assert signalled([*COMMAND, "--out", stopped], 3, number) == status
    assert RunFolder(stopped).load()["step"] == 3 and not RunFolder(stopped).is_finished()
    assert "from step 3 of 6" in wcl(*COMMAND, "--out", stopped)
    wcl(*COMMAND, "--out", alone)
    assert_same_state(stopped, alone)


@pytest.mark.parametrize(("echo_seconds", "saved"), [(-1, False), (1e6, True)])
def test_a_second_signal_stops_at_once_unless_it_is_an_echo(echo_seconds, saved, signalled, monkeypatch, tmp_path):
    monkeypatch.setattr(signals, "ECHO_SECONDS", echo_seconds)
    assert signalled([*COMMAND, "--out", tmp_path], 3, signal.SIGTERM, signal.SIGTERM) == 143
    assert (tmp_path / "checkpoint.pt").exists() == saved


def test_a_signal_does_not_wait_for_the_monitor(signalled, tmp_path):
    assert signalled([*COMMAND, "--knn-every", 1, "--out", tmp_path], 6, signal.SIGTERM) == 143
    assert RunFolder(tmp_path).is_finished() and "knn_accuracy" not in read_metrics(tmp_path)[-1]


def test_a_signal_in_a_runs_last_step_finishes_it_and_stops_the_experiment(signalled, tmp_path):
    command = ["experiment", "weights", "--recipe", *COMMAND[1:], "--out", tmp_path]
    assert signalled(command, 6, signal.SIGTERM) == 143
    assert [RunFolder(run).is_finished() for run in tmp_path.glob("runs/*")] == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere SIGTERM ends the loaders")
def test_a_scheduler_may_signal_the_loaders_too(folder, wcl, child_env, tmp_path):
    stopped, alone = tmp_path / "stopped", tmp_path / "alone"
    flags = "--model convnet --image-size 72 --batch-size 4 --max-steps 24 --log-every 1 --knn-every 0 --device cpu"
    command = ["train", "folder", "--data", folder, *flags.split()]
    child = [sys.executable, "-m", "wcl_train", *command, "--workers", "1", "--out", stopped]
    with subprocess.Popen(child, env=child_env, start_new_session=True) as process:
        while not read_metrics(stopped):
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 143
    assert RunFolder(stopped).load()["step"] == read_metrics(stopped)[-1]["step"] < 24
    for run in (stopped, alone):
        wcl(*command, "--out", run)
    assert_same_state(stopped, alone)
