"""This process's device, and its place among the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from wcl_train.errors import UserError

# The other ranks wait while rank 0 runs the kNN monitor or an experiment's probe.
PATIENCE = timedelta(hours=4)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: "dist.ProcessGroup | None" = None  # for CPU tensors, where the default group is for the GPUs'

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.sum(values) / self.size

    def largest(self, number: int) -> int:
        """Over the ranks, without waiting for a GPU."""
        value = torch.tensor(number)
        if self.size > 1:
            dist.all_reduce(value, dist.ReduceOp.MAX, self.hosts)
        return int(value)

    def parallel(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        return DistributedDataParallel(model, device_ids=[self.device.index] if self.device.type == "cuda" else None)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this process needs CUDA device {index}, but PyTorch sees {count}; --device cpu needs none")
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(device)
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    # torchrun keeps its store when it restarts the ranks, and the dead ranks' addresses are still in it.
    store = dist.PrefixStore(f"wcl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=PATIENCE,
        device_id=device if cuda else None,
    )
    hosts = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE)) if cuda else None
    yield World(device, rank, size, hosts)
    # Not reached after an error: tearing down NCCL would wait for ranks that are stuck in a collective.
    dist.barrier()
    dist.destroy_process_group()
