"""Collectives over batches whose ranks hold different numbers of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_kernels.problem import Inputs


class Shards(NamedTuple):
    """How the rows of one tensor are spread over a process group."""

    group_name: str  # empty for the default group; an operator's arguments can carry a name, but not a group
    rank: int
    counts: tuple[int, ...]

    @property
    def start(self) -> int:
        return sum(self.counts[: self.rank])

    @property
    def size(self) -> int:
        return self.counts[self.rank]

    @property
    def total(self) -> int:
        return sum(self.counts)

    def repeated(self, times: int) -> "Shards":
        """For a tensor with that many rows for each of this one's."""
        return Shards(self.group_name, self.rank, tuple([times * count for count in self.counts]))

    def gather(self, local: Tensor) -> Tensor:
        """Concatenate every rank's rows. No gradient flows."""
        gather = _gather_op if torch.compiler.is_compiling() else _gather
        return gather(local.detach(), self.group_name, self.rank, list(self.counts))

    def gather_with_grad(self, local: Tensor) -> Tensor:
        """Concatenate every rank's rows; each row's gradient is summed over the ranks."""
        return _gather_op(local, self.group_name, self.rank, list(self.counts))

    def exchange(self, whole: Tensor) -> Tensor:
        """From this rank's entries for all rows, to all ranks' entries for this rank's rows: [ranks, rows, ...]."""
        ranks = len(self.counts)
        received = whole.new_empty(ranks * self.size, *whole.shape[1:])
        dist.all_to_all_single(received, whole, [self.size] * ranks, list(self.counts), _group(self.group_name))
        return received.unflatten(0, (ranks, self.size))

    def sum_scattered(self, whole: Tensor, factor: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's `whole` times its `factor`."""
        longest, rest = max(self.counts), whole.shape[1:]
        if min(self.counts) == longest:
            parts = (whole * factor).unflatten(0, (len(self.counts), longest))
        else:
            parts = whole.new_zeros(len(self.counts), longest, *rest)
            for part, rows in zip(parts, whole.split(list(self.counts)), strict=True):
                torch.mul(rows, factor, out=part[: len(rows)])
        total = whole.new_empty(longest, *rest)
        _reduce_scatter(total, parts.flatten(0, 1), group=_group(self.group_name))
        return total[: self.size]

    def sum(self, local: Tensor) -> Tensor:
        """Add a tensor over the ranks, with gradient."""
        return _sum_op(local, self.group_name)


class Spread(NamedTuple):
    """How a call's rows are spread over the ranks."""

    samples: Shards | None  # None on one rank
    negatives: Shards | None  # None also if each rank has its own

    def gathered(
        self, inputs: Inputs, gather: Callable[[Shards, Tensor], Tensor] = Shards.gather, anchors: bool = True
    ) -> Inputs:
        """The inputs of all ranks. Without `anchors`, those that only an anchor reads stay this rank's."""
        by_sample: Any = Inputs(*[self.samples] * len(Inputs._fields))  # type: ignore[arg-type]
        extra = self.negatives
        shards = by_sample._replace(negatives=extra, guide_negatives=extra, negative_ids=extra, negative_weights=extra)
        shards = shards if anchors else shards._replace(first=None, guide_first=None, values=None)
        return Inputs(*[x if x is None or of is None else gather(of, x) for x, of in zip(inputs, shards, strict=True)])  # type: ignore[arg-type]


ONE_RANK = Spread(None, None)


def shards_of(group: Any, counts: tuple[int, ...]) -> Shards:
    return Shards("" if group is None else group.group_name, dist.get_rank(group), counts)


def spans_ranks(group: Any) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    if dist.get_rank(group) < 0:
        raise ValueError(f"process_group must include this process, rank {dist.get_rank()}")
    return dist.get_world_size(group) > 1


def _group(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name) if name else None  # type: ignore[arg-type]


def _reduce_scatter(total: Tensor, parts: Tensor, group: Any) -> None:
    """Newer releases of PyTorch have renamed it, and warn of the old name."""
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(total, parts, group=group)


def _gather(local: Tensor, group_name: str, rank: int, counts: list[int]) -> Tensor:
    longest, rest = max(counts), local.shape[1:]
    padded = local.contiguous()
    if counts[rank] < longest:
        padded = local.new_zeros(longest, *rest)
        padded[: counts[rank]] = local
    parts = local.new_empty(len(counts), longest, *rest)
    dist.all_gather(list(parts.unbind()), padded, group=_group(group_name))
    if min(counts) == longest:
        return parts.flatten(0, 1)
    whole = local.new_empty(sum(counts), *rest)  # with `out`, autocast leaves the dtype alone
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)], out=whole)


_gather_op = torch.library.custom_op("wcl_fast::gather_rows", _gather, mutates_args=())


@torch.library.custom_op("wcl_fast::sum_over_ranks", mutates_args=())
def _sum_op(local: Tensor, group_name: str) -> Tensor:
    total = local.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_group(group_name))
    return total


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _differentiate_gather(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    shards = Shards(*ctx.arguments)
    return shards.sum(gradient).narrow(0, shards.start, shards.size), None, None, None


_gather_op.register_fake(lambda local, group_name, rank, counts: local.new_empty(sum(counts), *local.shape[1:]))
_sum_op.register_fake(lambda local, group_name: local.new_empty(local.shape))
_gather_op.register_autograd(_differentiate_gather, setup_context=_keep_arguments)
_sum_op.register_autograd(
    lambda ctx, gradient: (_sum_op(gradient, *ctx.arguments), None), setup_context=_keep_arguments
)
