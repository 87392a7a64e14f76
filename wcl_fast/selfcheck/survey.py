"""Check each loss on this machine, and time it beside the dense formula in plain PyTorch."""

import argparse
import functools
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_fast._call import backends
from wcl_fast.losses import bias_amplifying, mined, softmax, supervised, towers
from wcl_fast.selfcheck import baselines, timing
from wcl_fast.selfcheck.checking import check
from wcl_fast.selfcheck.report import CallReport, markdown, surroundings

WIDTH = 128
# Each is 8 past a power of two: the last tile is ragged, and the dense formula's rows stay aligned.
# With the largest, the kernels take the upper triangle.
BATCHES = (4104, 2056, 1032, 520, 264)
CPU_BATCH = 2056
DENSE_MATRICES = 4  # the most that a dense formula holds at once
CHECK_BYTES = 2**29  # for the check's float64 tiles, at the largest batch; fewer samples need less
TIMED_SECONDS = 0.4


class Entry(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    inputs: tuple[str, ...] = ("z1", "z2")
    options: dict[str, Any] | None = None
    float32: bool = False  # even where the others take bfloat16, so that the "exact" kernels run too


ENTRIES = (
    Entry("WCL", softmax.wcl_loss, ("z1", "z2", "b1", "b2")),
    Entry("WCL in float32", softmax.wcl_loss, ("z1", "z2", "b1", "b2"), float32=True),
    Entry("Bias-amplifying", bias_amplifying.bias_amplifying_loss),
    Entry("NT-Xent", softmax.nt_xent_loss),
    Entry("DCL", softmax.debiased_loss),
    Entry("HCL", softmax.hard_negative_loss),
    Entry("NT-Logistic", mined.nt_logistic_loss),
    Entry("Triplet", mined.margin_triplet_loss),
    Entry("Triplet, semi-hard", mined.margin_triplet_loss, options={"mining": "semi_hard"}),
    Entry("InfoNCE", towers.info_nce_loss),
    Entry("CLIP", towers.clip_loss, ("z1", "z2", "scale")),
    Entry("SigLIP", towers.siglip_loss, ("z1", "z2", "scale", "bias")),
    Entry("SupCon", supervised.supcon_loss, ("z1", "labels")),
)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int | None  # None on a device that cannot tell

    def __str__(self) -> str:
        memory = "" if self.peak_bytes is None else f" ({self.peak_bytes / timing.MIB:.0f})"
        return f"{self.seconds * 1e3:.2f}{memory}"


def _inputs(entry: Entry, batch: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Two noisy views of each sample, from each of two encoders."""
    generator = torch.Generator().manual_seed(0)
    samples, noise = (torch.randn(2, views, batch, WIDTH, generator=generator) for views in (1, 2))
    embeddings = (samples + 2 * noise).flatten(0, 1).to(device, torch.float32 if entry.float32 else dtype)
    made = dict(zip(("z1", "z2", "b1", "b2"), embeddings, strict=True))
    made |= {"scale": torch.tensor(10.0, device=device), "bias": torch.tensor(-10.0, device=device)}
    made["labels"] = torch.randint(max(2, batch // 4), (batch,), generator=generator).to(device)
    return [made[name].clone().requires_grad_(name not in ("b1", "b2", "labels")) for name in entry.inputs]


def _cost(loss: Callable[..., Tensor], inputs: list[Tensor]) -> Cost:
    def step() -> None:
        torch.autograd.grad(loss(*inputs), [x for x in inputs if x.requires_grad])

    device = inputs[0].device
    seconds = statistics.median(timing.time_rounds(step, device, TIMED_SECONDS))
    return Cost(seconds, timing.peak_bytes(step, device) if device.type in ("cpu", "cuda") else None)


def _row(entry: Entry, inputs: list[Tensor]) -> tuple[CallReport, list[str]]:
    ours = functools.partial(entry.function, **entry.options or {})
    (report,) = check(ours, *inputs).calls
    cells = [f"{report.backend}, {report.precision}", "ok" if report.ok else "FAILED"]
    worst = max(report.comparisons, key=lambda each: (not each.ok, each.error / each.limit), default=None)
    cells.append(f"{worst.error:.0e} / {worst.limit:.0e}" if worst else "")
    cost = _cost(ours, inputs)
    try:
        dense = _cost(functools.partial(getattr(baselines, entry.function.__name__), **entry.options or {}), inputs)
    except torch.OutOfMemoryError:
        return report, [*cells, str(cost), "out of memory", ""]
    return report, [*cells, str(cost), str(dense), f"{dense.seconds / cost.seconds:.2f}×"]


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
    entries = [entry for entry in ENTRIES if not (entry.float32 and dtype == torch.float32)]
    header = ["Loss", "Back end", "Check", "Error / limit", "ms (MiB)", "Dense formula", "Speed-up"]
    rows, failures = [], []
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.name} ... ", end="", file=sys.stderr, flush=True)
        try:
            report, cells = _row(entry, _inputs(entry, batch, dtype, device))
            failures += [] if report.ok else [str(report)]
        except Exception:  # a kernel that does not compile belongs in the report, and must not cost the other losses
            cells = ["", "FAILED", "", "", "", ""]
            failures.append(f"{entry.name} could not run:\n{traceback.format_exc(limit=-3).rstrip()}")
        print(cells[1], file=sys.stderr, flush=True)
        rows.append([entry.name, *cells])
    setting = (
        f"A forward and backward pass at B = {batch} and D = {WIDTH}, in {str(dtype).removeprefix('torch.')}.\n"
        "The error shown is the one nearest to its limit. The dense formula is not compiled."
    )
    verdict = f"{len(failures)} of {len(rows)} checks FAILED." if failures else f"All {len(rows)} checks passed."
    print(file=sys.stderr, flush=True)
    print(surroundings([device]), setting, markdown(header, rows), *failures, verdict, sep="\n\n")
    return int(bool(failures))
