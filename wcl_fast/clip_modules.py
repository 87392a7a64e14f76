"""CLIP and SigLIP as modules that open_clip's training loop can build and call.

open_clip's `local_loss`, `gather_with_grad`, `cache_labels`, `dist_impl` and `chunk_size` choose among ways to divide
the work. They are kept as attributes and have no effect: the one way here gives the whole batch's gradient.
"""

from typing import Any, NoReturn, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast._call import validation
from wcl_fast._call.keywords import Common
from wcl_fast.losses.towers import clip_loss, siglip_loss
from wcl_fast.modules import Loss
from wcl_kernels.problem import Scalar

_OTHER_LOGITS = (
    "Change the features, the scale or the bias before the call, or pass `mask`, `ids` or `candidate_weight` to forward"
)
# The methods that open_clip's forward calls, each with what to do in place of overriding it.
_HOOKS = {
    "get_ground_truth": 'To mark further pairs as matches, build it with same_id="positive" and pass `ids` to forward',
    "get_logits": _OTHER_LOGITS,
    "_loss": _OTHER_LOGITS,
    "_chunked_loss": _OTHER_LOGITS,
    "_loss_chunk": _OTHER_LOGITS,
}


class _OpenClipLoss(Loss):
    """What the two losses share: open_clip's attributes, its ranks, and the refusal of its hooks."""

    gather_distributed: bool

    def __init__(self, common: Common, own: dict[str, Any], *, rank: int, world_size: int, use_horovod: bool) -> None:
        for hook in _HOOKS:
            if getattr(type(self), hook, None) is not getattr(_OpenClipLoss, hook, None):
                raise TypeError(self._refusal(hook, "overrides"))
        if use_horovod:
            raise ValueError("use_horovod must be False, got True: ranks are gathered with torch.distributed")
        common.setdefault("gather_distributed", world_size > 1)
        super().__init__(common, **own)
        self.rank, self.world_size, self.use_horovod = rank, world_size, use_horovod
        self.prev_num_logits = 0  # open_clip's cache of labels, which stays empty
        self.labels: dict[torch.device, Tensor] = {}
        self._check_gathering()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _HOOKS:
            raise TypeError(self._refusal(name, "is given its own"))
        super().__setattr__(name, value)

    def get_logits(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refused, as the matrix of logits is never formed."""
        raise NotImplementedError(self._refusal("get_logits", "was asked for"))

    def get_ground_truth(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refused, as there is no matrix of logits to label."""
        raise NotImplementedError(self._refusal("get_ground_truth", "was asked for"))

    def _refusal(self, hook: str, verb: str) -> str:
        return (
            f"{type(self).__name__} {verb} {hook}, which wcl_fast never calls: it forms no matrix of logits or labels. "
            f"{_HOOKS[hook]}. For anything else, keep open_clip's class"
        )

    def _check_gathering(self) -> None:
        if self.world_size > 1 and not self.gather_distributed:
            raise ValueError(f"world_size={self.world_size} needs gather_distributed=True, got False")

    def _check_world(self) -> None:
        self._check_gathering()
        if self.world_size > 1:
            running = dist.get_world_size(self.options()["process_group"]) if dist.is_initialized() else 1
            if running != self.world_size:
                raise ValueError(f"world_size must match the process group's, {running}, got {self.world_size}")


class ClipLoss(_OpenClipLoss):
    """`clip_loss` as a module, with the arguments of open_clip's class.

    Args:
        local_loss, gather_with_grad, cache_labels, rank, dist_impl, chunk_size: Kept as attributes, with no effect.
        world_size: Above 1 it turns on `gather_distributed`, and must be the size of the process group.
        use_horovod: Must be False.
        normalize: False takes dot products, as open_clip does. On unit rows both give the same loss.
        same_id: Samples with the anchor's id are left out ("skip"), or share its target evenly ("positive").
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Example:
        >>> criterion, features = wcl_fast.ClipLoss(same_id="positive"), torch.eye(4)
        >>> criterion(features, features, 2.0, output_dict=True)  # log(1 + 3/e²)
        {'contrastive_loss': tensor(0.3408)}
        >>> criterion(features, features, 2.0, ids=torch.tensor([7, 7, 8, 9]))
        tensor(0.8408)
    """

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        use_horovod: bool = False,
        *,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        normalize: bool = True,
        same_id: str = "skip",
        **common: Unpack[Common],
    ) -> None:
        own = {"normalize": normalize, "same_id": same_id}
        super().__init__(common, own, rank=rank, world_size=world_size, use_horovod=use_horovod)
        self.local_loss, self.gather_with_grad, self.cache_labels = local_loss, gather_with_grad, cache_labels
        self.dist_impl, self.chunk_size = dist_impl, chunk_size

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
        **per_batch: Any,
    ) -> Tensor | dict[str, Tensor]:
        """The loss, or with `reduction="none"` [2B] losses, those of the images first.

        Args:
            image_features, text_features: [B, D].
            logit_scale: 1/t, already exponentiated: a number or a tensor with one element, which may be learnt.
            logit_bias: One number too. It cancels in the softmax, and gets a zero gradient.
            output_dict: Return `{"contrastive_loss": loss}`.
            **per_batch: `mask`, `ids` and `candidate_weight`, [B] each: see `wcl_fast`.
        """
        self._check_world()
        bias = None if logit_bias is None else validation.OPTIONS["logit_bias"]("logit_bias", logit_bias)
        loss = clip_loss(image_features, text_features, logit_scale, **self.options(), **per_batch)
        if isinstance(bias, Tensor):
            # DDP expects a gradient for every parameter. Inductor may fold `0 * bias`, and so lose a NaN.
            loss = loss + bias.where(~bias.isfinite(), 0).sum().to(loss.dtype)
        return {"contrastive_loss": loss} if output_dict else loss


