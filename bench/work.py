"""Count a step's matrix products, launches and traffic between ranks: `python -m bench.work`. It needs no GPU.

A *product* is one multiplication of this rank's anchors by as many candidates as the batch has samples (or for two
views, twice as many), at full width. An exact one counts as three. Nothing runs, and the counts hold on any GPU.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import retrieval
from bench.offline import compiler
from bench.offline.host import Operators, counted_launches
from bench.offline.model.step import trips_of
from bench.offline.ranks import last_of
from wcl_fast.selfcheck import baselines
from wcl_fast.selfcheck.cases import CASES, Case
from wcl_fast.selfcheck.report import markdown
from wcl_kernels.gpu.host import launch, products

Gather = Callable[[Tensor], Tensor]  # from this rank's rows to those of all ranks
Formula = Callable[..., Tensor]  # of a `Gather` and the case's inputs


class Counts(NamedTuple):
    products: float
    launches: int
    received: int  # bytes, from other ranks


def _softmax(anchors: Tensor, *candidates: Tensor) -> Tensor:
    logits = anchors * 20 @ torch.cat(candidates).T
    return F.cross_entropy(logits, torch.arange(len(anchors), device=anchors.device))


def _info_nce(gather: Gather, query: Tensor, *candidates: Tensor) -> Tensor:
    return _softmax(F.normalize(query), *(gather(F.normalize(x)) for x in candidates))


def _dot_products(gather: Gather, query: Tensor, key: Tensor) -> Tensor:
    return _softmax(query, gather(key))


def _clip(gather: Gather, image: Tensor, text: Tensor) -> Tensor:
    return baselines.clip_loss(image, text, 20.0)


def _each_direction(gather: Gather, first: Tensor, second: Tensor) -> Tensor:
    """As open_clip has it across ranks, with `local_loss` and `gather_with_grad`."""
    first, second = F.normalize(first), F.normalize(second)
    return _softmax(first, gather(second)) + _softmax(second, gather(first))


def _siglip(gather: Gather, image: Tensor, text: Tensor) -> Tensor:
    return baselines.siglip_loss(image, gather(text), 10.0, -10.0)


def _gte(gather: Gather, query: Tensor, key: Tensor) -> Tensor:
    query, key = F.normalize(query), F.normalize(key)
    across = query @ key.T
    logits = torch.cat([across, across.T, query @ query.T, key @ key.T], 1) * 20
    return F.cross_entropy(logits, torch.arange(len(query), device=query.device))


def _both_directions(gather: Gather, query: Tensor, key: Tensor, hard: Tensor) -> Tensor:
    logits = F.normalize(query) * 20 @ F.normalize(torch.cat([key, hard])).T
    target = torch.arange(len(query), device=query.device)
    return F.cross_entropy(logits, target) + F.cross_entropy(logits[:, : len(query)].T, target)


def _gist(gather: Gather, query: Tensor, key: Tensor, guide_query: Tensor, guide_key: Tensor) -> Tensor:
    return retrieval.dense_gist(query, key, guide_query, guide_key, 0.01)


def _alone(formula: Callable[..., Tensor]) -> Formula:
    return lambda gather, *inputs: formula(*inputs)


class Row(NamedTuple):
    case: Case
    dense: Formula
    temperature: float | None = None  # None for the case's own
    options: Mapping[str, Any] = {}
    frozen: tuple[str, ...] = ()
    learnt: bool = False  # the temperature
    across_ranks: bool = False


_CROSS_ENTROPY = dataclasses.replace(CASES["cross-entropy"], candidates_per_row=1)
ROWS = {
    "InfoNCE": Row(CASES["info-nce"], _info_nce, 0.02),
    "InfoNCE, learnt temperature": Row(CASES["info-nce"], _info_nce, learnt=True),
    "InfoNCE, frozen keys": Row(CASES["info-nce"], _info_nce, 0.02, frozen=("key",)),
    "InfoNCE, B hard negatives": Row(retrieval.HARD_NEGATIVES, _info_nce),
    "InfoNCE, dot products": Row(CASES["info-nce-dot"], _dot_products),
    "InfoNCE, exact": Row(CASES["info-nce"], _info_nce, options={"precision": "exact"}),
    "Cross-entropy": Row(_CROSS_ENTROPY, _alone(baselines.cross_entropy_loss)),
    "Cross-entropy, frozen candidates": Row(
        _CROSS_ENTROPY, _alone(baselines.cross_entropy_loss), frozen=("candidates",)
    ),
    "Distillation": Row(CASES["distillation"], _alone(baselines.distillation_loss)),
    "SigLIP": Row(CASES["siglip"], _siglip),
    "CLIP": Row(CASES["clip"], _clip, learnt=True),
    "CLIP, workspace of 2 GiB": Row(CASES["clip"], _clip, options={"workspace": 2 * 2**30}, learnt=True),
    "InfoNCE across ranks": Row(CASES["info-nce"], _info_nce, 0.02, across_ranks=True),
    "SigLIP across ranks": Row(CASES["siglip"], _siglip, across_ranks=True),
    "CLIP across ranks": Row(CASES["clip"], _each_direction, learnt=True, across_ranks=True),
    "GTE's four directions": Row(retrieval.GTE, _gte),
    "Both directions, B hard negatives": Row(retrieval.BOTH_DIRECTIONS, _both_directions),
    "GIST, with a guide half as wide": Row(retrieval.GIST, _gist),
    "NT-Xent at t = 0.02": Row(CASES["nt-xent"], _alone(baselines.nt_xent_loss), 0.02),
}


class _Multiplications(Operators):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.count += args[-2].numel() * args[-1].shape[1]
        return super().__torch_dispatch__(func, types, args, kwargs)


class Work(NamedTuple):
    multiplications: int
    launches: int


def _multiplications_of(sweep: launch.Launch) -> int:
    given = sweep.fixed
    on_chip = "adds" in given and not given["VARIANT"].pairs.streamed  # a backward sweep that makes its own grad_acc
    depth = (compiler.multiplied_depth(given) + on_chip * given["width"]) * (3 if given["VARIANT"].pairs.exact else 1)
    return sum(trips_of(given, sweep.grid)) * given["BLOCK_M"] * given["BLOCK_N"] * depth


def work_of(step: Callable[[], object]) -> Work:
    """PyTorch's operators run. The kernels and their cuBLAS products are counted by their arguments, and do not."""
    made: list[int] = []

    def note_kernel(kernel: launch.Launch, *arguments: Any) -> None:
        if all(kernel.grid):
            made.append(_multiplications_of(kernel) if "BLOCK_M" in kernel.fixed else 0)

    def note_product(total: Tensor, left: Tensor, right: Tensor) -> None:
        made.append(left.numel() * right.shape[1])

    with (
        counted_launches(),
        mock.patch.object(launch.Launch, "__call__", note_kernel),
        mock.patch.object(products, "multiply_halves", note_product),
        _Multiplications() as operators,
    ):
        step()
    return Work(sum(made) + operators.count, len(made) + len(operators.working))


