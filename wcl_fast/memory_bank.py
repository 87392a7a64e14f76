"""The queue of past keys that `NTXentLoss` draws its negatives from, with the contents and attributes of lightly's."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from wcl_fast._call import agreement, distributed, validation
from wcl_fast._call.state import observers
from wcl_fast.losses.softmax import VIEWS
from wcl_fast.losses.towers import info_nce_loss
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs

BankSize = int | Sequence[int]

UNIT_TOLERANCE = 1e-2  # a unit row may have been stored in bfloat16


def bank_of(size: BankSize, *, persistent: bool = False) -> "MemoryBank | None":
    """The bank for a `memory_bank_size`, or None if it has no rows."""
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    allowed = "memory_bank_size must be 0, a number of rows K, or (K, width)"
    if any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in shape):
        raise TypeError(f"{allowed}, got {size!r}")
    if len(shape) not in (1, 2) or not 0 <= shape[0] <= validation.MAX_ROWS:
        raise ValueError(f"{allowed} with K from 0 to {validation.MAX_ROWS}, got {size!r}")
    validation.flag("persistent_bank", persistent)
    if shape[0] == 0:
        if persistent:
            raise ValueError(f"persistent_bank=True needs a memory bank, got memory_bank_size={size!r}")
        return None
    if len(shape) == 2 and not 1 <= shape[1] <= validation.MAX_WIDTH:
        raise ValueError(f"{allowed} with a width from 1 to {validation.MAX_WIDTH}, got {size!r}")
    return MemoryBank(*map(int, shape), persistent=persistent)


class MemoryBank(nn.Module):
    """`bank` holds [K, D] unit rows, at first random, and `bank_ptr` the next row to write.

    A state dict has them only if the bank is `persistent`.
    """

    bank: Tensor
    bank_ptr: Tensor
    gather_distributed = False  # these two are lightly's settings of `forward`
    feature_dim_first = True
    _was_given_unit_rows = True  # until rows of other lengths are assigned to `bank`, or given to `forward`
    # Set while the buffers are on the meta device. A loader may swap them for memory that nobody has written.
    _may_be_unwritten = False

    def __init__(self, rows: int, width: int = 0, *, persistent: bool = False) -> None:
        """Without a width, the first batch gives it."""
        super().__init__()
        self.register_buffer("bank", _random_unit_rows(rows, width), persistent=persistent)
        self.register_buffer("bank_ptr", torch.zeros(1, dtype=torch.int64), persistent=persistent)
        self._may_be_unwritten = self.bank.is_meta

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "bank" and not value.is_meta:
            self._was_given_unit_rows = bool(_has_unit_rows(value))

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.bank.shape if self.bank.shape[1] else self.bank.shape[:1])

    @property
    def persistent(self) -> bool:
        return "bank" not in self._non_persistent_buffers_set

    def rows_are_unit(self) -> Tensor | bool:
        """The answer is a tensor where reading it would wait for a device."""
        if self._may_be_unwritten:
            return True
        if validation.is_readable(self.bank):
            return bool(_has_unit_rows(self.bank))
        return self._was_given_unit_rows and _has_unit_rows(self.bank)

    def extra_repr(self) -> str:
        return f"size={self.size}, persistent=True" if self.persistent else f"size={self.size}"

    def reset_parameters(self) -> None:
        """Start again with random rows. FSDP and Fabric call a method of this name on a model from the meta device."""
        self._start_anew(self.bank.shape[1], self.bank.device)

    def forward(self, output: Tensor, labels: Tensor | None = None, update: bool = False) -> tuple[Tensor, Tensor]:
        """As lightly's bank: `output` and a [D, K] copy of the bank. With `update`, `output` then joins the bank."""
        self._fit(output)
        rows = self.bank.clone()
        if update:
            self._dequeue_and_enqueue(output)
        return output, rows.T if self.feature_dim_first else rows

    def _dequeue_and_enqueue(self, batch: Tensor) -> None:
        keys = batch.detach().to(self.bank)
        if self.gather_distributed and distributed.spans_ranks(None):
            keys = distributed.shards_of(None, (len(keys),) * dist.get_world_size()).gather(keys)
        self._enqueue(keys)
        if not (torch.compiler.is_compiling() or self.bank.is_meta):
            self._was_given_unit_rows = bool(_has_unit_rows(self.bank))

    def loss(self, z1: Tensor, z2: Tensor, options: dict[str, Any], per_batch: dict[str, Any]) -> Tensor:
        """MoCo's loss from `z1` to `z2`. In a training step, `z2` then joins the bank."""
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "a loss with a memory bank cannot run again in a backward pass, because the bank has moved on. "
                "Call it outside activation checkpointing"
            )
        if observers:
            observers[-1].note_module(self)
        mask = per_batch.get("mask")
        shards = self._check_on_all_ranks(Inputs(z1, z2, mask=mask), options, per_batch)
        self._fit(z1)
        trains = torch.is_grad_enabled() and z1.requires_grad
        # The backward pass needs the bank as it is now.
        too_wide = self.bank.dtype == torch.float64 and z1.dtype != torch.float64  # from the default dtype
        rows = self.bank.float() if too_wide else self.bank.clone()
        loss = info_nce_loss(z1, z2, rows, in_batch=False, gather_negatives=False, **options, **per_batch)
        if trains:
            keys = self._as_stored(z2.detach(), mask)
            self._enqueue(keys if shards is None else shards.gather(keys))
        return loss

    def _check_on_all_ranks(
        self, inputs: Inputs, options: dict[str, Any], per_batch: dict[str, Any]
    ) -> distributed.Shards | None:
        """All ranks go on, or all raise. Returns how the keys are spread over them, if they are gathered."""

        def check_and_describe() -> agreement.Description:
            self._check(inputs, per_batch)
            return agreement.describe("NTXentLoss with a memory bank", VIEWS, inputs, {}, pools=False)

        group = options["process_group"]
        if not (options["gather_distributed"] and distributed.spans_ranks(group)):
            self._check(inputs, per_batch)
            return None
        if options["even_batches"]:
            self._check(inputs, per_batch)
            return distributed.shards_of(group, (inputs.first.shape[0],) * dist.get_world_size(group))
        return distributed.shards_of(group, agreement.agree(check_and_describe, VIEWS, inputs, group).rows)

    def _check(self, inputs: Inputs, per_batch: dict[str, Any]) -> None:
        for name, value in per_batch.items():
            if name not in ("mask", "normalize") and value is not None:
                error = ValueError if name in ("ids", "candidate_weight", "guide") else TypeError
                raise error(
                    f"{name} cannot be used with a memory bank, which keeps only embeddings. "
                    "Keep a queue of your own, and pass it to info_nce_loss with in_batch=False"
                )
        validation.tensors(VIEWS, inputs)
        width = self.bank.shape[1]
        if width and width != inputs.first.shape[1]:
            raise ValueError(f"z1 must have the memory bank's width, {width}, got shape {tuple(inputs.first.shape)}")

    def _fit(self, z1: Tensor) -> None:
        """Take the batch's device, and its width if there is none yet."""
        if not self.bank.shape[1] or self.bank.is_meta:
            self._start_anew(z1.shape[1], z1.device)
        if self._may_be_unwritten:
            self._replace_unwritten_memory()
        if self.bank.device != z1.device:
            self._hold(self.bank, self.bank_ptr, z1.device)

    def _as_stored(self, keys: Tensor, mask: Tensor | None) -> Tensor:
        """Unit rows in the bank's dtype. Padding becomes NaN, as a key that has overflowed does."""
        keys = unit_rows(keys.to(torch.promote_types(keys.dtype, torch.float32))).to(self.bank.dtype)
        return keys if mask is None else keys.where(mask[:, None], math.nan)

    def _enqueue(self, keys: Tensor) -> None:
        """Write the finite keys. As in lightly, those that would pass the end are dropped, and the next start at row 0.

        The pointer stays on the device, so nothing waits for it.
        """
        capacity, finite = self.bank.shape[0], keys.isfinite().all(1)
        end = self.bank_ptr + finite.sum()
        finite_first = (~finite).to(torch.uint8).argsort(stable=True)
        keys = keys[finite_first[:capacity]]
        rows = self.bank_ptr + torch.arange(keys.shape[0], device=keys.device)
        fits, rows = rows < end.clamp_max(capacity), rows % capacity
        self.bank[rows] = torch.where(fits[:, None], keys, self.bank[rows])
        self.bank_ptr.copy_(end.where(end < capacity, 0))

    def _start_anew(self, width: int, device: torch.device) -> None:
        rows = _random_unit_rows(self.bank.shape[0], width, "cpu")  # the default device may still be "meta"
        self._hold(rows, torch.zeros(1, dtype=torch.int64, device="cpu"), device)

    def _hold(self, rows: Tensor, pointer: Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):  # a validation step may come first, and training must still write here
            super().__setattr__("bank", rows.to(device, self.bank.dtype, copy=True))  # which reads no lengths
            self.bank_ptr = pointer.to(device, copy=True)
        self._may_be_unwritten = self.bank.is_meta

    def _replace_unwritten_memory(self) -> None:
        """Keep what a loader has put in the buffers if it is a bank, and otherwise start with random rows."""
        bank, pointer = self.bank, self.bank_ptr.to(self.bank.device)
        is_unit = _is_unit(bank)
        is_zero = (bank == 0).all(1)  # a key of zeros stays so, but fresh memory is often zero throughout
        written = (is_unit | is_zero).all() & is_unit.any() & (pointer >= 0) & (pointer < bank.shape[0])
        random_rows = _random_unit_rows(bank.shape[0], bank.shape[1]).to(bank)
        self._hold(bank.where(written, random_rows), pointer.where(written, 0), bank.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` comes through here. It expects a checkpoint to fill the buffers, and most hold no bank."""
        rows, pointer = self.bank, self.bank_ptr
        super()._apply(fn, recurse)
        if rows.is_meta or self.bank.is_meta:
            self.reset_parameters()
        elif self.bank is not rows:
            self.bank.copy_(rows)
            self.bank_ptr.copy_(pointer)
        return self

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self.persistent and self._may_be_unwritten and not self.bank.is_meta:
            self._replace_unwritten_memory()
        super()._save_to_state_dict(*arguments, **keywords)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> None:
        """Give the buffers memory if they have none, and a width if only the checkpoint or only the bank has one."""
        if self.bank.is_meta and local_metadata.get("assign_to_params_buffers"):
            self._start_anew(self.bank.shape[1], torch.get_default_device())
        saved = state_dict.get(f"{prefix}bank") if self.persistent else None
        if isinstance(saved, Tensor) and saved.dim() == 2 and saved.shape[0] == self.bank.shape[0]:
            if not self.bank.shape[1]:
                self._hold(saved, self.bank_ptr, self.bank.device)
            elif not saved.shape[1]:  # saved before its first batch
                self.reset_parameters()
                state_dict[f"{prefix}bank"] = self.bank
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments, **keywords)


def _is_unit(rows: Tensor) -> Tensor:
    return (rows.float().norm(dim=1) - 1).abs() < UNIT_TOLERANCE


def _has_unit_rows(rows: Tensor) -> Tensor:
    """A key of zeros stays so."""
    lengths = rows.float().norm(dim=1)
    return (((lengths - 1).abs() < UNIT_TOLERANCE) | (lengths == 0)).all()


def _random_unit_rows(rows: int, width: int, device: str | None = None) -> Tensor:
    return F.normalize(torch.randn(rows, width, device=device), dim=1)
