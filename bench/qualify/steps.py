"""The checks and measurements of the GPU qualification. Each takes plain arguments and returns a record."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench import parity
from bench.timing import measure
from bench.timing.measure import DEVICE, Outputs, Record, Workload
from wcl_fast.selfcheck import tuning
from wcl_fast.selfcheck.cases import CASES, RANK, moved
from wcl_kernels import tiles
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.candidates import candidates
from wcl_kernels.tiles import TileConfig

TILE_ERROR = 2e-3  # between two tilings in "fast" precision, whose half-precision gradients round apart


def environment(size: int | None) -> Record:
    ceilings = {dtype: measure.matmul_ceiling(dtype, size) for dtype in ("bfloat16", "float32")}
    return {**measure.environment(), "arch": runtime.architecture(), "matmul_tflops": ceilings}


def _inputs(case: str, batch: int, width: int, t: float, dtype: str = "float32") -> dict[str, Tensor]:
    """Drawn on the CPU, so that a rehearsal there meets the very same numbers.

    They are random at a low temperature, where clusters would leave the gradient to a few pairs.
    """
    return moved(CASES[case].make(batch, width, clustered=t >= 0.07, dtype=getattr(torch, dtype)), DEVICE)


def scalar_gradients(case: str, batch: int) -> Record:
    """The gradients of a learnable temperature, and of SigLIP's bias."""
    inputs = _inputs(case, batch, 128, 0.01)
    upstream = parity.clear_anchors(CASES[case], inputs, 0.2, "exact")

    def gradients(dtype: torch.dtype, backend: str) -> tuple[Tensor, ...]:
        t, bias = (torch.tensor(value, dtype=dtype, device=DEVICE, requires_grad=True) for value in (0.2, -10.0))
        options = {"logit_bias": bias} if case == "siglip" else {}
        losses = CASES[case](parity.copies(inputs, dtype), t, backend=backend, reduction="none", **options)
        return torch.autograd.grad((losses * upstream).sum(), [t, *options.values()])

    errors = list(map(parity.relative, gradients(torch.float32, "triton"), gradients(torch.float64, "reference")))
    if not all(error <= parity.tolerance("exact", 0.2).gradient for error in errors):
        raise AssertionError(f"relative errors {errors}")
    return {"errors": errors}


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
    inputs, record = _inputs(case, batch, 768, 0.07), {}
    loss = functools.partial(CASES[case], temperature=0.07)
    expected = measure.outputs(functools.partial(loss, backend="reference"), parity.copies(inputs, torch.float64))
    for precision, workspace in itertools.product(("fast", "exact"), (0, 3 * 2**20, None)):
        found = measure.outputs(
            functools.partial(loss, backend="triton", precision=precision, workspace=workspace), inputs
        )
        error = record[f"{precision}, {workspace}"] = max(
            parity.relative(found[name], x) for name, x in expected.items()
        )
        if not error <= parity.tolerance(precision, 0.07).gradient:
            raise AssertionError(f"{precision} with workspace={workspace} is off by {error:.2g}")
    return record


def _against_float64(case: str, inputs: dict[str, Tensor], upstream: Tensor) -> Record:
    """No dense matrix fits here, so the yardstick is the torch back end."""
    expected = parity.evaluate(CASES[case], parity.copies(inputs, torch.float64), 0.5, upstream, backend="torch")
    record: Record = {}
    for precision in ("fast", "exact"):
        found = parity.evaluate(CASES[case], inputs, 0.5, upstream, backend="triton", precision=precision)
        errors = parity.errors_between(found, expected, slice(None))
        record[precision] = parity.hold(errors, parity.tolerance(precision, 0.5), precision)._asdict()
    return record


def large_batch(case: str, batch: int, width: int) -> Record:
    inputs = CASES[case].make(batch, width, clustered=True, device=DEVICE)
    upstream = torch.randn(CASES[case].anchors_per_row * batch, device=DEVICE)
    return {"pairs": CASES[case].pairs(batch)} | _against_float64(case, inputs, upstream)


def longest_chain(columns: int) -> Record:
    """One program sums all the columns, and all pull the same way, so the tensor cores' truncation adds up."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    views = 1.6 + torch.randn(2, columns // 2, 128, generator=generator, device=DEVICE)  # a mean cosine of 0.72
    inputs = {name: x.requires_grad_() for name, x in zip(CASES["nt-xent"].inputs, views, strict=True)}
    with tiles.tuned(splits=1):
        return {"columns": columns} | _against_float64("nt-xent", inputs, torch.ones(columns, device=DEVICE))


def ranks(batch: int) -> Record:
    """`positive_rank`. A near-tie may go either way."""
    inputs = _inputs("rank", batch, 128, 0.5)
    differences = (RANK(inputs, backend="triton") - RANK(inputs, backend="reference")).abs()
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


def tile_trial(workload: Sequence[Any], triangle: bool, sweep: int, candidate: int, timed: bool) -> Record:
    """A whole step, with the `sweep`-th of its sweeps on its `candidate`-th tile. Candidate −1 is the table's own."""
    work = Workload(*workload)
    step = functools.partial(measure.outputs, functools.partial(CASES[work.case], backend="triton"), work.inputs())
    with tiles.tuned(fast_from=(0, 0), triangle_from=0 if triangle else 2**30):
        keys, arch, expected = list(tuning.sweep_keys(step)[sweep]), runtime.architecture(), step()
        options = [*candidates(arch, keys[0]), tiles.choose(arch, keys)]
        tile: TileConfig = options[candidate]
        if triangle and keys[0].startswith("two-way") and tile.rows % tile.columns:
            return {"skipped": "this tile would turn the triangle off"}
        with tuning.using({keys[0]: tile}):
            error = max(parity.relative(x, expected[name].double()) for name, x in step().items())
            if not error <= TILE_ERROR:
                raise AssertionError(f"{keys[0]} on {tile} changes the result by {error:.2g}")
            seconds = tuning.median_seconds(step, torch.device(DEVICE), tuning.ROUNDS if timed else 1)
    return {"arch": arch, "key": keys[0], "tile": tile, "seconds": seconds}
