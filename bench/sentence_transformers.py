"""Our sentence-transformers losses beside the originals, from embeddings: `python -m bench.sentence_transformers`.

Each step is a forward and a backward pass of the loss alone. The rounds take turns, so that the ratios of the times
hold on a machine whose speed drifts.
"""

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers import __version__ as their_version
from sentence_transformers.sentence_transformer import losses as theirs
from sentence_transformers.sentence_transformer.modules import Normalize
from torch import Tensor

from bench.timing import measure
from wcl_fast.integrations import sentence_transformers as ours
from wcl_fast.selfcheck.accuracy import require_near
from wcl_fast.selfcheck.report import markdown

Step = Callable[[], list[Tensor]]  # returns the loss and each column's gradient


def plain_step(loss: Any, columns: Sequence[Tensor]) -> list[Tensor]:
    leaves = [column.detach().requires_grad_() for column in columns]
    value = loss.compute_loss_from_embeddings(leaves, None)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def cached_step(loss: Any, columns: Sequence[Tensor]) -> list[Tensor]:
    """The stage between a cached loss's two runs of the model. The original works through it in mini-batches."""
    leaves: list[Any] = [column.detach().requires_grad_() for column in columns]
    value = loss.calculate_loss([[leaf] for leaf in leaves], with_backward=True)
    return [value, *(leaf.grad for leaf in leaves)]


def steps(shape: tuple[int, int, int], mini_batch_size: int) -> dict[str, Step]:
    """On random embeddings of shape columns × B × D. The first step is the one that the others are compared with."""
    columns = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(measure.DEVICE).unbind()
    model = SentenceTransformer(modules=[Normalize()], device=measure.DEVICE)  # it is never run
    cached = theirs.CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch_size)
    return {
        "wcl-fast, plain or cached": partial(plain_step, ours.MultipleNegativesRankingLoss(model), columns),
        "Original": partial(plain_step, theirs.MultipleNegativesRankingLoss(model), columns),
        f"Original, cached, mini-batches of {mini_batch_size}": partial(cached_step, cached, columns),
    }


def check_same(contenders: dict[str, Step]) -> None:
    """This also warms each one up."""
    (_, first), *others = contenders.items()
    expected = first()
    for name, step in others:
        for found, wanted in zip(step(), expected, strict=True):
            require_near(found, wanted, 1e-3, f"{name} computes another loss or gradient than ours")


def peaks_mib(build: Callable[[], dict[str, Step]]) -> list[float]:
    """Measured in a process of its own, whose allocator gives every large block back when it is freed.

    Otherwise the CPU profiler's small records split up the freed blocks, and at the default size the original cached
    loss's 512 mini-batches use up more than 20 GiB. The setting slows allocation, so nothing is timed under it.
    """
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(measure.MIB)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_peaks_mib, build).result()


def _peaks_mib(build: Callable[[], dict[str, Step]]) -> list[float]:
    contenders = build()
    if measure.DEVICE == "cuda":
        check_same(contenders)  # compiles the kernels, and gives cuBLAS its workspace
    return [measure.peak_bytes(step) / measure.MIB for step in contenders.values()]


def table(contenders: dict[str, Step], peaks: Sequence[float], rounds: int) -> str:
    times = [statistics.median(each) for each in measure.time_in_turns(list(contenders.values()), rounds)]
    rows = [
        (name, f"{peak:.1f}", f"{peak / peaks[0]:.2f}", f"{seconds:.3g}", f"{seconds / times[0]:.2f}")
        for name, peak, seconds in zip(contenders, peaks, times, strict=True)
    ]
    return markdown(("Loss", "Peak MiB", "× ours", "Seconds", "× ours"), rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sentence_transformers", description=__doc__)
    parser.add_argument("--batch", type=int, default=16384)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--hard-negatives", type=int, default=0, help="columns beyond the queries and positives")
    parser.add_argument("--mini-batch-size", type=int, default=32, help="of the original cached loss")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    if min(args.batch, args.width, args.mini_batch_size, args.rounds) < 1 or args.hard_negatives < 0:
        parser.error("--hard-negatives must be at least 0, and the other numbers at least 1")

    columns = 2 + args.hard_negatives
    build = partial(steps, (columns, args.batch, args.width), args.mini_batch_size)
    peaks, contenders = peaks_mib(build), build()
    check_same(contenders)
    setting = {"B": args.batch, "D": args.width, "columns": columns, "sentence-transformers": their_version}
    print(", ".join(f"{name} {value}" for name, value in (setting | measure.environment()).items()), end="\n\n")
    print(table(contenders, peaks, args.rounds))


if __name__ == "__main__":
    main()
