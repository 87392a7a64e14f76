"""CLIP and SigLIP as modules that open_clip's training loop can build and call."""

from typing import Unpack

import torch.distributed as dist
from torch import Tensor

from wcl_fast.losses.towers import clip_loss, siglip_loss
from wcl_fast.modules import Loss
from wcl_fast.options import Common
from wcl_kernels.problem import Scalar


class _OpenClipLoss(Loss):
    """`world_size` above 1 turns on `gather_distributed`.

    open_clip's other keywords choose among ways to divide the work. They are accepted
    and have no effect, as there is one way here, and it gives the whole batch's gradient.
    """

    def __init__(
        self,
        *,
        rank: int = 0,
        world_size: int = 1,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        use_horovod: bool = False,
        **common: Unpack[Common],
    ) -> None:
        if use_horovod:
            raise ValueError("use_horovod must be False, got True: ranks are gathered with torch.distributed")
        if world_size > 1 and not common.setdefault("gather_distributed", True):
            raise ValueError(f"world_size={world_size} needs gather_distributed=True, got False")
        super().__init__(common)
        self.rank, self.world_size = rank, world_size

    def _check_world(self) -> None:
        if self.world_size > 1:
            running = dist.get_world_size(self.options()["process_group"]) if dist.is_initialized() else 1
            if running != self.world_size:
                raise ValueError(f"world_size must match the process group's, {running}, got {self.world_size}")


class ClipLoss(_OpenClipLoss):
    """`clip_loss` as a module. A `logit_bias` cancels in the softmax, and gets a zero gradient."""

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        self._check_world()
        loss = clip_loss(image_features, text_features, logit_scale, **self.options())
        if isinstance(logit_bias, Tensor):
            loss = loss + 0 * logit_bias.sum()  # DDP expects a gradient for every parameter
        return {"contrastive_loss": loss} if output_dict else loss


class SigLipLoss(_OpenClipLoss):
    """`siglip_loss` as a module."""

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        self._check_world()
        bias = 0.0 if logit_bias is None else logit_bias
        loss = siglip_loss(image_features, text_features, logit_scale, bias, **self.options())
        return {"contrastive_loss": loss} if output_dict else loss
