"""lightly's decoupled losses and its `NTXentLoss`, in memory linear in the batch size. They do not need lightly.

The D of this DCL means *decoupled* (Yeh et al. 2022). It is not the *debiased* loss, which is `wcl_fast.DebiasedLoss`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import wcl_fast
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.validation import input_names
from wcl_fast.integrations import _rows
from wcl_fast.memory_bank import BankSize
from wcl_kernels.lengths import unit_rows
from wcl_kernels.problem import Inputs, Scalar

__all__ = ["DCLLoss", "DCLWLoss", "NTXentLoss", "negative_mises_fisher_weights"]

VIEWS = input_names(first="out0", second="out1")


class NTXentLoss(wcl_fast.NTXentLoss):
    """`wcl_fast.NTXentLoss`, with lightly's names for the two inputs.

    >>> from wcl_fast.integrations.lightly import NTXentLoss
    >>> NTXentLoss(temperature=0.5)(out0=torch.eye(4), out1=torch.eye(4))  # log(1 + 6/e²)
    tensor(0.5944)
    """

    def __init__(
        self,
        temperature: Scalar = 0.5,
        memory_bank_size: BankSize = 0,
        gather_distributed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(temperature, memory_bank_size, _checked_gathering(gather_distributed), **options)

    def forward(self, out0: Tensor, out1: Tensor, **per_batch: Any) -> Tensor:  # type: ignore[override]
        return super().forward(out0, out1, **per_batch)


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
        self.temperature, self.weight_fn = validation.scalar("temperature", temperature), weight_fn
        self.gather_distributed = _checked_gathering(gather_distributed)

    def forward(self, out0: Tensor, out1: Tensor) -> Tensor:
        """The mean loss of two [B, D] views."""
        common = {name: getattr(self, name) for name in ("backend", "precision", "workspace", "gather_distributed")}
        call = checked_call("DCLLoss", VIEWS, Inputs(out0, out1), {"temperature": self.temperature}, common)
        out0, out1, temperature = call.widened(out0), call.widened(out1), call.number(call.options["temperature"])
        both, ids = torch.cat([out0, out1]), _rows.sample_ids(call).repeat(2)
        log_sums = wcl_fast.logsumexp(
            both, both, temperature=temperature, anchor_ids=ids, candidate_ids=ids, **_rows.sum_keywords(call)
        )
        logits = self._weighted_cosines(unit_rows(out0), unit_rows(out1)) / temperature
        return call.reduce(log_sums.view(2, out0.shape[0]) - logits)

    def _weighted_cosines(self, out0: Tensor, out1: Tensor) -> Tensor:
        """Those of the positives: [B], or [2, B] where each view's anchors have their own weights."""
        cosines = (out0 * out1).sum(1)
        if self.weight_fn is None:
            return cosines
        weighted = torch.stack([cosines * self.weight_fn(out0, out1), cosines * self.weight_fn(out1, out0)])
        if weighted.shape[1:] != cosines.shape:
            raise ValueError(f"weight_fn must return shape ({cosines.shape[0]},), with one weight for each sample")
        return weighted


class DCLWLoss(DCLLoss):
    """`DCLLoss` with `negative_mises_fisher_weights`, which weigh a pair more the further apart its views are.

    >>> from wcl_fast.integrations.lightly import DCLWLoss
    >>> DCLWLoss(temperature=0.5, sigma=0.5)(torch.eye(4), torch.eye(4))  # all weights are 1
    tensor(-0.2082)
    """

    def __init__(self, temperature: Scalar = 0.1, sigma: float = 0.5, gather_distributed: bool = False) -> None:
        weight_fn = partial(negative_mises_fisher_weights, sigma=validation.above("sigma", sigma))
        super().__init__(temperature, weight_fn, gather_distributed)


def negative_mises_fisher_weights(out0: Tensor, out1: Tensor, sigma: float = 0.5) -> Tensor:
    """[B] weights, 2 − B · softmax(out0 · out1 / sigma), whose mean on each rank is 1. They carry no gradient.

    >>> from wcl_fast.integrations.lightly import negative_mises_fisher_weights
    >>> negative_mises_fisher_weights(torch.eye(2), torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
    tensor([0.2384, 1.7616])
    """
    shares = ((out0 * out1).sum(1).detach() / sigma).softmax(0)
    return 2 - shares.shape[0] * shares


def _checked_gathering(gather_distributed: bool) -> bool:
    if validation.flag("gather_distributed", gather_distributed) and not dist.is_available():
        raise ValueError("gather_distributed=True needs torch.distributed, which this build of PyTorch lacks")
    return gather_distributed
