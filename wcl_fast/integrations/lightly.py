"""lightly's decoupled losses and its `NTXentLoss`, in memory linear in the batch size.

They need lightly only for a use that cannot be fused, which runs its code with one warning.

The D of this DCL means *decoupled* (Yeh et al. 2022). It is not the *debiased* loss, which is `wcl_fast.DebiasedLoss`.
"""

import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import wcl_fast
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.dynamo import constant_when_compiled
from wcl_fast._call.validation import input_names
from wcl_fast.integrations import _rows
from wcl_fast.integrations._overrides import (
    changed_cross_entropy,
    is_plain,
    not_one_float,
    overridden,
    overridden_in_classes,
    warn_of_original,
)
from wcl_fast.memory_bank import BankSize, MemoryBank
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs, Scalar

__all__ = ["DCLLoss", "DCLWLoss", "NTXentLoss"]

VIEWS = input_names(first="out0", second="out1")


class NTXentLoss(wcl_fast.NTXentLoss):
    """`wcl_fast.NTXentLoss`, with lightly's attributes and its names for the two inputs.

    >>> from wcl_fast.integrations.lightly import NTXentLoss
    >>> NTXentLoss(temperature=0.5)(out0=torch.eye(4), out1=torch.eye(4))  # log(1 + 6/e²)
    tensor(0.5944)
    """

    eps = 1e-8  # lightly's least temperature

    def __init__(
        self,
        temperature: Scalar = 0.5,
        memory_bank_size: BankSize = 0,
        gather_distributed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(temperature, memory_bank_size, _checked_gathering(gather_distributed), **options)
        self._add_lightlys_attributes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "cross_entropy"):  # pickled by an earlier release
            self._add_lightlys_attributes()

    def _add_lightlys_attributes(self) -> None:
        self.cross_entropy = nn.CrossEntropyLoss()
        if self.memory_bank is not None:
            self.memory_bank.gather_distributed = bool(self.gather_distributed)

    def forward(self, out0: Tensor, out1: Tensor, **per_batch: Any) -> Tensor:  # type: ignore[override]
        unfused = (
            _patched("NTXentLoss")
            or changed_cross_entropy(self, "cross_entropy")
            or not_one_float(self, "temperature")
            or self._unfused_bank()
        )
        has_unit_rows = unfused is not None or self.memory_bank is None or self.memory_bank.rows_are_unit()
        if isinstance(has_unit_rows, Tensor):  # too late to run lightly's code, which does not normalise the bank
            return super().forward(out0, out1, **per_batch) * torch.where(has_unit_rows, 1.0, math.nan)
        if not has_unit_rows:
            unfused = "a memory bank that was given rows of other lengths than 1"
        if unfused is None:
            return super().forward(out0, out1, **per_batch)
        only_ours = per_batch | {"pair_weight": self.pair_weight, "process_group": self.process_group}
        only_ours["reduction"] = None if self.reduction == "mean" else self.reduction
        if given := [name for name, value in only_ours.items() if value is not None]:
            raise ValueError(f"{unfused} needs lightly's code, which has no {' or '.join(given)}")
        original = _original(self, unfused).NTXentLoss(gather_distributed=self.gather_distributed)
        attributes = {name: getattr(self, name) for name in ("temperature", "gather_distributed", "cross_entropy")}
        bank = original.memory_bank if self.memory_bank is None else self.memory_bank
        return type(original).forward(SimpleNamespace(memory_bank=bank, **attributes), out0, out1)

    def _unfused_bank(self) -> str | None:
        bank = self.memory_bank
        if bank is None:
            return None
        if not is_plain(bank, MemoryBank, ["_dequeue_and_enqueue"]) or not bank.feature_dim_first:
            return "a replaced memory_bank"
        if bank.gather_distributed != self.gather_distributed:
            return "a memory bank with its own gather_distributed"
        return None


