"""A target for Nsight: `python -m bench.profile` runs a loss under NVTX ranges, after a warm-up."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Sequence

import torch

from bench.timing import measure
from wcl_fast.profiling import enable_nvtx, nvtx_range
from wcl_fast.selfcheck.cases import LOSSES


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu = measure.DEVICE == "cuda"
    parser = argparse.ArgumentParser(prog="python -m bench.profile", description=__doc__)
    parser.add_argument("--loss", choices=list(LOSSES), default="wcl")
    parser.add_argument("--batch", type=int, default=16384 if on_gpu else 512)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--temperature", type=float, help="default: the loss's own")
    parser.add_argument("--backend", choices=("auto", "triton", "torch", "reference"), default="auto")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args(argv)

    workload = measure.Workload(args.loss, args.batch, args.width, args.dtype)
    inputs = workload.inputs()
    if args.temperature and "logit_scale" in inputs:
        inputs["logit_scale"].detach().fill_(1 / args.temperature)

    def step() -> torch.Tensor:
        with nvtx_range("forward"):
            loss = LOSSES[args.loss](inputs, args.temperature, backend=args.backend)
        # A range belongs to a thread, and autograd would otherwise launch from one of its own.
        with nvtx_range("backward"), torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(loss, [x for x in inputs.values() if x.requires_grad])
        return loss

    loss = step()  # compiles the kernels
    ranges = importlib.util.find_spec("nvtx") is not None
    if not ranges:
        print("The nvtx package is missing, so the kernels will appear without ranges.", file=sys.stderr)
    enable_nvtx(ranges)
    with torch.cuda.profiler.profile() if on_gpu else contextlib.nullcontext():
        for _ in range(args.steps):
            with nvtx_range("step"):
                loss = step()
        print(f"{workload} on {measure.DEVICE}: {args.steps} steps, loss {loss.item():.6f}")
    enable_nvtx(False)


if __name__ == "__main__":
    main()
