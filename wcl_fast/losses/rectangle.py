"""What the functions of A anchors and C candidates share. The candidates are a call's extra negatives."""

import math
from typing import Any

import torch
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.call import NO_OPTIONS, Call, Logits
from wcl_fast._call.distributed import ONE_RANK
from wcl_fast._call.validation import Names
from wcl_kernels.maths import PairLoss, Record
from wcl_kernels.problem import TARGETS, Inputs


def check_embeddings(names: Names, inputs: Inputs) -> None:
    """The anchors, the candidates, and those of a second encoder if they have names."""
    for field in ("first", "negatives", "guide_first", "guide_negatives"):
        if (name := getattr(names, field)) is not None:
            validation.tensor(name, getattr(inputs, field), names.first, inputs.first)
            validation.embedding(name, getattr(inputs, field))
    validation.tensors(names, inputs)


def check_entries(name: str, x: Any, kind: str, rows_name: str, rows: Tensor) -> None:
    """If `x` is given, it must have an entry for each of the `rows`."""
    if x is not None:
        validation.entries(name, x, kind, rows_name, rows)
        if x.shape != (len(rows),):
            raise ValueError(f"{name} must have shape {(len(rows),)}, one per row of {rows_name}, got {tuple(x.shape)}")


def check_ids(anchor_ids: Any, candidate_ids: Any, anchors: Tensor, candidates: Tensor) -> None:
    if (anchor_ids is None) != (candidate_ids is None):
        only = "candidate_ids" if anchor_ids is None else "anchor_ids"
        raise ValueError(f"anchor_ids and candidate_ids must be given together, got only {only}")
    check_entries("anchor_ids", anchor_ids, "integer", "anchors", anchors)
    check_entries("candidate_ids", candidate_ids, "integer", "candidates", candidates)


def joined_ids(anchor_ids: Tensor | None, candidate_ids: Tensor | None) -> Tensor | None:
    return None if anchor_ids is None or candidate_ids is None else torch.cat([anchor_ids.long(), candidate_ids.long()])


def rows_at(x: Tensor, index: Tensor) -> Tensor:
    """An index out of range, where no check could read it, gives a row of NaN and so a result of NaN."""
    index = index.long()
    inside = index.clamp(0, len(x) - 1)
    return x.detach()[inside].where((inside == index)[:, None], math.nan)


def on_this_rank(call: Call) -> Call:
    """A call of this rank's anchors alone, against the candidates of all ranks that pool them.

    Any `target` then counts among those, and one that was out of range still is.
    """
    inputs: Any = call.inputs
    if inputs.candidate_bias is not None:
        inputs = inputs._replace(candidate_bias=inputs.candidate_bias.to(call.kind.dtype))
    if shards := call.kind.spread.negatives:
        bias, target = inputs.candidate_bias, inputs.target
        if target is not None:
            target = (target + shards.start).where((target >= 0) & (target < shards.size), -1)
        inputs = inputs._replace(
            negatives=shards.gather_with_grad(inputs.negatives.to(call.kind.dtype)),  # so the ranks add in float32
            guide_negatives=None if inputs.guide_negatives is None else shards.gather(inputs.guide_negatives),
            negative_ids=None if inputs.negative_ids is None else shards.gather(inputs.negative_ids),
            candidate_bias=None if bias is None else shards.gather_with_grad(bias),
            target=target,
        )
    return call.with_inputs(inputs, ONE_RANK)


def with_targets(local: Call, target: Tensor) -> Call:
    """A call on one rank, with each anchor's positive at that index of the candidates."""
    inputs: Any = local.inputs
    inputs = inputs._replace(
        second=rows_at(inputs.negatives, target),
        guide_second=None if inputs.guide_negatives is None else rows_at(inputs.guide_negatives, target),
        target=target.clamp(0, len(inputs.negatives) - 1),
    )
    return local.with_inputs(inputs, ONE_RANK)


def reduced(call: Call, local: Call, loss: PairLoss, logits: Logits, options: Record = NO_OPTIONS) -> Tensor:
    """The result of `call`, from a fast back end's losses for the `local` call that has its targets."""
    if call.samples is None or call.kind.reduction == "none":
        return local.fused(loss, TARGETS, logits, options)
    summing = local._replace(kind=local.kind._replace(reduction="sum"))
    return call.reduce(summing.fused(loss, TARGETS, logits, options).view(1, 1))
