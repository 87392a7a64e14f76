"""Collectives over batches whose ranks hold different numbers of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast import checks
from wcl_fast.tracing import never_compiled

_MAX_INPUTS = 4


@dataclass(frozen=True)
class Shards:
    """How the rows of one tensor are spread over a process group."""

    group: Any
    rank: int
    counts: tuple[int, ...]

    @property
    def start(self) -> int:
        return sum(self.counts[: self.rank])

    @property
    def count(self) -> int:
        return self.counts[self.rank]

    @property
    def total(self) -> int:
        return sum(self.counts)

    def gather(self, local: Tensor) -> Tensor:
        """Concatenate every rank's rows. No gradient flows."""
        padded = local.new_zeros(max(self.counts), *local.shape[1:])
        padded[: self.count] = local.detach()
        parts = [torch.empty_like(padded) for _ in self.counts]
        dist.all_gather(parts, padded, group=self.group)
        whole = local.new_empty(self.total, *local.shape[1:])  # with `out`, autocast leaves the dtype alone
        return torch.cat([part[:count] for part, count in zip(parts, self.counts, strict=True)], out=whole)

    def gather_with_grad(self, local: Tensor) -> Tensor:
        """Concatenate every rank's rows; each row's gradient is summed over the ranks."""
        return _Gather.apply(local, self)

    def sum(self, local: Tensor) -> Tensor:
        """Add a tensor over the ranks, with gradient."""
        return _Sum.apply(local, self)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=shards.group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.sum(grad), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        return shards.gather(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.sum(grad).narrow(0, ctx.shards.start, ctx.shards.count), None


def spans_ranks(group: Any) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    if dist.get_rank(group) < 0:
        raise ValueError(f"process_group must include this process, rank {dist.get_rank()}")
    return dist.get_world_size(group) > 1


@never_compiled
def agree(
    inputs: Mapping[str, Tensor], check: Callable[[], None], group: Any
) -> tuple[dict[str, Shards], dict[str, torch.dtype]]:
    """Run `check` and compare the inputs across ranks, so that all go on or all raise the same error.

    Returns each input's shards, and a dtype that holds it on every rank.
    """
    problem = None
    mine = torch.zeros(1 + _MAX_INPUTS, 4, dtype=torch.int64)
    try:
        check()
        mine[0, 1] = len(inputs)
        for row, x in enumerate(inputs.values(), 1):
            wants_grad = x.requires_grad and torch.is_grad_enabled()
            mine[row] = torch.tensor([*x.shape, checks.FLOAT_DTYPES.index(x.dtype), wants_grad])
    except (TypeError, ValueError) as error:
        problem, mine[0, 0] = error, 1

    world = dist.get_world_size(group)
    if "gloo" not in dist.get_backend(group):  # Gloo can exchange the sizes without touching the GPU
        devices = [x.device for x in inputs.values() if isinstance(x, Tensor)]
        fallback = "cuda" if "nccl" in dist.get_backend(group) else "cpu"
        mine = mine.to(next((device for device in devices if device.type != "cpu"), fallback))
    parts = [torch.empty_like(mine) for _ in range(world)]
    dist.all_gather(parts, mine, group=group)
    header, *described = torch.stack(parts).permute(1, 2, 0).tolist()

    if any(header[0]):
        problems: list[Any] = [None] * world
        dist.all_gather_object(problems, problem, group=group)
        rank = header[0].index(1)
        raise type(problems[rank])(f"on rank {rank}: {problems[rank]}")
    if len(set(header[1])) > 1:
        raise ValueError(f"every rank must pass the same embeddings, got {header[1]} tensors by rank")

    shards, dtypes = {}, {}
    for name, (rows, widths, codes, wants) in zip(inputs, described, strict=False):
        if len(set(widths)) > 1:
            raise ValueError(f"{name} must have the same width on every rank, got {widths}")
        if len(set(wants)) > 1:
            raise ValueError(f"{name} must require a gradient on every rank or on none, got {list(map(bool, wants))}")
        shards[name] = Shards(group, dist.get_rank(group), tuple(rows))
        dtypes[name] = checks.FLOAT_DTYPES[codes[0] if len(set(codes)) == 1 else max(2, *codes)]
    return shards, dtypes