def _counts(row: Row, work: Work, received: Sequence[int], rows: int, width: int, ranks: int) -> Counts:
    views = 2 if row.case.inputs[0] == "z1" else 1
    return Counts(work.multiplications / (views**2 * rows * rows * ranks * width), work.launches, sum(received))


def _inputs(row: Row, rows: int, width: int) -> dict[str, Tensor]:
    inputs = row.case.unwritten(rows, width, guide_width=width // 2)
    for name in row.frozen:
        inputs[name].requires_grad_(False)
    return inputs


def _differentiate(loss: Callable[[], Tensor], inputs: Mapping[str, Tensor]) -> Callable[[], object]:
    return lambda: torch.autograd.grad(loss(), [x for x in inputs.values() if x.requires_grad])


def ours(row: Row, rows: int, width: int = 768, ranks: int = 1) -> Counts:
    """Of the kernels, for bfloat16 inputs with so many `rows` on each rank."""
    inputs, t = _inputs(row, rows, width), torch.tensor(0.02, requires_grad=True) if row.learnt else row.temperature
    options = {"backend": "triton", "gather_distributed": ranks > 1, "even_batches": True, **row.options}
    with last_of(ranks) as received:
        work = work_of(_differentiate(functools.partial(row.case, inputs, t, **options), inputs))
    return _counts(row, work, received, rows, width, ranks)


def dense(row: Row, rows: int, width: int = 768, ranks: int = 1) -> Counts:
    """Of the formula in eager PyTorch. It gathers rows, and sums their gradients back, in bfloat16."""
    inputs = {
        name: x.detach().to("meta").requires_grad_(x.requires_grad) for name, x in _inputs(row, rows, width).items()
    }
    received: list[int] = []

    def gather(local: Tensor) -> Tensor:
        received.append((ranks - 1) * local.nbytes * (2 if local.requires_grad else 1))
        return local.repeat(ranks, 1) if ranks > 1 else local

    work = work_of(_differentiate(functools.partial(row.dense, gather, *inputs.values()), inputs))
    return _counts(row, work, received, rows, width, ranks)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.work", description=__doc__)
    parser.add_argument("--batch", type=int, default=32768, help="samples on one GPU (default: %(default)s)")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--ranks", type=int, default=64, help="for the calls across ranks (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=4096, help="samples on each of those (default: %(default)s)")
    args = parser.parse_args(argv)
    if min(args.batch, args.rows) < 1 or min(args.width, args.ranks) < 2:
        parser.error("--batch and --rows must be at least 1, and --width and --ranks at least 2")
    lines = []
    for name, row in ROWS.items():
        sizes = (args.rows, args.width, args.ranks) if row.across_ranks else (args.batch, args.width, 1)
        both = [count(row, *sizes) for count in (ours, dense)]
        traffic = [f"{each.received / 2**20:.0f}" if row.across_ranks else "" for each in both]
        lines.append([name, *(f"{each.products:.3g}" for each in both), *(each.launches for each in both), *traffic])
    print(f"D = {args.width}, with B = {args.batch} on one GPU or {args.rows} on each of {args.ranks} ranks.\n")
    print(markdown(["Call", "Products", "Dense", "Launches", "Dense", "MiB received", "Dense"], lines))


if __name__ == "__main__":
    main()
