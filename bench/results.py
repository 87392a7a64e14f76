"""`python -m bench.results` draws docs/results.md, the plot and the README's figures from one set of records.

With `--measure` it first makes new records, which takes about a quarter of an hour on an idle machine.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from bench import steps
from bench.timing import measure, report
from bench.timing.measure import DEVICE, Record, Workload
from wcl_fast.selfcheck.report import device_name

ROOT = Path(__file__).parents[1]
RECORDS, PLOT = ROOT / "docs/results.json", ROOT / "docs/figures/wcl.png"
LOSSES = ("wcl", "nt-xent", "clip", "siglip", "cross-entropy", "distillation")
BATCHES, TURNS = (256, 1024, 4096), 15
OURS = "triton" if DEVICE == "cuda" else "torch"
# Under each heading, the commands whose output is recorded as it is.
COMMANDS = {
    "Many candidates": ["bench.candidates"],
    "Matrix products": ["bench.work"],
    "Launches and host time": ["bench.launches"],
    "Estimates for an H100": ["bench.estimate", "bench.candidates --estimate --anchors 4096 --candidates 1000000"],
}
REMARKS = {
    "Matrix products": "These are counts, and nothing ran on a GPU.",
    "Estimates for an H100": "The compile audit fails if an estimate exceeds its ceiling.",
}


def _output(command: str) -> str:
    arguments = [sys.executable, "-m", *shlex.split(command)]
    return subprocess.run(arguments, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _in_turns(workload: Workload) -> list[Record]:
    """Each implementation is checked and weighed alone, and then all are timed in turns."""
    contenders: list[Callable[[], object]] = []

    def enter(step: Callable[[], object]) -> list[float]:
        contenders.append(step)
        return [measure.time_once(step)]

    records = [measure.benchmark(name, workload, "forward+backward", enter) for name in (OURS, "dense", "compiled")]
    by_record = zip(records, measure.time_in_turns(contenders, TURNS), strict=True)
    return [record | measure.timings(times, workload) for record, times in by_record]


def measured() -> Record:
    workloads = [Workload(loss, batch) for loss in LOSSES for batch in BATCHES]
    return {
        "environment": measure.environment() | {"device": device_name(torch.device(DEVICE))},
        "steps": [steps.compare(workload) for workload in steps.WORKLOADS],
        "losses": [record for workload in workloads for record in _in_turns(workload)],
        "outputs": {command: _output(command) for commands in COMMANDS.values() for command in commands},
    }


def _headline(records: Record) -> str:
    ours, dense, compiled = [x for x in records["losses"] if (x["case"], x["batch"]) == ("wcl", BATCHES[-1])]
    over_dense, over_compiled = (each["seconds"] / ours["seconds"] for each in (dense, compiled))
    return (
        f"On one {records['environment']['device']}, WCL at a batch size of {ours['batch']} is "
        f"**{over_dense:.1f}× as fast** as the best dense formula\nthat we can write, and "
        f"{over_compiled:.1f}× as fast as its `torch.compile` form. These ratios vary with the CPU.\nThe loss needs "
        f"**{ours['peak_mib']:.0f} MiB**, where those two need {dense['peak_mib']:.0f} and {compiled['peak_mib']:.0f}."
    )


def _results_page(records: Record) -> str:
    machine = "{device}, with Python {python}, PyTorch {torch} and Triton {triton}".format(**records["environment"])
    parts = [
        "# Results",
        "These figures come from one run of `python -m bench.results --measure`, which writes this page "
        "from [its records](results.json). [Performance](performance.md) has the methods.",
        f"The machine: {machine}.",
        "## Whole training steps\n\n`python -m bench.steps`",
        steps.table(records["steps"]),
        f"## The losses alone\n\nThese are the steps of `pytest bench/`. They took turns, {TURNS} times each.",
        report.ratio_table(records["losses"]),
    ]
    for heading, commands in COMMANDS.items():
        parts.append(f"## {heading}\n\n{REMARKS.get(heading, '')}".strip())
        parts += [f"`python -m {command}`\n\n{records['outputs'][command]}" for command in commands]
    return "\n\n".join(parts) + "\n"


def pages(records: Record) -> dict[Path, str]:
    """The README has a pair of comments around each part that is drawn."""
    readme = (ROOT / "README.md").read_text("utf-8")
    for name, text in {"headline": _headline(records), "steps": steps.table(records["steps"])}.items():
        before, _, after = re.split(f"<!-- /?{name} -->", readme)
        readme = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    return {ROOT / "README.md": readme, ROOT / "docs/results.md": _results_page(records)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.results", description=__doc__)
    parser.add_argument("--measure", action="store_true", help="replace the records first")
    if parser.parse_args(argv).measure:
        RECORDS.write_text(json.dumps(measured(), indent=1), "utf-8")
    records = json.loads(RECORDS.read_text("utf-8"))
    for path, text in pages(records).items():
        path.write_text(text, "utf-8")
    report.plot([each for each in records["losses"] if each["case"] == "wcl"], PLOT)


if __name__ == "__main__":
    main()
