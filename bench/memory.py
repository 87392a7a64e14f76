"""How much a forward and backward pass adds to a Linux process's memory on the CPU: `python -m bench.memory`."""

import argparse
import multiprocessing
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.timing import measure
from wcl_fast.selfcheck.cases import LOSSES
from wcl_fast.selfcheck.report import markdown


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def added_mib(losses: Sequence[str], batch: int, width: int) -> tuple[float, float]:
    """Peaks of tensor and of resident memory while the losses are summed and differentiated, beyond the inputs."""

    def step(inputs: Sequence[dict[str, torch.Tensor]]) -> None:
        total = torch.stack([LOSSES[name](x) for name, x in zip(losses, inputs, strict=True)]).sum()
        torch.autograd.grad(total, [x for each in inputs for x in each.values() if x.requires_grad])

    step([LOSSES[name].make(8, width) for name in losses])
    inputs = [LOSSES[name].make(batch, width) for name in losses]
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _status_mib("VmRSS")
    step(inputs)
    resident = _status_mib("VmHWM") - before
    return measure.peak_bytes(lambda: step(inputs)) / measure.MIB, resident


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("losses", nargs="*", default=["wcl+bias", "info-nce", "clip", "siglip", "supcon"])
    parser.add_argument("--batches", nargs="+", type=int, default=[4096, 8192, 16384])
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args(argv)
    if unknown := {name for losses in args.losses for name in losses.split("+")} - set(LOSSES):
        parser.error(f"losses are {', '.join(LOSSES)}, or several joined by +; got {', '.join(unknown)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the workers
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for losses in args.losses:
            figures = (pool.apply(added_mib, (losses.split("+"), batch, args.width)) for batch in args.batches)
            rows.append([losses, *(f"{tensors:.0f} ({resident:.0f})" for tensors, resident in figures)])
    print(markdown(["MiB of tensors (resident)", *(f"B = {batch}" for batch in args.batches)], rows))


if __name__ == "__main__":
    main()
