"""The supervised contrastive loss."""

from typing import Unpack

import torch
from torch import Tensor

from wcl_fast import reference
from wcl_fast._call import validation
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.call import Call, Logits
from wcl_fast._call.distributed import Spread
from wcl_fast._call.keywords import Common, exact_by_default
from wcl_fast._call.validation import input_names
from wcl_kernels.losses import labelled
from wcl_kernels.problem import ONE_SET, Inputs, Scalar

LABELLED = input_names(first="embeddings", ids="labels")


def supcon_loss(
    embeddings: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: Scalar = 0.1,
    mask: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """SupCon (Khosla et al. 2020): log Σ_{j≠i} exp(s_ij/t) − mean_p s_ip/t, over the rows p with anchor i's label.

    An anchor with no positive has loss 0 and is left out of the mean. As in pytorch-metric-learning,
    a batch with a single label has loss 0.

    Args:
        embeddings: [B, D], or [B, V, D] with V views of each sample.
        labels: [B] integers. With views they may be left out, and each sample is then a class.
        temperature: t, a number or a tensor with one element, which may be learnt.
        mask: [B]: see `wcl_fast`.
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Returns:
        The loss, or with `reduction="none"` [B] or [V·B] losses, those of the first view first.

    Example:
        >>> views = torch.randn(32, 2, 16)
        >>> with_views = wcl_fast.supcon_loss(views, temperature=0.5)
        >>> torch.allclose(with_views, wcl_fast.nt_xent_loss(views[:, 0], views[:, 1], temperature=0.5))
        True
    """
    inputs = Inputs(embeddings, mask=mask, ids=labels)
    keywords = exact_by_default(common)  # the positives' gradients cancel as a class becomes tight
    call = checked_call("supcon_loss", LABELLED, inputs, {"temperature": temperature}, keywords, with_views=True)
    t, views = call.options["temperature"], 1
    if embeddings.dim() == 3:
        views = embeddings.shape[1]
        call = _views_as_rows(call, views)
    elif labels is None:
        raise TypeError("labels must be a torch.Tensor unless embeddings is 3-D (batch, views, width), got None")

    if call.backend == "reference":
        losses = call.dense(reference.supcon, call.number(t))
    elif call.samples is None and call.kind.reduction != "none":
        return call.fused(labelled.SUPCON, ONE_SET, Logits(t))
    else:
        losses = call.per_anchor(labelled.SUPCON, ONE_SET, Logits(t))
    by_view = losses.view(embeddings.shape[0], views).T
    return call.reduce(by_view, _counted_anchors(call) if call.kind.reduction == "mean" else None)


def _views_as_rows(call: Call, views: int) -> Call:
    first, mask, labels = call.inputs.first, call.inputs.mask, call.inputs.ids
    validation.row_count("embeddings, with all its views,", call.batch * views)
    if labels is None:
        labels = torch.arange(first.shape[0], device=first.device) + (call.samples.start if call.samples else 0)

    def repeated(x: Tensor) -> Tensor:
        return x[:, None].expand(-1, views).flatten()

    inputs = Inputs(first.flatten(0, 1), mask=None if mask is None else repeated(mask), ids=repeated(labels))
    return call.with_inputs(inputs, Spread(call.samples and call.samples.repeated(views), None))


def _counted_anchors(call: Call) -> Tensor:
    """How many rows of all ranks have both a positive and a negative."""
    assert call.inputs.ids is not None
    labels, mask = call.everywhere(call.inputs.ids).contiguous(), call.inputs.mask
    classes = torch.searchsorted(labels.sort().values, labels)
    live = torch.ones_like(labels) if mask is None else call.everywhere(mask).long()
    sizes = torch.zeros_like(labels).index_add(0, classes, live)
    return (sizes * ((sizes > 1) & (sizes < live.sum()))).sum()
