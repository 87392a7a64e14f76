"""Estimate a training step's time on an H100, by kernel: `python -m bench.estimate wcl`. It needs no GPU.

With no case, it prints the main calls beside their ceilings. These are a model's estimates, and not measurements.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from bench.cases import CASES
from bench.offline.model.step import Parts, milliseconds
from wcl_fast.selfcheck.report import markdown

CAVEAT = "These are estimates for an H100, from a model that is off by up to a quarter. Nothing ran on a GPU."


class Step(NamedTuple):
    """A forward and backward pass. CLIP and SigLIP learn their scale and bias, unless a temperature is given."""

    case: str
    width: int = 128
    temperature: float | None = None  # None for the loss's default
    learnt: bool = False  # the temperature is a tensor
    batch: int = 32768
    precision: str = "fast"

    def __str__(self) -> str:
        t = f", t = {self.temperature}" if self.temperature else ""
        return f"{self.case}, D = {self.width}{t}{', learnt t' if self.learnt else ''}"

    def estimate(self) -> Parts:
        case = CASES[self.case]
        dtype = torch.bfloat16 if self.precision == "fast" else torch.float32
        inputs = {  # nothing reads the embeddings, so they can stay unwritten
            name: x.new_empty(*x.shape[:-1], self.width).requires_grad_(x.requires_grad) if x.dim() > 1 else x
            for name, x in case.make(self.batch, 1, dtype=dtype).items()
        }
        t = torch.tensor(self.temperature or 0.5, requires_grad=True) if self.learnt else self.temperature
        inputs |= {name: x for name, x in case.learnt_scalars().items() if t is None or name != case.scale}

        def run() -> None:
            result = case(inputs, t, backend="triton", precision=self.precision)
            if result.requires_grad:
                result.backward()

        return milliseconds(run)


# In milliseconds. The audit fails if an estimate passes its ceiling.
CEILINGS = {
    Step("wcl"): 15.5,
    Step("nt-xent"): 5.4,
    Step("nt-xent", learnt=True): 7.6,
    Step("nt-xent-mask"): 5.7,
    Step("nt-xent-ids"): 6.3,
    Step("clip", 768): 13.6,
    Step("siglip", 768): 9.4,
    Step("info-nce", 768, temperature=0.02): 12.5,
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
    parser.add_argument("cases", nargs="*", metavar="case", help=f"of: {' '.join(CASES)}")
    parser.add_argument("--batch", type=int, default=32768)
    parser.add_argument("--width", nargs="+", type=int, default=[128])
    parser.add_argument("--temperature", type=float, help="default: the loss's own")
    parser.add_argument("--learnt", action="store_true", help="pass the temperature as a tensor with a gradient")
    parser.add_argument("--precision", choices=("fast", "exact"), default="fast")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"the cases are {', '.join(CASES)}; got {', '.join(unknown)}")
    if min(args.batch, *args.width) < 1:
        parser.error(f"--batch and --width must be at least 1, got {args.batch} and {args.width}")
    print(f"Triton {triton.__version__}.", end=" ")
    if not args.cases:
        against_ceilings(list(CEILINGS))
        return
    print(CAVEAT)
    for case in args.cases:
        for width in args.width:
            step = Step(case, width, args.temperature, args.learnt, args.batch, args.precision)
            parts = step.estimate()
            rows = [[name, f"{time:.2f}"] for name, time in (parts | {"the whole step": sum(parts.values())}).items()]
            print("", markdown([f"{step}, B = {step.batch}", "Estimate, ms"], rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
