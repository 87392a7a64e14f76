"""Cross-entropy of a few anchors against many candidates, beside `F.cross_entropy`: `python -m bench.candidates`.

It times a forward and backward pass on this machine, or with `--estimate` models one on an H100.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import wcl_fast
from bench.estimate import CAVEAT
from bench.offline.model.chip import H100
from bench.offline.model.step import milliseconds
from wcl_fast.selfcheck import baselines, timing
from wcl_fast.selfcheck.report import markdown, surroundings

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
# The compiled dense formula writes its logits, reads them in each pass, writes their gradient, and reads that twice.
DENSE_PRODUCTS, DENSE_BYTES_PER_PAIR = 3, 6 * 2


def _pytorchs(anchors: Tensor, candidates: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy((F.normalize(anchors) / 0.07) @ F.normalize(candidates).T, target)


def _step(loss: Loss, inputs: Sequence[Tensor]) -> Callable[[], object]:
    return lambda: torch.autograd.grad(loss(*inputs), inputs[:2])


def _measure(inputs: Sequence[Tensor]) -> None:
    device, losses = inputs[0].device, {"Ours": wcl_fast.cross_entropy_loss, "F.cross_entropy": _pytorchs}
    steps = {
        name: _step(loss, inputs) for name, loss in (losses | {"Tuned dense": baselines.cross_entropy_loss}).items()
    }
    seconds = {name: statistics.median(timing.time_rounds(step, device, 5.0)) for name, step in steps.items()}
    mib = {name: timing.peak_bytes(step, device) / timing.MIB for name, step in steps.items()}
    rows = [
        [name, f"{1e3 * time:.1f}", f"{time / seconds['Ours']:.2f}", f"{mib[name]:.0f}"]
        for name, time in seconds.items()
    ]
    print(surroundings([device]), markdown(["Implementation", "ms", "Time / ours", "Peak MiB"], rows), sep="\n\n")


def _estimate(inputs: Sequence[Tensor]) -> None:
    parts = milliseconds(_step(lambda *given: wcl_fast.cross_entropy_loss(*given, backend="triton"), inputs))
    pairs, width = len(inputs[0]) * len(inputs[1]), inputs[0].shape[1]
    dense = max(
        DENSE_PRODUCTS * 2 * pairs * width / H100.cublas_flops, DENSE_BYTES_PER_PAIR * pairs / H100.memory_bytes
    )
    totals = {"the whole step": sum(parts.values()), "the dense formula's roofline": 1e3 * dense}
    rows = [[name, f"{time:.2f}"] for name, time in (parts | totals).items()]
    print(CAVEAT, markdown(["Part", "Estimate, ms"], rows), sep="\n\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.candidates", description=__doc__)
    parser.add_argument("--anchors", type=int, default=1024)
    parser.add_argument("--candidates", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--estimate", action="store_true", help="estimate the time on an H100, which needs no GPU")
    args = parser.parse_args(argv)
    if min(args.anchors, args.candidates, args.width) < 1:
        parser.error("--anchors, --candidates and --width must be at least 1")
    device = "cuda" if torch.cuda.is_available() and not args.estimate else "cpu"
    dtype = torch.bfloat16 if args.estimate or device == "cuda" else torch.float32
    torch.manual_seed(0)
    sizes = (args.anchors, args.candidates)
    inputs = [torch.randn(rows, args.width, dtype=dtype, device=device, requires_grad=True) for rows in sizes]
    inputs.append(torch.randint(args.candidates, (args.anchors,), device=device))
    print(f"{args.anchors} anchors, {args.candidates} candidates, D = {args.width}, {dtype}.\n")
    (_estimate if args.estimate else _measure)(inputs)


if __name__ == "__main__":
    main()