class DCLLoss(nn.Module):
    """The decoupled loss: NT-Xent without the positive in its denominator. A batch of one sample gives −∞.

    Args:
        temperature: t, a number or a tensor with one element, which may be learnt.
        weight_fn: Takes the unit rows of the anchors' view and of the other view, and returns [B] weights for the
            positives' logits.
        gather_distributed: Draw the negatives from every rank.

    Attributes:
        backend, precision, workspace: As the keywords listed in `wcl_fast`. Assign to them to change them.

    Example:
        >>> from wcl_fast.integrations.lightly import DCLLoss
        >>> DCLLoss(temperature=0.5)(torch.eye(4), torch.eye(4))  # log 6 − 2
        tensor(-0.2082)
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def __init__(
        self,
        temperature: Scalar = 0.1,
        weight_fn: Callable[[Tensor, Tensor], Tensor] | None = None,
        gather_distributed: bool = False,
    ) -> None:
        super().__init__()
        if weight_fn is not None and not callable(weight_fn):
            raise TypeError(f"weight_fn must be a function of the two views, got {validation.shown(weight_fn)}")
        self.temperature, self.weight_fn = temperature, weight_fn
        if not not_one_float(self, "temperature"):
            validation.scalar("temperature", temperature)
        self.gather_distributed = _checked_gathering(gather_distributed)

    def forward(self, out0: Tensor, out1: Tensor) -> Tensor:
        """The mean loss of two [B, D] views."""
        if unfused := overridden(self, DCLLoss, ["_loss"]) or _patched("DCLLoss") or not_one_float(self, "temperature"):
            return _original(self, unfused).DCLLoss.forward(self, out0, out1)
        common = {name: getattr(self, name) for name in ("backend", "precision", "workspace", "gather_distributed")}
        call = checked_call("DCLLoss", VIEWS, Inputs(out0, out1), {"temperature": self.temperature}, common)
        out0, out1, temperature = call.widened(out0), call.widened(out1), call.number(call.options["temperature"])
        cosines = self._weighted_cosines(unit_rows(out0), unit_rows(out1))
        if cosines.shape[1:] != out0.shape[:1]:
            unfused = "a weight_fn that does not return one weight for each sample"
            return _original(self, unfused).DCLLoss.forward(self, out0, out1)
        both, ids = torch.cat([out0, out1]), _rows.sample_ids(call).repeat(2)
        log_sums = wcl_fast.logsumexp(
            both, both, temperature=temperature, anchor_ids=ids, candidate_ids=ids, **_rows.sum_keywords(call)
        )
        return call.reduce(log_sums.view(2, out0.shape[0]) - cosines / temperature)

    def _weighted_cosines(self, out0: Tensor, out1: Tensor) -> Tensor:
        """Those of the positives: [1, B], or [2, B] where each view's anchors have their own weights."""
        cosines = (out0 * out1).sum(1)
        if self.weight_fn is None:
            return cosines[None]
        return torch.stack([cosines * self.weight_fn(out0, out1), cosines * self.weight_fn(out1, out0)])

    def _loss(self, out0: Tensor, out1: Tensor, out0_all: Tensor, out1_all: Tensor) -> Tensor:
        """lightly's loss of one view's anchors, for a subclass to call."""
        return _original(self, "a call of _loss").DCLLoss._loss(self, out0, out1, out0_all, out1_all)


class DCLWLoss(DCLLoss):
    """`DCLLoss` with the weights 2 − B · softmax(cos / sigma), which weigh a pair more the further apart its views are.

    >>> from wcl_fast.integrations.lightly import DCLWLoss
    >>> DCLWLoss(temperature=0.5, sigma=0.5)(torch.eye(4), torch.eye(4))  # all weights are 1
    tensor(-0.2082)
    """

    def __init__(self, temperature: Scalar = 0.1, sigma: float = 0.5, gather_distributed: bool = False) -> None:
        weight_fn = partial(negative_mises_fisher_weights, sigma=validation.above("sigma", sigma))
        super().__init__(temperature, weight_fn, gather_distributed)


def negative_mises_fisher_weights(out0: Tensor, out1: Tensor, sigma: float = 0.5) -> Tensor:
    """[B] weights whose mean on each rank is 1. They carry no gradient. A pickled `DCLWLoss` holds this name."""
    shares = ((out0 * out1).sum(1).detach() / sigma).softmax(0)
    return 2 - shares.shape[0] * shares


@constant_when_compiled
def _patched(name: str) -> str | None:
    """A phrase that names a method which was replaced in lightly's own class, if a program has imported that."""
    theirs = getattr(sys.modules.get("lightly.loss"), name, None)
    if theirs is None or theirs.__module__.startswith("wcl_fast."):  # the program may have put ours in its place
        return None
    hook = overridden_in_classes(theirs, theirs, ("forward", "_loss"))
    return hook and f"an overridden {hook}"


def _original(loss: nn.Module, unfused: str) -> Any:
    """`lightly.loss`, after the warning that its code runs."""
    try:
        module = importlib.import_module("lightly.loss")
    except ImportError as error:
        raise ImportError(f"{unfused} needs lightly's own code ({error}). Run: pip install lightly") from error
    warn_of_original(loss, "lightly", unfused)
    return module


def _checked_gathering(gather_distributed: bool) -> bool:
    if validation.flag("gather_distributed", gather_distributed) and not dist.is_available():
        raise ValueError("gather_distributed=True needs torch.distributed, which this build of PyTorch lacks")
    return gather_distributed
