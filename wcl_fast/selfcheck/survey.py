"""Check each loss on this machine, and time it beside the dense formula in plain PyTorch."""

import argparse
import functools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import backends
from wcl_fast.selfcheck import timing
from wcl_fast.selfcheck.cases import LOSSES, Case, moved
from wcl_fast.selfcheck.judge import check
from wcl_fast.selfcheck.report import Report, markdown, surroundings

# Each is 8 past a power of two: the last tile is ragged, and the dense formula's rows stay aligned.
# With the largest, the kernels take the upper triangle.
BATCHES = (4104, 2056, 1032, 520, 264)
CPU_BATCH = 1032
DENSE_MATRICES = 4  # the most that a dense formula holds at once
CHECK_BYTES = 2**29  # for the check's float64 tiles, at the largest batch; fewer samples need less
TIMED_SECONDS = 0.2
HEADER = ("Loss", "D", "Back end", "Check", "Error / limit", "ms (MiB)", "Dense formula", "Speed-up")


class Run(NamedTuple):
    case: Case
    width: int
    dtype: torch.dtype
    name: str


def _runs(dtype: torch.dtype) -> list[Run]:
    runs = [Run(case, width, dtype, name) for name, case in LOSSES.items() for width in case.widths]
    if dtype != torch.float32:  # so that the "exact" kernels run too
        runs.insert(1, runs[0]._replace(dtype=torch.float32, name=f"{runs[0].name} in float32"))
    return runs


def _race(case: Case, inputs: Mapping[str, Tensor], device: torch.device) -> list[str]:
    """The cells for our cost, the dense formula's, and their ratio."""

    def cost(loss: Callable[[], Tensor]) -> tuple[float, str]:
        trained = [x for x in inputs.values() if x.requires_grad]
        seconds, peak = timing.cost(lambda: torch.autograd.grad(loss(), trained), device, TIMED_SECONDS)
        return seconds, f"{seconds * 1e3:.2f}" + ("" if peak is None else f" ({peak / timing.MIB:.0f})")

    seconds, ours = cost(functools.partial(case, inputs))
    if case.baseline is None:
        return [ours]
    try:
        dense_seconds, dense = cost(functools.partial(case.baseline, **{**case.options, **inputs}))
    except torch.OutOfMemoryError:
        return [ours, "out of memory"]
    return [ours, dense, f"{dense_seconds / seconds:.2f}×"]


def _row(run: Run, batch: int, device: torch.device) -> tuple[Report, list[str]]:
    case = run.case
    inputs = moved(case.make(batch, run.width, dtype=run.dtype) | case.learnt_scalars(), device)
    report = check(case, inputs)
    first, comparisons = report.calls[0], [each for call in report.calls for each in call.comparisons]
    worst = max(comparisons, key=lambda each: (not each.ok, each.error / each.limit), default=None)
    cells = [f"{first.backend}, {first.precision}", "ok" if report.ok else "FAILED"]
    cells.append(f"{worst.error:.0e} / {worst.limit:.0e}" if worst else "")
    return report, cells if case.is_form else cells + _race(case, inputs, device)


def batch_for(device: torch.device) -> int:
    """On a GPU, the largest at which the check and the dense formula each need at most half of the free memory."""
    if device.type != "cuda":
        return CPU_BATCH
    room = torch.cuda.mem_get_info(device)[0] / 2

    def needed(batch: int) -> float:
        return max(DENSE_MATRICES * 4 * (2 * batch) ** 2, CHECK_BYTES * min(1.0, batch / 1024) ** 2)

    return next((batch for batch in BATCHES if needed(batch) <= room), BATCHES[-1])


def _arguments(argv: Sequence[str] | None) -> tuple[torch.device, int]:
    parser = argparse.ArgumentParser(prog="python -m wcl_fast", description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    parser.add_argument("--batch", type=int, help="samples in a batch (default: a few thousand, or what fits)")
    args = parser.parse_args(argv)
    if args.batch is not None and args.batch < 4:
        parser.error(f"--batch must be at least 4, got {args.batch}")
    try:
        best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        device = torch.zeros(1, device=args.device or best).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"cannot use the device {args.device or best}: {str(error).splitlines()[0]}")
    return device, args.batch or batch_for(device)


def main(argv: Sequence[str] | None = None) -> int:
    """Progress goes to the standard error, and the report to the standard output. Returns 1 if a check fails."""
    device, batch = _arguments(argv)
    dtype = torch.bfloat16 if backends.resolve_backend("auto", device, False) == "triton" else torch.float32
    runs, rows, failures = _runs(dtype), [], []
    for number, run in enumerate(runs, 1):
        print(f"[{number}/{len(runs)}] {run.name}, D = {run.width} ... ", end="", file=sys.stderr, flush=True)
        try:
            report, cells = _row(run, batch, device)
            failures += [] if report.ok else ["\n\n".join(map(str, report.calls))]
        except Exception:  # a kernel that does not compile belongs in the report, and must not cost the other losses
            cells = ["", "FAILED"]
            failures.append(f"{run.name} could not run:\n{traceback.format_exc(limit=-3).rstrip()}")
        print(cells[1], file=sys.stderr, flush=True)
        rows.append([run.name, run.width, *cells, *[""] * (len(HEADER) - 2 - len(cells))])
    setting = (
        f"A forward and backward pass at B = {batch}, in {str(dtype).removeprefix('torch.')}.\n"
        "The error shown is the one nearest to its limit. The dense formula is not compiled.\n"
        "A loss's other forms, such as those with a mask or weights, are checked but not timed."
    )
    verdict = f"{len(failures)} of {len(rows)} checks FAILED." if failures else f"All {len(rows)} checks passed."
    print(file=sys.stderr, flush=True)
    print(surroundings([device]), setting, markdown(HEADER, rows), *failures, verdict, sep="\n\n")
    return int(bool(failures))
