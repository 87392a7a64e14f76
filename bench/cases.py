"""The case table: one row for each loss and variant. Tests, benchmarks and the audit all read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import wcl_fast

VIEWS, TOWERS = ("z1", "z2"), ("image", "text")


@dataclass(frozen=True)
class Case:
    name: str
    function: str
    module: str
    inputs: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    scale: str | None = "temperature"  # the keyword that sets the temperature
    anchors_per_row: int = 2
    jumps: bool = False  # the gradient is discontinuous in the cosines of ordinary inputs

    @property
    def trained(self) -> tuple[str, ...]:
        """The inputs that receive a gradient."""
        return self.inputs[:2] if self.function == "wcl_loss" else tuple(n for n in self.inputs if n != "labels")

    def keywords(self, temperature: float | Tensor | None = None) -> dict[str, Any]:
        """The case's options, at `temperature` if one is given and the loss has one."""
        if temperature is None or self.scale is None:
            return dict(self.options)
        return {**self.options, self.scale: temperature if self.scale == "temperature" else 1 / temperature}

    def __call__(self, inputs: Mapping[str, Any], temperature: float | Tensor | None = None, **options: Any) -> Tensor:
        return getattr(wcl_fast, self.function)(**inputs, **self.keywords(temperature) | options)

    def pairs(self, batch: int) -> int:
        """Entries of the matrix of cosines."""
        if self.inputs[0] in ("z1", "b1"):
            return 4 * batch**2
        return batch * (batch + (queue_size(batch) if "negatives" in self.inputs else 0))

    def make(
        self,
        batch: int,
        width: int,
        *,
        biased_width: int | None = None,
        clustered: bool = False,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
    ) -> dict[str, Tensor]:
        """Seeded inputs of uneven length. Clustered rows sit near one of a few centres, and nearer their partner."""
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        def draw(high: int, rows: int) -> Tensor:
            return torch.randint(high, (rows,), generator=generator, device=device)

        made: dict[str, Tensor] = {}
        for n, name in enumerate(self.inputs):
            rows = queue_size(batch) if name == "negatives" else batch
            if name == "labels":
                made[name] = draw(max(2, batch // 3), rows) * 7 - 5
                continue
            size = biased_width if biased_width and name in ("b1", "b2") and n >= 2 else width
            if n % 2 == 0:
                sample = normal(5, size)[draw(5, rows)] + 0.4 * normal(rows, size) if clustered else 0
            x = (sample + (0.4 if clustered else 1) * normal(rows, size)) * normal(rows, 1).mul(0.5).exp()
            made[name] = x.to(dtype).requires_grad_(name in self.trained)
        return made


def queue_size(batch: int) -> int:
    return batch + 3


_WCL = ("z1", "z2", "b1", "b2")
_SEMI_HARD = {"mining": "semi_hard"}
_SIGLIP = {"logit_scale": 10.0, "logit_bias": -10.0}

CASES = {
    case.name: case
    for case in (
        Case("wcl", "wcl_loss", "WCLLoss", _WCL),
        Case("wcl-distance", "wcl_loss", "WCLLoss", _WCL, {"difficulty": "distance"}),
        Case("bias", "bias_amplifying_loss", "BiasAmplifyingLoss", ("b1", "b2"), scale=None),
        Case("bias-mean", "bias_amplifying_loss", "BiasAmplifyingLoss", ("b1", "b2"), {"negatives": "mean"}, None),
        Case("nt-xent", "nt_xent_loss", "NTXentLoss", VIEWS),
        Case("dcl", "debiased_loss", "DebiasedLoss", VIEWS),
        Case("hcl", "hard_negative_loss", "HardNegativeLoss", VIEWS),
        Case("logistic", "nt_logistic_loss", "NTLogisticLoss", VIEWS),
        Case("logistic-semi-hard", "nt_logistic_loss", "NTLogisticLoss", VIEWS, _SEMI_HARD, jumps=True),
        Case("triplet", "margin_triplet_loss", "MarginTripletLoss", VIEWS, scale=None, jumps=True),
        Case("triplet-semi-hard", "margin_triplet_loss", "MarginTripletLoss", VIEWS, _SEMI_HARD, None, jumps=True),
        Case("info-nce", "info_nce_loss", "InfoNCELoss", ("query", "key"), anchors_per_row=1),
        Case("info-nce-queue", "info_nce_loss", "InfoNCELoss", ("query", "key", "negatives"), anchors_per_row=1),
        Case("clip", "clip_loss", "ClipLoss", TOWERS, {"logit_scale": 1 / 0.07}, "logit_scale"),
        Case("siglip", "siglip_loss", "SigLipLoss", TOWERS, _SIGLIP, "logit_scale", anchors_per_row=1),
        Case("supcon", "supcon_loss", "SupConLoss", ("embeddings", "labels"), anchors_per_row=1),
    )
}
