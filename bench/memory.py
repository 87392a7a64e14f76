"""How much a forward and backward pass adds to the process's resident memory on Linux: `python -m bench.memory`."""

import argparse
import multiprocessing
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.cases import CASES


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def added_mib(losses: Sequence[str], batch: int, width: int) -> float:
    """The peak while the losses are summed and differentiated, over what the inputs and PyTorch already took."""

    def step(inputs: Sequence[dict[str, torch.Tensor]]) -> None:
        torch.stack([CASES[name](x) for name, x in zip(losses, inputs, strict=True)]).sum().backward()

    step([CASES[name].make(8, width) for name in losses])
    inputs = [CASES[name].make(batch, width) for name in losses]
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _status_mib("VmRSS")
    step(inputs)
    return _status_mib("VmHWM") - before


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("losses", nargs="*", default=["wcl+bias", "info-nce", "clip", "siglip", "supcon"])
    parser.add_argument("--batches", nargs="+", type=int, default=[4096, 8192, 16384])
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args(argv)
    if unknown := {name for losses in args.losses for name in losses.split("+")} - set(CASES):
        parser.error(f"losses are {', '.join(CASES)}, or several joined by +; got {', '.join(unknown)}")
    print("| Loss, MiB |", *(f"B = {batch} |" for batch in args.batches))
    print("|---" * (1 + len(args.batches)) + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for losses in args.losses:
            figures = (pool.apply(added_mib, (losses.split("+"), batch, args.width)) for batch in args.batches)
            print(f"| {losses} |", *(f"{figure:.0f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
