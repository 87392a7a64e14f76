"""What a call costs the host, without a GPU: `python -m bench.launches` prints launches and host time for every loss.

Triton compiles each launch and runs its whole launch path. Only the final call into CUDA is dropped, so outputs hold
garbage. The dense formula gets a tiny batch, so that its time too is dispatch alone. A GPU adds a few microseconds
to each launch, on either side.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from bench.offline.host import Step, dropped_launches, launches
from bench.timing import implementations
from wcl_fast.selfcheck.cases import CASES, PLAIN
from wcl_fast.selfcheck.report import markdown


class Setting(NamedTuple):
    case: str
    batch: int = 256
    width: int = 128
    temperature: float | None = None

    def step(self, implementation: str) -> Step:
        """A forward and backward pass in bfloat16, with a learnable scale where people learn it."""
        case = CASES[self.case]
        ours = implementation == "triton"
        inputs = case.make(self.batch if ours else 8, self.width if ours else 8, dtype=torch.bfloat16)
        inputs |= case.learnt_scalars()
        loss, leaves = implementations.build(implementation, case), [x for x in inputs.values() if x.requires_grad]
        if ours and self.temperature:
            return lambda: torch.autograd.grad(case(inputs, self.temperature, backend="triton"), leaves)
        return lambda: torch.autograd.grad(loss(inputs), leaves)


def microseconds(steps: Mapping[str, Step], rounds: int = 15, calls: int = 20) -> dict[str, float]:
    """Median CPU time per call. The steps take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(calls):
                step()
            times[name].append((time.process_time() - start) / calls * 1e6)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.launches", description=__doc__)
    parser.add_argument("losses", nargs="*", default=list(PLAIN), help=f"default: {' '.join(PLAIN)}")
    chosen = parser.parse_args(argv).losses
    if unknown := set(chosen) - set(PLAIN):
        parser.error(f"losses are {', '.join(PLAIN)}; got {', '.join(unknown)}")
    settings = [Setting(name) for name in chosen]
    if "wcl" in chosen:
        settings += [Setting("wcl", 256, 256, 0.07), *(Setting("wcl", batch) for batch in (2048, 4096, 32768))]

    torch.set_num_threads(1)
    rows = []
    with dropped_launches() as kernels:
        for setting in settings:
            baseline = "dense" if CASES[setting.case].baseline else "reference"
            steps = {name: setting.step(name) for name in ("triton", baseline)}
            counts = [len(launches(step, kernels)) for step in steps.values()]
            ours, dense = microseconds(steps).values()
            name = setting.case + (f", t = {setting.temperature}" if setting.temperature else "")
            rows.append(
                [name, setting.batch, setting.width, *counts, f"{ours:.0f}", f"{dense:.0f}", f"{ours / dense:.2f}"]
            )
    header = ["Loss", "B", "D", "Launches", "Dense eager's", "Host, µs", "Dense eager's", "Ratio"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
