"""The compile audit: `python -m bench.audit`. It needs no GPU, and exits with 1 if any launch breaks a rule."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import triton

from bench.cases import CASES
from bench.offline.compiler import CHIPS, Kernel, Launch, compiling
from bench.tables import markdown
from wcl_kernels import tiles

WIDTHS = (128, 256, 768)  # the widest of each class of tiles; beyond 256 the width is not compiled in
# "learnt" is a tensor. Its sweeps have the names and tiles of "low", but not always the same code.
TEMPERATURES = {"ordinary": 0.5, "low": 0.01, "learnt": 0.5}
# "large" is the launch of a batch that takes the upper triangle. "sharded" is one rank's rectangle.
BATCHES = ("small", "large", "sharded")
_KERNEL_COLUMNS = ("Target", "Kernel", "D", "Tile", "Registers", "Spills, B", "Shared, KiB", "Warnings")
_PER_PAIR_COLUMNS = ("Instructions", "MUFU", "Floor")


class Budget(NamedTuple):
    instructions: float
    mufu: float


WCL_BUDGET = Budget(42.0, 7.5)  # per pair: sm_90, D = 128, fast, t = 0.5


class Findings(NamedTuple):
    kernels: list[dict[str, object]]
    problems: list[str]


class Scenario(NamedTuple):
    case: str
    width: int = 128
    precision: str = "fast"
    temperature: str = "ordinary"
    batch: str = "small"


@contextlib.contextmanager
def _second_of_two_ranks() -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def launches_of(scenario: Scenario, arch: int, counts: bool = True) -> list[Launch]:
    """The launches of one forward and backward pass through the public API."""
    case, sharded = CASES[scenario.case], scenario.batch == "sharded"
    inputs = case.make(20, scenario.width, dtype=torch.bfloat16 if scenario.precision == "fast" else torch.float32)
    t = TEMPERATURES[scenario.temperature]
    with contextlib.ExitStack() as stack:
        launches = stack.enter_context(compiling(arch, counts))
        # A small batch stands in for the real one: sizes are run-time arguments, and only these limits select kernels.
        stack.enter_context(tiles.tuned(fast_from=(0, 0), triangle_from=0 if scenario.batch == "large" else 2**30))
        if sharded:
            stack.enter_context(_second_of_two_ranks())
        temperature = torch.tensor(t, requires_grad=True) if scenario.temperature == "learnt" else t
        options = {"backend": "triton", "precision": scenario.precision, "gather_distributed": sharded}
        result = case(inputs, temperature, **options)
        if result.requires_grad:
            result.backward()
    return launches


def faults(kernel: Kernel, precision: str) -> list[str]:
    found = []
    if not kernel.fits:
        found.append(f"needs {kernel.shared_bytes} B of shared and {kernel.tensor_columns} columns of tensor memory")
    if kernel.shape and not kernel.tensor_cores:
        found.append("uses no tensor cores")
    if kernel.atomics:
        found.append("uses atomics")
    if kernel.spill_bytes and (precision == "fast" or kernel.arch == 90):
        found.append(f"spills {kernel.spill_bytes} B")
    return found + list(kernel.warnings if precision == "fast" else ())


def per_pair(launches: Sequence[Launch]) -> tuple[float, float, float]:
    """Instructions, MUFU and the estimated floor over launches that each cover the whole matrix."""
    kernels = [launch.kernel for launch in launches]
    return sum(k.instructions for k in kernels), sum(k.mufu for k in kernels), sum(k.floor for k in kernels)


def _row(kernel: Kernel, width: int) -> list[object]:
    cells = [f"sm_{kernel.arch}", kernel.name, width, kernel.shape, kernel.registers, kernel.spill_bytes]
    cells += [f"{kernel.shared_bytes / 1024:.0f}", len(kernel.warnings)]
    figures = [f"{kernel.instructions:.1f}", f"{kernel.mufu:.2f}", f"{kernel.floor:.3f}"]
    return cells + (figures if kernel.instructions else [""] * 3)


def audit(scenarios: Sequence[Scenario], arches: Sequence[int], counts: bool = True) -> Findings:
    """Print a table of each target's distinct kernels, then the cases' totals and the broken rules."""
    print(f"Triton {triton.__version__}. Figures are per pair; the floor, in multiprocessor clocks, is an estimate.")
    records: dict[str, dict[str, object]] = {}
    problems, totals = [], []
    for arch in arches:
        rows = []
        for scenario in scenarios:
            launches = launches_of(scenario, arch, counts)
            for key, kernel in launches:
                if key not in records:
                    records[key] = dataclasses.asdict(kernel) | {"floor": kernel.floor, "scenario": scenario._asdict()}
                    rows.append(_row(kernel, scenario.width))
                    where = f"sm_{arch} {kernel.name} at D = {scenario.width}"
                    problems += [f"{where}: {fault}" for fault in faults(kernel, scenario.precision)]
            whole = scenario.batch != "sharded" and scenario.case != "info-nce-queue"  # whose launches cover parts
            if counts and whole and scenario._replace(batch="small") == Scenario(scenario.case):
                instructions, mufu, floor = per_pair(launches)
                figures = [f"{instructions:.1f}", f"{mufu:.2f}", f"{floor:.3f}"]
                totals.append([f"sm_{arch}", scenario.case, scenario.batch, *figures])
                over = instructions > WCL_BUDGET.instructions or round(mufu, 2) > WCL_BUDGET.mufu
                if (arch, scenario.case) == (90, "wcl") and over:
                    problems.append(f"WCL in a {scenario.batch} batch takes {figures[:2]}, over {WCL_BUDGET}")
        print("", markdown([*_KERNEL_COLUMNS, *_PER_PAIR_COLUMNS], rows), sep="\n", flush=True)
    if totals:
        print('\nOver all passes, at D = 128 in "fast" precision and t = 0.5:\n')
        print(markdown(["Target", "Case", "Batch", *_PER_PAIR_COLUMNS], totals))
    print("", f"{len(records)} kernels, {len(problems)} problems", *problems, sep="\n")
    return Findings(list(records.values()), problems)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.audit", description=__doc__)
    axes: dict[str, Sequence[object]] = {
        "arch": list(CHIPS),
        "case": list(CASES),
        "precision": ("fast", "exact"),
        "temperature": list(TEMPERATURES),
        "batch": BATCHES,
    }
    for name, values in axes.items():
        parser.add_argument(f"--{name}", nargs="+", type=type(values[0]), choices=values, default=values)
    parser.add_argument("--width", nargs="+", type=int, default=WIDTHS, help=f"default: {WIDTHS}")
    parser.add_argument("--json", type=Path, help="also write every kernel's record here")
    parser.add_argument("--no-counts", action="store_true", help="skip the disassembly and its figures, to save time")
    args = parser.parse_args(argv)
    product = itertools.product(args.case, args.width, args.precision, args.temperature, args.batch)
    found = audit([Scenario(*each) for each in product], args.arch, not args.no_counts)
    if args.json:
        args.json.write_text(json.dumps(found._asdict(), indent=1))
    return int(bool(found.problems))


if __name__ == "__main__":
    sys.exit(main())
