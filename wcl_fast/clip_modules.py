"""CLIP and SigLIP as modules. The drop-ins for open_clip's classes are in `wcl_fast.integrations.open_clip`."""

from collections.abc import Iterable
from typing import Any, Never, Unpack

from torch import Tensor

from wcl_fast._call.keywords import Common
from wcl_fast.losses.towers import clip_loss, siglip_loss
from wcl_fast.modules import Loss
from wcl_kernels.problem import Scalar

_OF_OPEN_CLIP = {"local_loss", "gather_with_grad", "cache_labels", "rank", "world_size", "use_horovod", "dist_impl"}
_OF_OPEN_CLIP |= {"chunk_size", "logit_bias", "output_dict"}


class _TwoTowers(Loss):
    def __init__(
        self, *refused: Never, normalize: bool = True, same_id: str = "skip", **common: Unpack[Common]
    ) -> None:
        self._refuse_open_clips(refused, common)
        super().__init__(common, normalize=normalize, same_id=same_id)

    def _refuse_open_clips(self, positional: tuple[Any, ...], keywords: Iterable[str]) -> None:
        found = [name for name in keywords if name in _OF_OPEN_CLIP]
        if positional or found:
            name = "SigLipLoss" if isinstance(self, SigLipLoss) else "ClipLoss"
            raise TypeError(
                f"wcl_fast.{name} does not take {found[0] if found else 'this positional argument'}. Its options are "
                "keywords, and the scale goes to forward. For open_clip's arguments, write: "
                f"from wcl_fast.integrations.open_clip import {name}"
            )


class ClipLoss(_TwoTowers):
    """`clip_loss` as a module, with its arguments and shapes. Its options are keywords, and the scale goes to forward.

    >>> criterion, features = wcl_fast.ClipLoss(same_id="positive"), torch.eye(4)
    >>> criterion(features, features, 2.0, ids=torch.tensor([7, 7, 8, 9]))
    tensor(0.8408)
    """

    def forward(
        self, image_features: Tensor, text_features: Tensor, logit_scale: Scalar, *refused: Never, **per_batch: Any
    ) -> Tensor:
        self._refuse_open_clips(refused, per_batch)
        return clip_loss(image_features, text_features, logit_scale, **self.options(), **per_batch)


class SigLipLoss(_TwoTowers):
    """`siglip_loss` as a module, with its arguments and shapes. The scale and the bias go to forward.

    >>> features, mask = torch.eye(4), torch.tensor([True, True, True, False])
    >>> wcl_fast.SigLipLoss(reduction="none")(features, features, 10.0, -10.0, mask=mask)
    tensor([0.6932, 0.6932, 0.6932, 0.0000])
    """

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar = 0.0,
        *refused: Never,
        **per_batch: Any,
    ) -> Tensor:
        self._refuse_open_clips(refused, per_batch)
        return siglip_loss(image_features, text_features, logit_scale, logit_bias, **self.options(), **per_batch)
