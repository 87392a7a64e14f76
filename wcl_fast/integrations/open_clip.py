"""open_clip's losses, in memory linear in the batch size, and `patch`, which makes open_clip use them.

Each is a subclass of the original and has its signature. Their attributes `backend`, `precision`, `workspace` and
`even_batches` are the keywords listed in `wcl_fast`. A use that cannot be fused runs the original's code.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wcl_fast._call.arguments import refuse
from wcl_fast.integrations._overrides import overridden, warn_of_original
from wcl_fast.losses.distillation import distillation_loss
from wcl_fast.losses.towers import clip_loss, siglip_loss
from wcl_kernels.problem import Scalar

try:
    import open_clip
    from open_clip import loss as original
except ImportError as error:
    raise ImportError(f"{__name__} needs open_clip ({error}). Run: pip install open_clip_torch") from error

__all__ = ["ClipLoss", "DistillClipLoss", "SigLipLoss", "patch"]

_HOOKS = ("get_logits", "get_ground_truth", "_loss", "_chunked_loss", "_loss_chunk", "dist_loss")


def patch() -> None:
    """Make open_clip's training script, its tasks and `create_loss` build these losses from now on."""
    for loss in (ClipLoss, SigLipLoss, DistillClipLoss):
        for module in (open_clip, open_clip.loss, open_clip.factory):
            setattr(module, loss.__name__, loss)


class _DropIn(nn.Module):
    """What the losses share. It comes before open_clip's class among their bases."""

    backend, precision, workspace, even_batches = "auto", "auto", None, False
    _original: type
    rank: int
    world_size: int

    def get_logits(self, *arguments: Any, **keywords: Any) -> Any:
        warn_of_original(self, "open_clip", "a call of get_logits")
        return super().get_logits(*arguments, **keywords)  # type: ignore[misc]

    def _unfused(self, image: Tensor, text: Tensor, scale: Scalar, bias: Scalar | None) -> str | None:
        """Why only the original's code can serve this call, if that is so."""
        if getattr(self, "use_horovod", False):  # open_clip had this option before version 4
            return "use_horovod"
        if any(isinstance(x, Tensor) and x.numel() != 1 for x in (scale, bias)):
            return "a scale or a bias that is not one number"
        if image.dim() != 2 or image.shape != text.shape or (self.world_size <= 1 and not image.numel()):
            return f"features of shapes {tuple(image.shape)} and {tuple(text.shape)}"
        return overridden(self, self._original, _HOOKS)

    def _reads_rank(self) -> bool:
        """Whether the original's result depends on its `rank`."""
        return True

    def _keywords(self, features: Tensor) -> Any:
        """For our functions. Ranks are gathered as torch.distributed has them, so open_clip's settings must agree."""
        common = {name: getattr(self, name) for name in ("backend", "precision", "workspace", "even_batches")}
        if self.world_size > 1:
            common["gather_distributed"] = True
            rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
            if self.world_size != size or (self._reads_rank() and self.rank != rank):
                found = f"{rank} and {size}, got {self.rank} and {self.world_size}"
                refuse(ValueError(f"rank and world_size must be the process group's, {found}"), features, common)
        return common | {"normalize": False}


class _Softmax(_DropIn):
    """What the losses that derive from open_clip's `ClipLoss` share."""

    local_loss: bool
    gather_with_grad: bool
    labels: dict[torch.device, Tensor]

    def _unfused(self, image: Tensor, text: Tensor, scale: Scalar, bias: Scalar | None) -> str | None:
        for labels in self.labels.values():  # only a call of get_ground_truth, or the user, fills this cache
            first = len(labels) * self.rank if self.local_loss and self.world_size > 1 else 0
            if labels.tolist() != list(range(first, first + len(labels))):
                return "replaced labels"
        return super()._unfused(image, text, scale, bias)

    def _reads_rank(self) -> bool:
        return self.local_loss or not self.gather_with_grad

    def _finished(self, loss: Tensor, *biases: Scalar | None) -> Tensor:
        """The number that the original returns, from the loss of this rank's rows."""
        if self.world_size > 1 and not self.local_loss:
            total = loss.detach().clone()
            dist.all_reduce(total)
            loss = loss - loss.detach() + total / self.world_size
        # A bias cancels, but DDP expects a gradient for every parameter. Inductor may fold `0 * bias`, and lose a NaN.
        for bias in biases:
            if isinstance(bias, Tensor):
                loss = loss + bias.where(~bias.isfinite(), 0).sum().to(loss.dtype)
        return loss


