"""Estimate a training step's time on an H100, by kernel: `python -m bench.estimate wcl`. It needs no GPU.

With no case, it prints the main calls beside their ceilings. These are a model's estimates, and not measurements.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from bench.offline.model.step import Parts, milliseconds
from bench.offline.ranks import last_of
from bench.retrieval import WITH_COMPOSED
from wcl_fast.selfcheck.report import markdown

CAVEAT = "These are estimates for an H100, from a model that is off by up to a quarter. Nothing ran on a GPU."
LINK_BYTES = 350e9  # that a rank is assumed to receive in a second, while it does nothing else


class Step(NamedTuple):
    """A forward and backward pass. CLIP and SigLIP learn their scale and bias, unless a temperature is given."""

    case: str
    width: int = 128
    temperature: float | None = None  # None for the loss's default
    learnt: bool = False  # the temperature is a tensor
    batch: int = 32768
    precision: str = "fast"
    workspace: int | None = None
    ranks: int = 1  # each with `batch` samples

    def __str__(self) -> str:
        t = f", t = {self.temperature}" if self.temperature else ""
        workspace = "" if self.workspace is None else f", workspace of {self.workspace / 2**20:g} MiB"
        return f"{self.case}, D = {self.width}{t}{', learnt t' if self.learnt else ''}{workspace}"

    def estimate(self) -> Parts:
        case = WITH_COMPOSED[self.case]
        dtype = torch.bfloat16 if self.precision == "fast" else torch.float32
        inputs = case.unwritten(self.batch, self.width, dtype=dtype)
        t = torch.tensor(self.temperature or 0.5, requires_grad=True) if self.learnt else self.temperature
        inputs |= {name: x for name, x in case.learnt_scalars().items() if t is None or name != case.scale}

        def run() -> None:
            options = {"backend": "triton", "precision": self.precision, "workspace": self.workspace}
            result = case(inputs, t, **options, gather_distributed=self.ranks > 1, even_batches=True)
            if result.requires_grad:
                result.backward()

        with last_of(self.ranks) as received:
            parts = milliseconds(run)
        return parts | {"traffic between ranks": 1e3 * sum(received) / LINK_BYTES} if received else parts


# In milliseconds. The audit fails if an estimate passes its ceiling.
CEILINGS = {
    Step("wcl"): 15.5,
    Step("nt-xent"): 5.4,
    Step("nt-xent", learnt=True): 7.6,
    Step("nt-xent-mask"): 5.7,
    Step("nt-xent-ids"): 6.3,
    Step("triplet-semi-hard"): 5.5,
    Step("triplet-semi-hard", 768): 21.5,
    Step("clip", 768): 13.6,
    Step("siglip", 768): 9.4,
    Step("clip", 768, workspace=2 * 2**30): 11.5,
    Step("info-nce", 768, temperature=0.02): 10.5,
    Step("info-nce", 768, temperature=0.02, learnt=True): 10.5,
    Step("info-nce-dot", 768): 10.8,
    Step("nt-xent", 768, temperature=0.02): 29.5,
    Step("gte", 768): 30.0,
}


def against_ceilings(steps: Sequence[Step]) -> list[str]:
    """Print the estimates of some of the main calls, and return a line for each that is over its ceiling."""
    totals = {step: sum(step.estimate().values()) for step in steps}
    rows = [[step, f"{total:.2f}", CEILINGS[step]] for step, total in totals.items()]
    print(CAVEAT, "", markdown(['B = 32,768, "fast"', "Estimate, ms", "Ceiling, ms"], rows), sep="\n")
    over = {step: total for step, total in totals.items() if total > CEILINGS[step]}
    return [
        f"{step}: an estimated {total:.2f} ms, over its ceiling of {CEILINGS[step]}" for step, total in over.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.estimate", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"of: {' '.join(WITH_COMPOSED)}")
    parser.add_argument("--batch", type=int, default=32768)
    parser.add_argument("--width", nargs="+", type=int, default=[128])
    parser.add_argument("--temperature", type=float, help="default: the loss's own")
    parser.add_argument("--learnt", action="store_true", help="pass the temperature as a tensor with a gradient")
    parser.add_argument("--precision", choices=("fast", "exact"), default="fast")
    parser.add_argument("--workspace", type=int, help="in bytes (default: the losses' own)")
    parser.add_argument("--ranks", type=int, default=1, help="each with a batch of that size")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in WITH_COMPOSED]:
        parser.error(f"the cases are {', '.join(WITH_COMPOSED)}; got {', '.join(unknown)}")
    if min(args.batch, args.ranks, *args.width) < 1:
        parser.error(
            f"--batch, --ranks and --width must be at least 1, got {args.batch}, {args.ranks} and {args.width}"
        )
    print(f"Triton {triton.__version__}.", end=" ")
    if not args.cases:
        against_ceilings(list(CEILINGS))
        return
    print(CAVEAT)
    for case in args.cases:
        for width in args.width:
            step = Step(
                case, width, args.temperature, args.learnt, args.batch, args.precision, args.workspace, args.ranks
            )
            parts = step.estimate()
            rows = [[name, f"{time:.2f}"] for name, time in (parts | {"the whole step": sum(parts.values())}).items()]
            print("", markdown([f"{step}, B = {step.batch}", "Estimate, ms"], rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
