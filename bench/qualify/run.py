"""Qualify the kernels on a GPU within eight minutes, or `--seconds`: `python -m bench.qualify --out DIR`.

Tasks run in worker processes and append their records as they finish. A worker that crashes, or
whose CUDA context is spoilt, is replaced, so a failing task costs no other. One that hangs is
killed when its stage's time is up.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.qualify import plan, summary
from bench.qualify.plan import Stage, Task

ROOT = Path(__file__).parents[2]


def _append(path: str, task: Task, **outcome: object) -> None:
    with open(path, "a") as file:
        file.write(json.dumps({"step": task[0], "arguments": task[1], **outcome}) + "\n")


def work(order: Path) -> None:
    """A worker: run the tasks that `order` lists, and leave in it those not yet finished."""
    from bench.offline import interpreter
    from bench.qualify import steps

    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.set_up()
    records, tasks = json.loads(order.read_text())
    while tasks:
        task, failed = tasks.pop(0), False
        try:
            _append(records, task, result=getattr(steps, task[0])(**task[1]))
        except Exception as error:
            traceback.print_exc()
            _append(records, task, error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
            failed = "CUDA" in str(error) or task[0] == "graph_capture"
        order.with_suffix(".new").write_text(json.dumps([records, tasks]))
        order.with_suffix(".new").replace(order)
        if failed:
            return


def run_group(tasks: list[Task], records: str, log: Path, deadline: float) -> list[Task]:
    """Run tasks in order, in as many workers as it takes. Returns those that the deadline cut off."""
    roots = [str(ROOT / name) for name in ("", "kernels", "train")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*roots, os.environ.get("PYTHONPATH", "")])}
    with tempfile.TemporaryDirectory() as folder, log.open("a") as output:
        order = Path(folder, "order.json")
        while tasks and time.monotonic() < deadline:
            order.write_text(json.dumps([records, tasks]))
            command = [sys.executable, "-m", "bench.qualify", "--work", str(order)]
            worker = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
            status = None
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = worker.wait(deadline - time.monotonic())
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)  # with any compiler that it started
                worker.wait()
            tasks = json.loads(order.read_text())[1]
            if status and tasks:
                _append(records, tasks.pop(0), error=f"the worker died with status {status}; see {log.name}")
    return tasks


def _workers() -> int:
    """A container may have fewer cores than its machine."""
    return min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def run(stages: Sequence[Stage], out: Path, seconds: float, tiny: bool) -> bool:
    """Returns whether every check passed, and parity was checked in full."""
    end, notes = time.monotonic() + seconds, []
    left_out = {stage.name: [task for group in stage.groups for task in group] for stage in stages if stage.file}
    for stage in stages:
        start = time.monotonic()
        records = str(out / f"{stage.file}.jsonl") if stage.file else os.devnull
        deadline = start + stage.share * (end - start)
        with concurrent.futures.ThreadPoolExecutor(_workers() if stage.parallel else 1) as pool:
            runs = [pool.submit(run_group, group, records, out / "log.txt", deadline) for group in stage.groups]
            unfinished = [task for each in runs for task in each.result()]
        if stage.file:
            left_out[stage.name] = unfinished
        notes.append(
            f"{stage.name}: {time.monotonic() - start:.0f} s, {len(unfinished)} tasks cut off by the time limit"
        )
        failures = summary.write(out, notes, tiny, left_out)
        print(f"{notes[-1]}, {len(failures)} failures so far", flush=True)
    complete = not any(left_out[stage.name] for stage in stages if stage.file == "parity")
    print((out / "summary.md").read_text("utf-8"))
    summary.plot(out)
    return complete and not failures


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.qualify", description=__doc__)
    parser.add_argument("--out", type=Path, help="a new or empty folder for the results")
    parser.add_argument(
        "--seconds", type=float, default=450, help="the time for the whole run; each stage's limit follows it"
    )
    parser.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes, in the interpreter if need be")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.work:
        work(args.work)
        return 0
    if args.out is None:
        parser.error("--out is required")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"--out must be a new or empty folder, and {args.out} is not")
    if not args.tiny and (not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("this needs a CUDA GPU and TRITON_INTERPRET unset; --tiny rehearses it without one")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    args.out.mkdir(parents=True, exist_ok=True)
    return int(not run(plan.stages(args.tiny), args.out.resolve(), args.seconds, args.tiny))
