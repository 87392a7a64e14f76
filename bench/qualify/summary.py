"""The GPU qualification's summary, and the tile table that its sweep suggests."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import tune
from bench.qualify.plan import Task
from bench.timing import report
from bench.timing.implementations import PEERS
from bench.timing.measure import MIB, Record, Workload
from wcl_fast.selfcheck.report import markdown
from wcl_fast.selfcheck.tuner import CHOSEN
from wcl_kernels import tiles
from wcl_kernels.tiles import TileConfig


def read(out: Path, name: str) -> list[Record]:
    path = out / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")] if path.exists() else []


def _results(records: Sequence[Record], step: str) -> list[Record]:
    return [record["result"] for record in records if record["step"] == step and "result" in record]


def _targets(results: Sequence[Record]) -> str:
    def figure(name: str, case: str, batch: int, field: str = "seconds") -> float:
        wanted = {"implementation": name, "case": case, "batch": batch, "dtype": "bfloat16"}
        wanted["passes"] = "forward+backward"
        return next((r[field] for r in results if wanted.items() <= r.items() and field in r), float("nan"))

    def lead(name: str, batch: int) -> float:
        return figure(name, "wcl", batch) / figure("triton", "wcl", batch)

    targets = [
        ("WCL, B = 256: lead over dense eager", "≥", 2, lead("dense", 256)),
        ("WCL, B = 4096: lead over torch.compile", "≥", 2, lead("compiled", 4096)),
        ("WCL, B = 32,768: ms", "≤", 12, 1e3 * figure("triton", "wcl", 32768)),
        ("WCL, B = 32,768: MiB", "≤", 256, figure("triton", "wcl", 32768, "peak_mib")),
        ("SigLIP, B = 65,536: ms", "≤", 40, 1e3 * figure("triton", "siglip", 65536)),
        ("SigLIP, B = 65,536: GB", "≤", 1, figure("triton", "siglip", 65536, "peak_mib") * MIB / 1e9),
    ]
    rows = []
    for name, sign, limit, value in targets:
        verdict = "met" if (value <= limit if sign == "≤" else value >= limit) else "missed"
        rows.append([name, f"{sign} {limit}", "not measured" if math.isnan(value) else f"{value:.3g}, {verdict}"])
    return markdown(["H100 target", "Limit", "Measured"], rows)


def winners(records: Sequence[Record]) -> dict[str, dict[str, TileConfig]]:
    found: dict[str, dict[str, TileConfig]] = {}
    for result in _results(records, "tile_trials"):
        for trial in (each for each in result["trials"] if each["outcome"] == CHOSEN):
            found.setdefault(f"sm_{result['arch']}", {})[trial["key"]] = TileConfig(*trial["tile"])
    return found


def _excused(record: Record) -> bool:
    """A baseline may not run. But our dense formulas must agree with us."""
    name = record["arguments"].get("implementation", "triton")
    return name in PEERS or (name != "triton" and not record["error"].startswith("AssertionError"))


def _left_out(tasks: Sequence[Task]) -> str:
    """How many tasks there were for each case or workload, and for which implementations."""

    def subject(step: str, arguments: Mapping[str, Any]) -> str:
        if "workload" not in arguments:
            return arguments.get("case", step)
        return f"{Workload(*arguments['workload'])} {arguments.get('implementation', '')}".strip()

    counts = Counter(subject(*task) for task in tasks)
    return ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counts.items())


def write(out: Path, notes: Sequence[str], tiny: bool, left_out: Mapping[str, Sequence[Task]]) -> list[str]:
    """Rewrite the summary and the table from the records so far. Returns the failures."""
    records = {name: read(out, name) for name in ("parity", "benchmarks", "sweep")}
    errors = [record for each in records.values() for record in each if "error" in record]
    excused = [record for record in errors if _excused(record)]
    failures, remarks = (
        [f"{r['step']} {r['arguments']}: {r['error']}" for r in errors if (r in excused) == wanted]
        for wanted in (False, True)
    )
    timings, better = _results(records["benchmarks"], "benchmark"), winners(records["sweep"])
    lines = ["# Qualification", ""]
    if tiny:
        lines += ["**A rehearsal at tiny sizes. Its times, and the tiles chosen by them, mean nothing.**", ""]
    lines += [f"- {name}: {value}" for r in _results(records["benchmarks"], "environment") for name, value in r.items()]
    lines += [f"- {note}" for note in notes]
    passed = sum("result" in record for record in records["parity"])
    lines += ["", f"Parity: {passed} of {len(records['parity'])} finished checks passed."]
    lines += ["", "## Failures", "", *(f"- {line}" for line in failures or ["None."])]
    omitted = [f"- {stage}: {_left_out(tasks)}" for stage, tasks in left_out.items() if tasks]
    lines += ["", "## Left out", "", *(["A larger `--seconds` runs these.", "", *omitted] if omitted else ["Nothing."])]
    lines += ["", "## Baselines that did not run", "", *(f"- {line}" for line in remarks or ["None."])]
    lines += ["", "## Benchmarks", "", report.ratio_table(timings), "", _targets(timings), "", "## Tiles", ""]
    lines += [f"- {key}: {list(tile)}" for each in better.values() for key, tile in each.items()] or ["No change."]
    (out / "summary.md").write_text("\n".join(lines) + "\n", "utf-8")
    table = tiles.read_table(tune.TABLE.read_text(), tune.TABLE.name)
    table |= {arch: tiles.table(int(arch[3:])) | changes for arch, changes in better.items()}
    tiles.write_table(out / "tiles.json", table)
    return failures


def plot(out: Path) -> None:
    report.plot(_results(read(out, "benchmarks"), "benchmark"), out / "benchmarks.png")
