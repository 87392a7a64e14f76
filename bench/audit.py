"""The compile audit: `python -m bench.audit`. It needs no GPU, and exits with 1 if any launch breaks a rule."""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from bench import estimate
from bench.offline import counts
from bench.offline.compiler import SHARED_KIB, TENSOR_MEMORY_COLUMNS, Launch, compiling
from bench.offline.hazards import hazards
from bench.offline.ranks import last_of
from bench.retrieval import WITH_COMPOSED
from wcl_fast.selfcheck.cases import CASES
from wcl_fast.selfcheck.report import markdown
from wcl_kernels import tiles

WIDTHS = (128, 256, 768)  # the widest of each class of tiles; beyond 256 the width is not compiled in
NARROW_CASES = ("wcl", "nt-xent", "info-nce", "clip")  # their sweeps cover the table's "narrow" keys
# "learnt" is a tensor. Its sweeps have the names and tiles of "low", but not always the same code.
TEMPERATURES = {"ordinary": 0.5, "low": 0.01, "learnt": 0.5}
# "small" keeps its cosines where it can. "large" takes the upper triangle, and has no room to keep any. "sharded" is
# one rank's part, with a loss for each anchor, and "crowded" is that with no room.
BATCHES = ("small", "large", "sharded", "crowded")
_COLUMNS = (
    "Target",
    "Kernel",
    "D",
    "Tile",
    "Registers",
    "Spills, B",
    "Shared, KiB",
    "Warnings",
    "Instructions",
    "MUFU",
)


class Findings(NamedTuple):
    kernels: list[dict[str, object]]
    problems: list[str]


class Scenario(NamedTuple):
    case: str
    width: int = 128
    precision: str = "fast"
    temperature: str = "ordinary"
    batch: str = "small"


def run(scenario: Scenario, device: str = "cpu") -> None:
    """One forward and backward pass through the public API, for a stand-in driver to record."""
    case, sharded = WITH_COMPOSED[scenario.case], scenario.batch in ("sharded", "crowded")
    dtype = torch.bfloat16 if scenario.precision == "fast" else torch.float32
    inputs = case.make(20, scenario.width, dtype=dtype, device=device)
    t = TEMPERATURES[scenario.temperature]
    temperature = torch.tensor(t, requires_grad=True) if scenario.temperature == "learnt" else t
    options: dict[str, Any] = {"backend": "triton", "precision": scenario.precision}
    options |= {"gather_distributed": sharded, "even_batches": True}
    if scenario.batch in ("large", "crowded"):
        options["workspace"] = 0
    if sharded and case.trained and case.name in CASES:
        options["reduction"] = "none"
    # A small batch stands in for the real one: sizes are run-time arguments, and only these limits select kernels.
    limits = tiles.tuned(fast_from=(0, 0), triangle_from=0 if scenario.batch == "large" else 2**30)
    with limits, last_of(2 if sharded else 1):
        result = case(inputs, temperature, **options)
        if result.requires_grad:
            result.sum().backward()


def launches_of(scenario: Scenario, arch: int) -> list[Launch]:
    with compiling(arch) as launches:
        run(scenario)
    return launches


def fits(launch: Launch) -> bool:
    report, shared_kib = launch.code.report, SHARED_KIB[launch.code.arch]
    return report.shared_bytes <= shared_kib * 1024 and report.tensor_columns <= TENSOR_MEMORY_COLUMNS


def faults(launch: Launch, precision: str) -> list[str]:
    found, report, arch = [], launch.code.report, launch.code.arch
    if not fits(launch):
        found.append(f"needs {report.shared_bytes} B of shared and {report.tensor_columns} columns of tensor memory")
    if launch.is_sweep and launch.depth and not report.tensor_cores:
        found.append("uses no tensor cores")
    # A kernel that is no sweep may have one, on the integer that elects its last block.
    if len(report.atomics) > (not launch.is_sweep) or any("f32" in each or "f16" in each for each in report.atomics):
        found.append("uses atomics")
    if report.spill_bytes and (precision == "fast" or arch == 90):
        found.append(f"spills {report.spill_bytes} B")
    if arch == 90 and report.tensor_cores:
        found += hazards(launch.code.listing)
    return found + list(report.warnings if precision == "fast" else ())


def tile_of(launch: Launch) -> str:
    if not launch.is_sweep:
        return ""
    given, pairs = launch.arguments, launch.arguments["VARIANT"].pairs
    depth = f"x{pairs.depth}" if pairs.streamed else ""
    return f"{given['BLOCK_M']}x{given['BLOCK_N']}{depth} w{given['num_warps']} s{given['num_stages']}"


