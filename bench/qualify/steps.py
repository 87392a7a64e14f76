"""The checks and measurements of the GPU qualification. Each takes plain arguments and returns a record."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench import parity
from bench.timing import measure
from bench.timing.measure import DEVICE, Outputs, Record, Workload
from wcl_fast import check
from wcl_fast.selfcheck import tuner
from wcl_fast.selfcheck.cases import CASES, moved
from wcl_fast.selfcheck.recording import record
from wcl_kernels import tiles
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.candidates import candidates


def environment(size: int | None) -> Record:
    ceilings = {dtype: measure.matmul_ceiling(dtype, size) for dtype in ("bfloat16", "float32")}
    return {**measure.environment(), "arch": runtime.architecture(), "matmul_tflops": ceilings}


def _inputs(case: str, batch: int, width: int, t: float, dtype: str = "float32") -> dict[str, Tensor]:
    """Drawn on the CPU, so that a rehearsal there meets the very same numbers.

    They are random at a low temperature, where clusters would leave the gradient to a few pairs.
    """
    return moved(CASES[case].make(batch, width, clustered=t >= 0.07, dtype=getattr(torch, dtype)), DEVICE)


def _within_the_table(case: str, inputs: dict[str, Tensor], t: float | Tensor, **options: Any) -> Record:
    """`check` in both precisions. These inputs are well conditioned, so no limit may be widened."""
    errors = {}
    for precision in ("fast", "exact"):
        (report,) = check(CASES[case], inputs, t, backend="triton", precision=precision, **options).calls
        over = [each for each in report.comparisons if not each.error <= each.table_limit]
        if over or not report.ok:
            raise AssertionError(f"{precision} with {options} exceeds the accuracy table: {over or 'not finite'}")
        errors[precision] = {each.quantity: each.error for each in report.comparisons}
    return errors


def scalar_gradients(case: str, batch: int) -> Record:
    """The gradients of a learnable temperature, and of SigLIP's bias."""
    inputs = _inputs(case, batch, 128, 0.01) | CASES[case].learnt_scalars(DEVICE)
    return _within_the_table(case, inputs, torch.tensor(0.2, device=DEVICE, requires_grad=True))


def accuracy(
    case: str, batch: int, width: int, t: float, precision: str, triangle: bool = False, dtype: str = "float32"
) -> Record:
    """The accuracy table against dense float64, and the same bits from a second call."""
    inputs = _inputs(case, batch, width, t, dtype)
    with tiles.tuned(triangle_from=0, band=4) if triangle else contextlib.nullcontext():
        errors = parity.check(CASES[case], inputs, t, "triton", precision)
        loss = functools.partial(CASES[case], temperature=t, backend="triton", precision=precision)
        first, second = (measure.outputs(loss, inputs) for _ in range(2))
    if not _same_bits(first, second):
        raise AssertionError("a second call gave other bits")
    return errors._asdict()


def kept_cosines(case: str, batch: int) -> Record:
    """The mean loss of wide rows, with a workspace for none, some or all of the anchors."""
    inputs = _inputs(case, batch, 768, 0.07)
    return {str(size): _within_the_table(case, inputs, 0.07, workspace=size) for size in (0, 3 * 2**20, None)}


def large_batch(case: str, batch: int, width: int) -> Record:
    inputs = CASES[case].make(batch, width, clustered=True, device=DEVICE)
    return {"pairs": CASES[case].pairs(batch)} | _within_the_table(case, inputs, 0.5, reduction="none")


def longest_chain(columns: int) -> Record:
    """One program sums all the columns, and all pull the same way, so the tensor cores' truncation adds up."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    views = 1.6 + torch.randn(2, columns // 2, 128, generator=generator, device=DEVICE)  # a mean cosine of 0.72
    inputs = {name: x.requires_grad_() for name, x in zip(CASES["nt-xent"].inputs, views, strict=True)}
    with tiles.tuned(splits=1):
        return {"columns": columns} | _within_the_table("nt-xent", inputs, 0.5, reduction="sum")


def ranks(case: str, batch: int) -> Record:
    """`positive_rank`. A near-tie may go either way."""
    inputs = _inputs(case, batch, 128, 0.5)
    differences = (CASES[case](inputs, backend="triton") - CASES[case](inputs, backend="reference")).abs()
    if differences.max() > 1 or differences.sum() > batch // 100:
        raise AssertionError(f"ranks differ by {int(differences.sum())} in all")
    return {"differences": int(differences.sum())}


def _same_bits(first: Outputs, second: Outputs) -> bool:
    return all(torch.equal(first[name], second[name]) for name in first | second)


def graph_capture(case: str, batch: int, width: int) -> Record:
    """A captured forward and backward pass must follow new inputs and a new temperature."""
    inputs, later = (CASES[case].make(batch, width, seed=seed, device=DEVICE) for seed in (0, 1))
    t = torch.tensor(0.5, device=DEVICE)
    loss = functools.partial(CASES[case], temperature=t, backend="triton", precision="fast")
    step = functools.partial(measure.outputs, loss, inputs)
    replay = measure.captured(step) if DEVICE == "cuda" else step
    with torch.no_grad():
        t.fill_(0.1)
        for name, x in inputs.items():
            x.copy_(later[name])
    if not _same_bits(replay(), measure.outputs(loss, later)):
        raise AssertionError("the replay differs from an ordinary call")
    return {"captured": DEVICE == "cuda"}


def benchmark(implementation: str, workload: Sequence[Any], passes: str, timed: bool) -> Record:
    timer = measure.time_rounds if timed else lambda step: [measure.time_once(step)]
    return measure.benchmark(implementation, Workload(*workload), passes, timer)


def tile_trials(workload: Sequence[Any], triangle: bool, sweep: int, most: int, rounds: int) -> Record:
    """`tune`'s contest for the `sweep`-th sweep of a step, among its `most` likeliest tiles."""
    work, arch = Workload(*workload), runtime.architecture()
    with tiles.tuned(fast_from=(0, 0), triangle_from=0 if triangle else 2**30):
        clock = tuner.GpuClock(record(CASES[work.case], [work.inputs()], {"backend": "triton"}).calls, rounds)
        keys = tuner.sweep_keys(clock.step)[sweep]
        trials = tuner.contest(clock, arch, keys, candidates(arch, keys[0])[:most])
    if clock.failures:
        raise AssertionError(f"a tile changes the result: {[each for each in trials if each.outcome == tuner.FAILED]}")
    return {"arch": arch, "trials": [each._asdict() for each in trials]}
