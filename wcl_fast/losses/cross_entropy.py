"""The softmax cross-entropy of a few anchors against many candidates."""

import math
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call, refuse
from wcl_fast._call.call import Call, Logits
from wcl_fast._call.custom_ops import sum_rows, take_rows
from wcl_fast._call.keywords import Common
from wcl_fast._call.validation import input_names
from wcl_fast.losses import rectangle
from wcl_kernels.lengths import unit_rows
from wcl_kernels.losses import softmax
from wcl_kernels.problem import Inputs, Scalar

NAMES = input_names(first="anchors", negatives="candidates", ids="anchor_ids", candidate_bias="candidate_bias")


def cross_entropy_loss(
    anchors: Tensor,
    candidates: Tensor,
    target: Tensor,
    *,
    temperature: Scalar = 0.07,
    normalize: bool = True,
    label_smoothing: float = 0.0,
    candidate_bias: Tensor | None = None,
    anchor_ids: Tensor | None = None,
    candidate_ids: Tensor | None = None,
    ignore_index: int = -100,
    gather_candidates: bool = True,
    **common: Unpack[Common],
) -> Tensor:
    """`F.cross_entropy(cos / t + candidate_bias, target)`, without the matrix of logits.

    Args:
        anchors: [A, D], such as queries or users.
        candidates: [C, D], such as passages or a table of items.
        target: [A] indices into this rank's `candidates`. Several anchors may share one.
        temperature: t, a number or a tensor with one element, which may be learnt.
        normalize: False takes dot products in place of cosines.
        label_smoothing: The share of each target that is spread evenly over the anchor's candidates.
        candidate_bias: [C] numbers that are added to the logits, and may be learnt. −log p is the log-Q correction.
        anchor_ids, candidate_ids: [A] and [C] integers. A candidate with the anchor's id is left out, unless it is
            the target.
        ignore_index: An anchor with this target has no loss and no gradient, and a mean leaves it out. The mean
            over no anchors is 0.
        gather_candidates: Whether `gather_distributed` pools the ranks' candidates. Pass False for a table that
            every rank holds.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [A] losses.

    Example:
        >>> items = torch.eye(4)
        >>> wcl_fast.cross_entropy_loss(items[[2, 0]], items, torch.tensor([2, 0]), temperature=0.5)  # log(1 + 3/e²)
        tensor(0.3408)
    """
    try:
        rectangle.check_embeddings(NAMES, Inputs(anchors, negatives=candidates))
        rectangle.check_ids(anchor_ids, candidate_ids, anchors, candidates)
        rectangle.check_entries("candidate_bias", candidate_bias, "real", "candidates", candidates)
        validation.tensor("target", target, "anchors", anchors)
        rectangle.check_entries("target", target, "index", "anchors", anchors)
        ignored = validation.option("ignore_index", ignore_index)
        validation.indices("target", target, "candidates", len(candidates), ignored)
    except (TypeError, ValueError) as error:
        refuse(error, anchors, common)
    mask, ids = target.long() != ignored, rectangle.joined_ids(anchor_ids, candidate_ids)
    inputs = Inputs(anchors, negatives=candidates, mask=mask, ids=ids, candidate_bias=candidate_bias)
    options = {"temperature": temperature, "normalize": normalize, "label_smoothing": label_smoothing}
    as_given = {"anchors": anchors, "candidates": candidates, "target": target, "candidate_bias": candidate_bias}
    call = checked_call(
        "cross_entropy_loss",
        NAMES,
        inputs._replace(target=target.long().where(mask, 0)),
        options | {"ignore_index": ignored, "gather_candidates": gather_candidates},
        common,
        pool_negatives=gather_candidates,
        as_given=as_given | {"anchor_ids": anchor_ids, "candidate_ids": candidate_ids},
    )
    t, smoothing = call.options["temperature"], call.options["label_smoothing"]
    local = rectangle.on_this_rank(call)
    given: Any = local.inputs
    if smoothing:  # both parts of each gradient are added before it is rounded to its input's dtype
        wide = given._replace(first=call.widened(anchors), negatives=given.negatives.to(call.kind.dtype))
        local = local.with_inputs(wide, local.kind.spread)
    local = rectangle.with_targets(local, given.target)

    if call.backend == "reference":
        loss = call.reduce(local.dense(reference.cross_entropy, call.number(t), normalize, smoothing))
    else:
        loss = rectangle.reduced(call, local, softmax.SOFTMAX, Logits(t, normalize=normalize))
        if smoothing:
            loss = loss + smoothing * call.reduce(call.masked(_lead_over_the_mean(local)[None]))
    table = given.negatives.detach()
    return call.nan_unless_finite(loss, torch.linalg.vector_norm(table, math.inf) if len(table) else table)


def _lead_over_the_mean(local: Call) -> Tensor:
    """How far each target's logit is above the mean of its anchor's logits. That needs only the mean candidate."""
    inputs: Any = local.inputs
    anchors, candidates = [unit_rows(x) if local.options["normalize"] else x for x in (inputs.first, inputs.negatives)]
    bias = torch.zeros_like(candidates[:, 0]) if inputs.candidate_bias is None else inputs.candidate_bias
    total_bias, count = _sum_of_remaining(torch.stack([bias, torch.ones_like(bias)], 1), inputs).unbind(1)
    mean = _sum_of_remaining(candidates, inputs) / count.detach()[:, None]
    lead = (anchors * (take_rows(candidates, inputs.target) - mean)).sum(1) / local.number(local.options["temperature"])
    lead = lead + (take_rows(bias[:, None], inputs.target)[:, 0] - total_bias / count.detach())
    return lead * (count > 1)  # a target that is alone is the mean, and its two gradients would not cancel exactly


def _sum_of_remaining(rows: Tensor, inputs: Any) -> Tensor:
    """For each anchor, the sum of the candidates' `rows` that the ids do not leave out.

    They are summed by id, and an anchor adds the sums before and after its own. Subtracting would lose digits.
    """
    if inputs.ids is None or not len(inputs.ids):
        return rows.sum(0, keepdim=True)
    ordered, last = inputs.ids.sort().values, len(inputs.ids)  # the last group has the ids of no anchor
    own = torch.searchsorted(ordered, inputs.ids)
    group = torch.searchsorted(ordered, inputs.negative_ids).clamp_max(last - 1)
    group = group.where(ordered[group] == inputs.negative_ids, last)
    by_group = sum_rows(rows, group, last + 1)
    before, after = F.pad(by_group[:-2].cumsum(0), (0, 0, 1, 0)), by_group[1:].flip(0).cumsum(0).flip(0)
    target_stays = (group[inputs.target] == own)[:, None]
    return take_rows(before + after, own) + take_rows(rows, inputs.target).where(target_stays, 0)
