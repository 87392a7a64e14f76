"""What the losses that are built on `logsumexp` do in PyTorch, a row at a time."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from wcl_fast._call.call import Call
from wcl_kernels.lengths import unit_rows


def sum_keywords(call: Call) -> dict[str, Any]:
    """For further calls on a call's widened rows, whose dtype no longer shows that they came in half precision.

    Rows are widened first so that the parts of their gradient, which nearly cancel, are added before any rounding.
    """
    kind = call.kind
    precision = "fast" if kind.may_round(call.inputs.first.device) else "exact"
    keywords = {"backend": kind.backend, "precision": precision, "workspace": kind.workspace}
    return keywords | {"gather_distributed": call.samples is not None}


def sample_ids(call: Call) -> Tensor:
    """The place of each of this rank's samples in the batch of all ranks."""
    first = call.inputs.first
    return torch.arange(first.shape[0], device=first.device) + (call.samples.start if call.samples else 0)


def paired_similarities(first: Tensor, second: Tensor, normalize: bool = True) -> Tensor:
    """The cosine, or the dot product, of each row with the same row of the other tensor."""
    return (unit_rows(first) * unit_rows(second) if normalize else first * second).sum(1)


def with_more_negatives(losses: Tensor, positive_logits: Tensor, log_sums: Iterable[Tensor]) -> Tensor:
    """Softmax losses whose denominators gain further sums. Empty sums, which are −∞, change nothing."""
    return functools.reduce(torch.logaddexp, [log_sum - positive_logits for log_sum in log_sums], losses)
