"""The queue of past keys that `NTXentLoss` draws its negatives from, with the contents and attributes of lightly's."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from wcl_fast import agreement, checks, distributed
from wcl_fast.losses.softmax import VIEWS
from wcl_fast.losses.towers import info_nce_loss
from wcl_fast.rows import unit_rows
from wcl_kernels.problem import Inputs

BankSize = int | Sequence[int]


def bank_of(size: BankSize) -> "MemoryBank | None":
    """The bank for a `memory_bank_size`, or None if it has no rows."""
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    allowed = "memory_bank_size must be 0, a number of rows K, or (K, width)"
    if any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in shape):
        raise TypeError(f"{allowed}, got {size!r}")
    if len(shape) not in (1, 2) or not 0 <= shape[0] <= checks.MAX_ROWS:
        raise ValueError(f"{allowed} with K from 0 to {checks.MAX_ROWS}, got {size!r}")
    if shape[0] == 0:
        return None
    if len(shape) == 2 and not 1 <= shape[1] <= checks.MAX_WIDTH:
        raise ValueError(f"{allowed} with a width from 1 to {checks.MAX_WIDTH}, got {size!r}")
    return MemoryBank(*map(int, shape))


class MemoryBank(nn.Module):
    """`bank` holds [K, D] unit rows, at first random, and `bank_ptr` the next row to write. No state dict has them."""

    bank: Tensor
    bank_ptr: Tensor

    def __init__(self, rows: int, width: int = 0) -> None:
        """Without a width, the first batch gives it."""
        super().__init__()
        self.register_buffer("bank", _random_unit_rows(rows, width), persistent=False)
        self.register_buffer("bank_ptr", torch.zeros(1, dtype=torch.int64), persistent=False)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.bank.shape if self.bank.shape[1] else self.bank.shape[:1])

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def loss(self, z1: Tensor, z2: Tensor, options: dict[str, Any], per_batch: dict[str, Any]) -> Tensor:
        """MoCo's loss from `z1` to `z2`. In a training step, `z2` then joins the bank."""
        for name in ("ids", "candidate_weight", "guide"):
            if per_batch.get(name) is not None:
                raise ValueError(
                    f"{name} cannot be used with a memory bank, which keeps only embeddings. "
                    "Keep a queue of your own, and pass it to info_nce_loss with in_batch=False"
                )
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "a loss with a memory bank cannot run again in a backward pass, because the bank has moved on. "
                "Call it outside activation checkpointing"
            )
        checks.embeddings(VIEWS, Inputs(z1, z2), with_views=False)
        self._fit(z1)
        trains = torch.is_grad_enabled() and z1.requires_grad
        # The backward pass needs the bank as it is now.
        loss = info_nce_loss(z1, z2, self.bank.clone(), in_batch=False, gather_negatives=False, **options, **per_batch)
        if trains:
            self._enqueue(*self._new_rows(z2.detach(), per_batch.get("mask"), options))
        return loss

    def _fit(self, z1: Tensor) -> None:
        """Take the batch's device, and its width if there is none yet."""
        rows, width = self.bank.shape
        if width and width != z1.shape[1]:
            raise ValueError(f"z1 must have the memory bank's width, {width}, got shape {tuple(z1.shape)}")
        if width and self.bank.device == z1.device:
            return
        with torch.inference_mode(False):  # a validation step may come first, and training must still write here
            bank = self.bank if width else _random_unit_rows(rows, z1.shape[1])
            self.bank, self.bank_ptr = bank.to(z1.device, self.bank.dtype), self.bank_ptr.to(z1.device)

    def _new_rows(self, keys: Tensor, mask: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The keys as the bank stores them, and their mask. With `gather_distributed`, those of all ranks."""
        keys = unit_rows(keys.to(torch.promote_types(keys.dtype, torch.float32))).to(self.bank.dtype)
        group = options["process_group"]
        if not (options["gather_distributed"] and distributed.spans_ranks(group)):
            return keys, mask
        if options["even_batches"]:
            counts = (keys.shape[0],) * dist.get_world_size(group)
        else:
            counts = agreement.agree(dict, VIEWS, Inputs(keys, keys), group).rows
        shards = distributed.shards_of(group, counts)
        return shards.gather(keys), None if mask is None else shards.gather(mask)

    def _enqueue(self, keys: Tensor, mask: Tensor | None) -> None:
        """As in lightly, keys that would pass the end are dropped, and the next batch starts at row 0.

        The pointer stays on the device, so nothing waits for it.
        """
        capacity = self.bank.shape[0]
        end = self.bank_ptr + (keys.shape[0] if mask is None else mask.sum())
        if mask is not None:
            keys = keys[(~mask).to(torch.uint8).argsort(stable=True)]  # padding goes last
        keys = keys[:capacity]
        rows = self.bank_ptr + torch.arange(keys.shape[0], device=keys.device)
        fits, rows = rows < end.clamp_max(capacity), rows % capacity
        self.bank[rows] = torch.where(fits[:, None], keys, self.bank[rows])
        self.bank_ptr.copy_(end.where(end < capacity, 0))


def _random_unit_rows(rows: int, width: int) -> Tensor:
    return F.normalize(torch.randn(rows, width), dim=1)