def per_pair(launch: Launch) -> dict[str, float]:
    """A sweep's instructions, and those of them that go to the MUFU, for each pair of the whole matrix."""
    given = launch.arguments
    opcodes = counts.per_tile(launch.code.listing, given["width"] // given["VARIANT"].pairs.depth)
    visited = 0.5 if given.get("TRIANGLE") else 1
    share = visited * launch.grid[2] * 32 * given["num_warps"] / (given["BLOCK_M"] * given["BLOCK_N"])
    return {"instructions": opcodes.total() * share, "mufu": opcodes["MUFU"] * share}


def _record(launch: Launch, scenario: Scenario, counted: bool) -> dict[str, Any]:
    record = {"name": launch.name, "arch": launch.code.arch, "shape": tile_of(launch), "scenario": scenario._asdict()}
    figures = per_pair(launch) if counted and launch.is_sweep and launch.depth else {"instructions": 0.0, "mufu": 0.0}
    return record | dataclasses.asdict(launch.code.report) | figures


def _row(record: dict[str, Any]) -> list[object]:
    cells = [f"sm_{record['arch']}", record["name"], record["scenario"]["width"], record["shape"], record["registers"]]
    cells += [record["spill_bytes"], f"{record['shared_bytes'] / 1024:.0f}", len(record["warnings"])]
    return cells + ([f"{record['instructions']:.1f}", f"{record['mufu']:.2f}"] if record["instructions"] else ["", ""])


def audit(scenarios: Sequence[Scenario], arches: Sequence[int], counted: bool = True) -> Findings:
    """Print a table of each target's distinct kernels, then the main calls' estimates and the broken rules."""
    print(f"Triton {triton.__version__}. Instructions and MUFU are per pair.")
    records: list[dict[str, Any]] = []
    problems = []
    for arch in arches:
        seen = {}
        for scenario in scenarios:
            for launch in launches_of(scenario, arch):
                if (key := (launch.name, launch.code.digest)) not in seen:
                    seen[key] = _record(launch, scenario, counted)
                    where = f"sm_{arch} {launch.name} at D = {scenario.width}"
                    problems += [f"{where}: {fault}" for fault in faults(launch, scenario.precision)]
        print("", markdown(_COLUMNS, map(_row, seen.values())), sep="\n", flush=True)
        records += seen.values()

    asked = {(scenario.case, scenario.width, scenario.precision) for scenario in scenarios}
    steps = [step for step in estimate.CEILINGS if (step.case, step.width, step.precision) in asked]
    if counted and steps and 90 in arches:
        print()
        problems += estimate.against_ceilings(steps)
    print("", f"{len(records)} kernels, {len(problems)} problems", *problems, sep="\n")
    return Findings(records, problems)


def add_axes(parser: argparse.ArgumentParser) -> None:
    """The options that narrow the targets and the scenarios."""
    axes: dict[str, Sequence[object]] = {
        "arch": list(SHARED_KIB),
        "case": list(WITH_COMPOSED),
        "precision": ("fast", "exact"),
        "temperature": list(TEMPERATURES),
        "batch": BATCHES,
    }
    for name, values in axes.items():
        parser.add_argument(f"--{name}", nargs="+", type=type(values[0]), choices=values, default=values)
    parser.add_argument("--width", nargs="+", type=int, help=f"default: {WIDTHS}, and 64 for a few cases")


def scenarios_of(args: argparse.Namespace) -> list[Scenario]:
    product = itertools.product(args.case, args.width or WIDTHS, args.precision, args.temperature, args.batch)
    scenarios = [Scenario(*each) for each in product]
    narrow = [Scenario(case, tiles.NARROW_WIDTH, batch="large") for case in NARROW_CASES]
    return scenarios + [each for each in narrow if not args.width and each._replace(width=128) in scenarios]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.audit", description=__doc__)
    add_axes(parser)
    parser.add_argument("--json", type=Path, help="also write every kernel's record here")
    parser.add_argument("--no-counts", action="store_true", help="skip the instruction counts and the estimates")
    args = parser.parse_args(argv)
    found = audit(scenarios_of(args), args.arch, not args.no_counts)
    if args.json:
        args.json.write_text(json.dumps(found._asdict(), indent=1))
    return int(bool(found.problems))


if __name__ == "__main__":
    sys.exit(main())