class SigLipLoss(_OpenClipLoss):
    """`siglip_loss` as a module, with the arguments of open_clip's class.

    Args:
        cache_labels, rank, dist_impl, chunk_size, local_loss, gather_with_grad: Kept as attributes, with no effect.
        world_size: Above 1 it turns on `gather_distributed`, and must be the size of the process group.
        use_horovod: Must be False.
        normalize: False takes dot products, as open_clip does. On unit rows both give the same loss.
        same_id: Pairs with one id are left out ("skip"), or labelled as matches ("positive").
        **common: `reduction`, `backend` and the other keywords listed in `wcl_fast`.

    Example:
        >>> features, mask = torch.eye(4), torch.tensor([True, True, True, False])
        >>> wcl_fast.SigLipLoss(reduction="none")(features, features, 10.0, -10.0, mask=mask)
        tensor([0.6932, 0.6932, 0.6932, 0.0000])
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        *,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        use_horovod: bool = False,
        normalize: bool = True,
        same_id: str = "skip",
        **common: Unpack[Common],
    ) -> None:
        own = {"normalize": normalize, "same_id": same_id}
        super().__init__(common, own, rank=rank, world_size=world_size, use_horovod=use_horovod)
        self.local_loss, self.gather_with_grad, self.cache_labels = local_loss, gather_with_grad, cache_labels
        self.dist_impl, self.chunk_size = dist_impl or "gather", chunk_size

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
        **per_batch: Any,
    ) -> Tensor | dict[str, Tensor]:
        """The loss, or with `reduction="none"` [B] losses, one for each image.

        Args:
            image_features, text_features: [B, D].
            logit_scale, logit_bias: A pair's logit is logit_scale · cos + logit_bias. Each is a number or a tensor
                with one element, which may be learnt. The scale is already exponentiated, and no bias means 0.
            output_dict: Return `{"contrastive_loss": loss}`.
            **per_batch: `mask`, `ids` and `candidate_weight`, [B] each: see `wcl_fast`.
        """
        self._check_world()
        bias = 0.0 if logit_bias is None else logit_bias
        loss = siglip_loss(image_features, text_features, logit_scale, bias, **self.options(), **per_batch)
        return {"contrastive_loss": loss} if output_dict else loss
