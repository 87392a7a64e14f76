"""Standing in for one of several ranks, and counting the bytes that it would receive."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

from wcl_fast._call import distributed


@contextlib.contextmanager
def last_of(ranks: int) -> Iterator[list[int]]:
    """Yields a list that gains the bytes that each collective brings from other ranks. No embedding moves."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    received: list[int] = []

    def all_gather(parts: list[Tensor], local: Tensor, group: Any) -> None:
        received.append((ranks - 1) * local.nbytes)
        for part in () if local.is_floating_point() else parts:  # so that the ranks seem to agree on their call
            part.copy_(local)

    def all_to_all(arriving: Tensor, *others: Any) -> None:
        received.append((ranks - 1) * arriving.nbytes // ranks)

    def reduce_scatter(total: Tensor, parts: Tensor, group: Any) -> None:
        received.append((ranks - 1) * total.nbytes)

    def all_reduce(total: Tensor, group: Any) -> None:
        received.append(2 * (ranks - 1) * total.nbytes // ranks)

    if ranks == 1:
        yield received
        return
    with mock.patch.object(sys, "excepthook"):  # or each group would add its rank to every later traceback
        dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
    try:
        with (
            mock.patch.multiple(dist, all_gather=all_gather, all_to_all_single=all_to_all, all_reduce=all_reduce),
            mock.patch.object(distributed, "_reduce_scatter", reduce_scatter),
        ):
            yield received
    finally:
        dist.destroy_process_group()