class ClipLoss(_Softmax, original.ClipLoss):
    """CLIP's loss on the features as they are. Across ranks, the gradient is that of `gather_with_grad=True`.

    >>> from wcl_fast.integrations.open_clip import ClipLoss
    >>> ClipLoss()(torch.eye(4), torch.eye(4), 2.0, output_dict=True)  # log(1 + 3/e²)
    {'contrastive_loss': tensor(0.3408)}
    """

    _original = original.ClipLoss

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        if unfused := self._unfused(image_features, text_features, logit_scale, logit_bias):
            warn_of_original(self, "open_clip", unfused)
            return super().forward(image_features, text_features, logit_scale, logit_bias, output_dict)
        image, scale = _with_positive_scale(image_features, logit_scale)
        loss = self._finished(clip_loss(image, text_features, scale, **self._keywords(image)), logit_bias)
        return {"contrastive_loss": loss} if output_dict else loss


class DistillClipLoss(_Softmax, original.DistillClipLoss):
    """CLIP's loss, and the cross-entropy against a teacher's softmax in both directions. `dist_` marks the teacher's.

    >>> from wcl_fast.integrations.open_clip import DistillClipLoss
    >>> student, teacher = torch.eye(4), torch.ones(4, 9)
    >>> DistillClipLoss()(student, student, 2.0, teacher, teacher, 1.0)
    (tensor(0.3408), tensor(1.8408))
    """

    _original = original.DistillClipLoss

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        dist_image_features: Tensor,
        dist_text_features: Tensor,
        dist_logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        dist_logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
        student = image_features, text_features, logit_scale
        teacher = dist_image_features, dist_text_features, dist_logit_scale
        unfused = self._unfused(*student, logit_bias) or self._unfused(*teacher, dist_logit_bias)
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in teacher):
            unfused = "a teacher that requires a gradient"
        if unfused:
            warn_of_original(self, "open_clip", unfused)
            return super().forward(*student, *teacher, logit_bias, dist_logit_bias, output_dict)

        image, scale = _with_positive_scale(image_features, logit_scale)
        dist_image, dist_scale = _with_positive_scale(dist_image_features, dist_logit_scale)
        keywords = self._keywords(image)
        contrastive = self._finished(clip_loss(image, text_features, scale, **keywords), logit_bias)
        keywords |= {"temperature": 1 / scale, "teacher_temperature": 1 / dist_scale}
        of_images = distillation_loss(image, text_features, (dist_image, dist_text_features), **keywords)
        of_texts = distillation_loss(text_features, image, (dist_text_features, dist_image), **keywords)
        distill = self._finished((of_images + of_texts) / 2, logit_bias, dist_logit_bias)
        return {"contrastive_loss": contrastive, "distill_loss": distill} if output_dict else (contrastive, distill)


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
        if unfused := self._unfused(image_features, text_features, logit_scale, logit_bias):
            warn_of_original(self, "open_clip", unfused)
            return super().forward(image_features, text_features, logit_scale, logit_bias, output_dict)
        image, scale = _with_positive_scale(image_features, logit_scale)
        bias = 0.0 if logit_bias is None else _widened(logit_bias, image)
        loss = siglip_loss(image, text_features, scale, bias, **self._keywords(image))
        return {"contrastive_loss": loss} if output_dict else loss


def _widened(number: Scalar, features: Tensor) -> Scalar:
    """A tensor of any dtype and one element, as a 0-dim one in the dtype of the loss."""
    if not isinstance(number, Tensor):
        return number
    return number.reshape(()).to(torch.promote_types(features.dtype, torch.float32))


def _with_positive_scale(features: Tensor, scale: Scalar) -> tuple[Tensor, Scalar]:
    """Our losses need a scale above 0, so the features take any other. To ask a tensor would wait for its GPU."""
    scale = _widened(scale, features)
    if isinstance(scale, Tensor):
        return features * scale.where(scale <= 0, 1), scale.masked_fill(scale <= 0, 1)
    return (features * scale, 1.0) if scale <= 0 else (features, scale)
