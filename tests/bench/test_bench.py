"""The benchmarks' baselines, and the scripts that must work on the day a GPU is at hand."""

import json
import time
from unittest import mock

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from bench import profile
from bench.qualify import plan, steps, summary
from bench.qualify import run as qualify
from bench.timing import implementations, measure, report
from bench.timing.measure import Workload
from tests.support import DEVICE, ROOT, python
from wcl_fast._call import backends
from wcl_fast.selfcheck import baselines, timing, tuner
from wcl_fast.selfcheck.cases import CASES, FORMS, RANK
from wcl_kernels import tiles
from wcl_kernels.tiled import plan as tiled
from wcl_kernels.tiled import sweeps


def once(step):
    return [measure.time_once(step)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_baseline_computes_the_same_loss(case, dtype):
    names = set(implementations.available(case, DEVICE)) - {"compiled", "siglip-kernel", "memeff", "inf-cl"}
    for name in names:
        record = measure.benchmark(name, Workload(case.name, 24, 16, dtype), "forward+backward", once)
        assert record["pairs_per_second"] > 0 and record["peak_mib"] > 0


def test_a_baseline_that_computes_something_else_is_refused(monkeypatch):
    monkeypatch.setattr(baselines, "nt_xent_loss", baselines.debiased_loss)
    with pytest.raises(AssertionError, match="dense computes another loss"):
        measure.benchmark("dense", Workload("nt-xent", 25), "forward", once)


@pytest.mark.parametrize("while_compiling", [False, True])
def test_running_out_of_memory_is_a_result_for_a_baseline_only(while_compiling):
    error = torch.OutOfMemoryError()
    timer = mock.Mock(side_effect=BackendCompilerFailed(print, error, None) if while_compiling else error)
    work = Workload("dcl", 8)
    records = [measure.benchmark("torch", work, "forward", once), measure.benchmark("dense", work, "forward", timer)]
    assert report.ratio_table(records).endswith("| out of memory |")
    with pytest.raises(type(timer.side_effect)):
        measure.benchmark("torch", work, "forward", timer)


@pytest.mark.parametrize("name", [*FORMS, "logsumexp-weighted", RANK.name])
def test_the_forms_race_the_reference(name):
    assert implementations.available(CASES[name], "cpu") == ["torch", "reference"]
    assert measure.benchmark("reference", Workload(name, 24, 16), "forward+backward", once)["seconds"] > 0


def test_a_gradient_that_is_a_tenth_off_is_refused_in_half_precision(monkeypatch):
    def skewed(z1, z2, original=baselines.nt_xent_loss):
        return original(1.1 * z1 - 0.1 * z1.detach(), z2)

    monkeypatch.setattr(baselines, "nt_xent_loss", skewed)
    with pytest.raises(AssertionError, match="dense computes another gradient for z1"):
        measure.benchmark("dense", Workload("nt-xent", 26, 16, "bfloat16"), "forward+backward", once)


def test_the_table_of_every_implementation_fits_a_terminal():
    work = Workload("logistic-semi-hard", 131072, 768, "bfloat16")._asdict()
    records = [
        work | {"implementation": name, "passes": "forward", "seconds": 1.5 * n + 0.1, "peak_mib": 54321}
        for n, name in enumerate(implementations.NAMES)
    ]
    table = report.ratio_table(records, 80)
    assert max(map(len, table.splitlines())) <= 80 and all(name in table for name in implementations.NAMES)


def test_pytest_bench(tmp_path):
    options = ["--losses=wcl", "--batches=16,32", "--widths=8", "--dtypes=float32", "--implementations=torch,dense"]
    files = [f"--report-json={tmp_path / 'new/bench.json'}", f"--report-plot={tmp_path / 'bench.png'}"]
    output = python("-m", "pytest", "bench", "--passes=forward+backward", *options, *files)
    assert "| wcl  | 32  |" in output and "TFLOP/s" in output and max(map(len, output.splitlines()[-20:-3])) <= 80
    assert len(json.loads((tmp_path / "new/bench.json").read_text())["records"]) == 4
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_profile(capsys):
    profile.main(["--batch", "8", "--backend", "triton", "--steps", "2"])
    expected = CASES["wcl"](Workload("wcl", 8, 128, "bfloat16").inputs(), backend="reference").item()
    assert float(capsys.readouterr().out.split("2 steps, loss")[1]) == pytest.approx(expected, 1e-4)


def test_the_whole_qualification_at_tiny_sizes(tmp_path):
    out = tmp_path / "out"
    assert qualify.main(["--tiny", "--out", str(out)]) == 0, (out / "summary.md").read_text()
    assert len(list(out.iterdir())) == 7
    checked = summary.read(out, "parity")
    assert {record["arguments"].get("case") for record in checked} == {None, *CASES}
    for name in ("parity", "benchmarks", "sweep"):
        assert (records := summary.read(out, name)) and all("result" in record for record in records)
    assert set(tiles.read_table((out / "tiles.json").read_text(), "")["sm_90"]) >= tiles.GENERAL_KEYS
    with pytest.raises(SystemExit):  # results are never overwritten
        qualify.main(["--tiny", "--out", str(out)])


def test_the_full_plan_calls_its_steps_correctly():
    mocked = mock.create_autospec(steps)
    for stage in plan.stages(tiny=False):
        for name, arguments in (task for group in stage.groups for task in group):
            getattr(mocked, name)(**json.loads(json.dumps(arguments)))
    assert all(CASES[call.kwargs["case"]].pairs(call.kwargs["batch"]) > 2**31 for call in mocked.large_batch.mock_calls)
    assert mocked.large_batch.call_count == 2
    mocked.longest_chain.assert_called_once_with(tiles.tuning.chain)


def test_the_full_plan_tries_only_sweeps_that_its_workloads_launch():
    trials = [arguments for group in plan.stages(tiny=False)[-1].groups for _, arguments in group]
    for work, triangle in {(trial["workload"], trial["triangle"]) for trial in trials}:
        tried = {trial["sweep"] for trial in trials if (trial["workload"], trial["triangle"]) == (work, triangle)}
        with (
            tiles.tuned(fast_from=(0, 0), triangle_from=0 if triangle else 2**30),
            mock.patch("wcl_kernels.gpu.host.launch.Launch.__call__", autospec=True) as launch,
            mock.patch("wcl_kernels.gpu.host.products.multiply_halves"),
        ):
            CASES[work.case](CASES[work.case].unwritten(work.batch, work.width), backend="triton").backward()
        launched = {call.args[0].tile_keys for call in launch.mock_calls} - {()}
        assert tried and tried <= set(range(len(launched)))


def test_the_real_accuracy_checks_can_be_passed_and_can_be_failed(monkeypatch):
    """The torch back end stands in for the kernels, at the real sizes. Without its backward sweep it must fail."""
    checks = [arguments for ((name, arguments),) in plan.stages(tiny=False)[0].groups if name == "accuracy"]
    monkeypatch.setattr(backends, "backend_named", lambda name: tiled)
    for arguments in checks[0], checks[3]:
        steps.accuracy(**arguments)
        idle = mock.patch.object(sweeps, "backward_area")
        with idle, pytest.raises(AssertionError, match="exceeds"):
            steps.accuracy(**arguments)


def test_the_qualification_starts_from_a_bare_checkout():
    script = "import bench.qualify.run, wcl_kernels; print(wcl_kernels.__file__)"
    assert python("-c", script, PYTHONPATH="").startswith(str(ROOT))


def test_a_failing_or_crashing_task_loses_no_other(tmp_path):
    good = ("environment", {"size": 8})
    crash = ["no arguments"]  # breaks the worker outside its handling of errors
    tasks = [("accuracy", {"case": "unknown"}), good, crash, good]
    with mock.patch.object(qualify, "_append") as note_crash:
        assert (
            qualify.run_group(tasks, str(tmp_path / "parity.jsonl"), tmp_path / "log.txt", time.monotonic() + 500) == []
        )
    assert "the worker died" in note_crash.call_args.kwargs["error"]
    assert ["result" in record for record in summary.read(tmp_path, "parity")] == [False, True, True]
    assert len(summary.write(tmp_path, [], tiny=True, left_out={})) == 1
    assert len(qualify.run_group([good], "unused", tmp_path / "log.txt", time.monotonic() + 0.01)) == 1


def qualified_in(seconds, out, monkeypatch, task_seconds, hanging=None):
    """The full plan on a clock that only its tasks move, one at a time. Returns its verdict, and the tasks that ran."""
    now, finished = [0.0], []

    def run_group(tasks, records, log, deadline):
        fitting = max(0, int((deadline - now[0]) / task_seconds))
        stuck = next((n for n, (name, _) in enumerate(tasks[:fitting]) if name == hanging), None)
        fitting = fitting if stuck is None else stuck
        finished.extend(tasks[:fitting])
        now[0] = now[0] + task_seconds * len(tasks[:fitting]) if stuck is None else deadline
        return tasks[fitting:]

    monkeypatch.setattr(qualify, "time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(qualify, "_workers", lambda: 1)
    monkeypatch.setattr(qualify, "run_group", run_group)
    monkeypatch.setattr(summary, "plot", mock.Mock())
    monkeypatch.setattr(plan, "DEVICE", "cuda")
    return qualify.run(plan.stages(tiny=False), out, seconds, tiny=False), finished


def test_a_short_qualification_spends_its_time_on_wcl_and_says_what_it_left_out(tmp_path, monkeypatch):
    passed, finished = qualified_in(450, tmp_path, monkeypatch, task_seconds=14)
    checks = [task for task in finished if task[0] not in ("benchmark", "environment", "tile_trials")]
    first = plan._parity("wcl", tiny=False)
    assert not passed and checks[: len(first)] == first and checks[len(first)][0] == "large_batch"
    timed = [(each["implementation"], each["workload"][:2]) for name, each in finished if name == "benchmark"]
    assert timed[:9] == [(name, ("wcl", n)) for name in ("triton", "dense", "compiled") for n in (32768, 4096, 256)]
    left_out = (tmp_path / "summary.md").read_text("utf-8").split("## Left out")[1].split("##")[0]
    assert "WCL's" not in left_out and "supcon (" in left_out and "siglip B=65536 D=768 bfloat16 compiled" in left_out


@pytest.mark.parametrize("hanging", ["accuracy", "benchmark"])
def test_tasks_that_hang_leave_time_for_the_later_stages(hanging, tmp_path, monkeypatch):
    passed, finished = qualified_in(450, tmp_path, monkeypatch, task_seconds=0.1, hanging=hanging)
    assert {"environment", "tile_trials"} <= {name for name, _ in finished} and passed == (hanging == "benchmark")


def test_more_seconds_lift_the_limit_of_every_stage(tmp_path, monkeypatch):
    passed, _ = qualified_in(40_000, tmp_path, monkeypatch, task_seconds=18)
    assert passed and "## Left out\n\nNothing." in (tmp_path / "summary.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["wcl", "clip"])
def test_the_baselines_form_for_the_compiler_is_the_same_loss(name):
    case = CASES[name]
    inputs = Workload(name, 12, 8).inputs()
    compiled = torch.compile(getattr(baselines, case.function), fullgraph=True, backend="aot_eager")
    found, expected = measure.outputs(lambda x: compiled(**x), inputs), measure.outputs(case, inputs)
    torch.testing.assert_close(found, expected)


def test_the_sweep_suggests_the_tuners_choice_and_fails_on_a_wrong_tile(monkeypatch):
    def trials():
        result = steps.tile_trials(Workload("nt-xent", 5, 128, "float16"), False, sweep=0, most=1, rounds=1)
        return [json.loads(json.dumps({"step": "tile_trials", "result": result}))]

    faster = tiles.TileConfig(16, 16, 0, 4, 2)
    monkeypatch.setattr(steps, "candidates", lambda arch, key: [faster])
    monkeypatch.setattr(tuner.GpuClock, "seconds", lambda _: 1 if faster in tiles.tuning.tiles.values() else 2)
    (chosen,) = summary.winners(trials()).values()
    assert list(chosen.values()) == [faster]
    monkeypatch.setattr(tuner, "compare", lambda call: mock.Mock(ok=False))
    with pytest.raises(AssertionError, match="a tile changes the result"):
        trials()


def test_the_cuda_only_helpers_against_pytorchs_signatures():
    names = ("Event", "Stream", "CUDAGraph", "graph", "stream", "current_stream")
    with mock.patch.multiple(torch.cuda, autospec=True, **dict.fromkeys(names, mock.DEFAULT)) as cuda:
        cuda["Event"].return_value.elapsed_time.return_value = 250.0
        clock = timing.DeviceClock(torch.device("cuda"))
        assert [clock(), clock()] == [0.25, 0.5]
        assert measure.captured(lambda: {"loss": torch.ones(())})() == {"loss": 1}
        cuda["CUDAGraph"].return_value.replay.assert_called_once()
