"""open_clip's losses, in memory linear in the batch size, and `patch`, which makes open_clip use them.

Each is a subclass of the original and has its signature. Their attributes `backend`, `precision`, `workspace` and
`even_batches` are the keywords listed in `wcl_fast`.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from wcl_fast._call.arguments import refuse
from wcl_fast.integrations._overrides import refuse_overrides
from wcl_fast.losses.towers import clip_loss, siglip_loss
from wcl_kernels.problem import Scalar

try:
    import open_clip
    from open_clip import loss as original
except ImportError as error:
    raise ImportError(f"{__name__} needs open_clip ({error}). Run: pip install open_clip_torch") from error

__all__ = ["ClipLoss", "SigLipLoss", "patch"]

_HOOKS = ("get_logits", "get_ground_truth", "_loss", "_chunked_loss", "_loss_chunk")


def patch() -> None:
    """Make open_clip's training script, its tasks and `create_loss` build these losses from now on."""
    for loss in (ClipLoss, SigLipLoss):
        for module in (open_clip, open_clip.loss, open_clip.factory):
            setattr(module, loss.__name__, loss)


class _DropIn(nn.Module):
    """What the losses share. It comes before open_clip's class among their bases."""

    backend, precision, workspace, even_batches = "auto", "auto", None, False
    rank: int
    world_size: int
    _original: type  # kept here, since `patch` replaces it in open_clip

    def _keywords(self, features: Tensor, *, reads_rank: bool = True) -> Any:
        """For our functions. Ranks are gathered as torch.distributed has them, so open_clip's settings must agree."""
        refuse_overrides(self, self._original, _HOOKS, "Keep open_clip's class")
        common = {name: getattr(self, name) for name in ("backend", "precision", "workspace", "even_batches")}
        if self.world_size > 1:
            common["gather_distributed"] = True
            rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
            if self.world_size != size or (reads_rank and self.rank != rank):
                found = f"{rank} and {size}, got {self.rank} and {self.world_size}"
                refuse(ValueError(f"rank and world_size must be the process group's, {found}"), features, common)
        return common | {"normalize": False}


class ClipLoss(_DropIn, original.ClipLoss):
    """CLIP's loss on the features as they are. Across ranks, the gradient is that of `gather_with_grad=True`.

    >>> from wcl_fast.integrations.open_clip import ClipLoss
    >>> ClipLoss()(torch.eye(4), torch.eye(4), 2.0, output_dict=True)  # log(1 + 3/e²)
    {'contrastive_loss': tensor(0.3408)}
    """

    _original = original.ClipLoss
    local_loss: bool
    gather_with_grad: bool

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        keywords = self._keywords(image_features, reads_rank=self.local_loss or not self.gather_with_grad)
        loss = clip_loss(image_features, text_features, logit_scale, **keywords)
        if isinstance(logit_bias, Tensor):
            # It cancels, but DDP expects a gradient for every parameter. Inductor may fold `0 * bias`, and lose a NaN.
            loss = loss + logit_bias.where(~logit_bias.isfinite(), 0).sum().to(loss.dtype)
        return {"contrastive_loss": loss} if output_dict else loss


class SigLipLoss(_DropIn, original.SigLipLoss):
    """SigLIP's loss on the features as they are. `dist_impl` and `chunk_size` only divide the original's work.

    >>> from wcl_fast.integrations.open_clip import SigLipLoss
    >>> SigLipLoss()(torch.eye(4), torch.eye(4), 10.0, -10.0)
    tensor(0.6933)
    """

    _original = original.SigLipLoss

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        bias = 0.0 if logit_bias is None else logit_bias
        loss = siglip_loss(image_features, text_features, logit_scale, bias, **self._keywords(image_features))
        return {"contrastive_loss": loss} if output_dict else loss
