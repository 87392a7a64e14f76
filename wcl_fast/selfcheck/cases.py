"""The case table: one row for each loss, variant and form.

The tests, the benchmarks, the audit and `python -m wcl_fast` all read it, so a new loss needs only its row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import wcl_fast
from wcl_fast import op
from wcl_fast.selfcheck import baselines

VIEWS, TOWERS, RETRIEVAL = ("z1", "z2"), ("image", "text"), ("query", "key")
RECTANGLE = ("anchors", "candidates")
STACKED = 3  # negatives for each query, or views of each sample, where an input is 3-D
_TUPLES = ("guide", "values", "teacher")


@dataclass(frozen=True)
class Case:
    name: str
    function: str  # its name in `wcl_fast`, and in `baselines` if it has a dense formula there
    module: str | None
    inputs: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    scale: str | None = "temperature"  # the keyword that sets the temperature
    anchors_per_row: int = 2
    candidates_per_row: int = 1  # in an input named "candidates"
    jumps: bool = False  # the gradient is discontinuous in the cosines of ordinary inputs
    per_batch: tuple[str, ...] = ()  # keywords that are tensors; the parts of a tuple are guide_0, guide_1 and so on
    stacked: str | None = None  # the input that is 3-D
    frozen: tuple[str, ...] = ()  # the inputs that receive no gradient
    widths: tuple[int, ...] = (128,)  # at which `python -m wcl_fast` checks it
    is_form: bool = False  # of another row, whose baseline does not serve it

    @property
    def trained(self) -> tuple[str, ...]:
        """The inputs that receive a gradient."""
        return tuple(name for name in self.inputs if name not in (*self.frozen, "labels"))

    @property
    def baseline(self) -> Callable[..., Tensor] | None:
        """The dense formula to race, if there is one. It takes the options and the inputs by name."""
        return None if self.is_form else getattr(baselines, self.function, None)

    def keywords(self, temperature: float | Tensor | None = None) -> dict[str, Any]:
        """The case's options, at `temperature` if one is given and the loss has one."""
        if temperature is None or self.scale is None:
            return dict(self.options)
        return {**self.options, self.scale: temperature if self.scale == "temperature" else 1 / temperature}

    def __call__(self, inputs: Mapping[str, Any], temperature: float | Tensor | None = None, **options: Any) -> Tensor:
        keywords = {name: x for name, x in inputs.items() if name.rpartition("_")[0] not in _TUPLES}
        for keyword in _TUPLES:
            if parts := [x for name, x in inputs.items() if name.startswith(f"{keyword}_")]:
                keywords[keyword] = parts
        if self.function == "positive_rank":
            options = {name: value for name, value in options.items() if name not in ("precision", "workspace")}
        if self.function == "logsumexp" and keywords["anchors"].element_size() == 2:
            options.setdefault("precision", "fast")  # in half precision, it must be asked for by name
        return getattr(wcl_fast, self.function)(**self.keywords(temperature) | keywords | options)

    def learnt_scalars(self, device: str | torch.device = "cpu") -> dict[str, Tensor]:
        """Further inputs: the scale and the bias as tensors with gradients, where people learn them."""
        names = [name for name in self.options if name.startswith("logit_")]
        return {name: torch.tensor(self.options[name], device=device, requires_grad=True) for name in names}

    def pairs(self, batch: int) -> int:
        """Entries of the matrix of cosines."""
        if self.inputs[0] in ("z1", "b1", "embeddings"):
            return (self.anchors_per_row * batch) ** 2
        keys = self.candidates_per_row * batch if self.options.get("in_batch", True) else 0
        return batch * (keys + (STACKED if self.stacked else queue_size(batch) if "negatives" in self.inputs else 0))

    def unwritten(
        self, batch: int, width: int, guide_width: int | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> dict[str, Tensor]:
        """Inputs for a step that is only counted or estimated, and so reads no embedding."""

        def widened(name: str, x: Tensor) -> Tensor:
            size = guide_width if guide_width and name.startswith("guide") else width
            return x.new_empty(*x.shape[:-1], size).requires_grad_(x.requires_grad)

        return {name: widened(name, x) if x.dim() > 1 else x for name, x in self.make(batch, 1, dtype=dtype).items()}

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
        columns = self.candidates_per_row * batch
        sample: Any = 0
        for n, name in enumerate(self.inputs):
            rows = STACKED * batch if name == self.stacked else queue_size(batch) if name == "negatives" else batch
            if name == "labels":
                made[name] = draw(max(2, batch // 3), rows) * 7 - 5
                continue
            if name == "candidate_bias":
                made[name] = normal(columns).requires_grad_()
                continue
            size = biased_width if biased_width and name in ("b1", "b2") and n >= 2 else width
            if n % 2 == 0:
                sample = normal(5, size)[draw(5, rows)] + 0.4 * normal(rows, size) if clustered else 0
            if name == "candidates":
                rows, sample = columns, sample.repeat(self.candidates_per_row, 1) if clustered else 0
            x = (sample + (0.4 if clustered else 1) * normal(rows, size)) * normal(rows, 1).mul(0.5).exp()
            if not self.options.get("normalize", True):
                x /= 2 * size**0.5  # dot products about as large as cosines
            x = x.view(batch, STACKED, size) if name == self.stacked else x
            made[name] = x.to(dtype).requires_grad_(name in self.trained)

        candidates = batch + (queue_size(batch) if "negatives" in self.inputs and not self.stacked else 0)
        makers = {
            "mask": lambda: (draw(8, batch) > 0) | (torch.arange(batch, device=device) < 2),
            "ids": lambda: draw(max(2, batch), candidates) + 2**60,
            "anchor_ids": lambda: draw(max(2, batch), batch),
            "candidate_ids": lambda: draw(max(2, batch), columns),
            "positive": lambda: draw(batch, batch),
            "target": lambda: draw(columns, batch).where(torch.arange(batch, device=device) % 8 < 7, -100),
            "teacher": lambda: normal(batch, biased_width or width).to(dtype),
            "values": lambda: normal(batch),
            "candidate_weight": lambda: draw(5, candidates) / 2,
            "beta": lambda: torch.ones((), device=device),
            "guide": lambda: normal(batch, biased_width or width).to(dtype),
        }
        return made | {name: makers[name.rstrip("_012")]() for name in self.per_batch}


def moved(inputs: Mapping[str, Tensor], device: str | torch.device) -> dict[str, Tensor]:
    """Inputs that are made on the CPU and then moved are the same on every machine."""
    return {name: x.detach().to(device).requires_grad_(x.requires_grad) for name, x in inputs.items()}


def queue_size(batch: int) -> int:
    return batch + 3


def hardness(pair: Any) -> Any:
    return op.exp(2.0 * pair.cos)


def doubted_by_the_guide(pair: Any) -> Any:
    return op.sigmoid(10.0 * (pair.guide_positive - pair.guide_cos))


def shifted_without_copies(pair: Any) -> Any:
    return op.where(pair.guide_cos == pair.guide_positive, 0.0, op.exp(pair.cos - pair.values[0]))


_WCL = ("z1", "z2", "b1", "b2")
_ALSO_WIDE = (128, 768)  # rows that are too wide to stay on the chip take other kernels
_SEMI_HARD = {"mining": "semi_hard"}
_SIGLIP = {"logit_scale": 10.0, "logit_bias": -10.0}

PLAIN = {
    case.name: case
    for case in (
        Case("wcl", "wcl_loss", "WCLLoss", _WCL, frozen=_WCL[2:], widths=_ALSO_WIDE),
        Case("wcl-distance", "wcl_loss", "WCLLoss", _WCL, {"difficulty": "distance"}, frozen=_WCL[2:]),
        Case("bias", "bias_amplifying_loss", "BiasAmplifyingLoss", ("b1", "b2"), scale=None),
        Case("bias-mean", "bias_amplifying_loss", "BiasAmplifyingLoss", ("b1", "b2"), {"negatives": "mean"}, None),
        Case("nt-xent", "nt_xent_loss", "NTXentLoss", VIEWS),
        Case("dcl", "debiased_loss", "DebiasedLoss", VIEWS),
        Case("hcl", "hard_negative_loss", "HardNegativeLoss", VIEWS),
        Case("logistic", "nt_logistic_loss", "NTLogisticLoss", VIEWS),
        Case("logistic-semi-hard", "nt_logistic_loss", "NTLogisticLoss", VIEWS, _SEMI_HARD, jumps=True),
        Case("triplet", "margin_triplet_loss", "MarginTripletLoss", VIEWS, scale=None, jumps=True),
        Case("triplet-semi-hard", "margin_triplet_loss", "MarginTripletLoss", VIEWS, _SEMI_HARD, None, jumps=True),
        Case("info-nce", "info_nce_loss", "InfoNCELoss", RETRIEVAL, anchors_per_row=1, widths=_ALSO_WIDE),
        Case("info-nce-queue", "info_nce_loss", "InfoNCELoss", (*RETRIEVAL, "negatives"), anchors_per_row=1),
        Case("clip", "clip_loss", "ClipLoss", TOWERS, {"logit_scale": 1 / 0.07}, "logit_scale", widths=_ALSO_WIDE),
        Case(
            "siglip", "siglip_loss", "SigLipLoss", TOWERS, _SIGLIP, "logit_scale", anchors_per_row=1, widths=_ALSO_WIDE
        ),
        Case("supcon", "supcon_loss", "SupConLoss", ("embeddings", "labels"), anchors_per_row=1),
    )
}


def _form(name: str, of: str, options: Mapping[str, Any] | None = None, **changes: Any) -> Case:
    options = {**PLAIN[of].options, **(options or {})}
    return replace(PLAIN[of], name=name, options=options, widths=Case.widths, is_form=True, **changes)


# The same losses with weights of the user's own, or in another form.
FORMS = {
    case.name: case
    for case in (
        _form("wcl-weighted", "wcl", per_batch=("mask", "ids", "candidate_weight")),
        _form("wcl-masked", "wcl", per_batch=("mask", "ids")),
        _form("bias-mask", "bias", per_batch=("mask",)),
        _form("nt-xent-mask", "nt-xent", per_batch=("mask",)),
        _form("nt-xent-ids", "nt-xent", per_batch=("ids",)),
        _form("nt-xent-weighted", "nt-xent", per_batch=("candidate_weight",)),
        _form("nt-xent-hardness", "nt-xent", {"pair_weight": hardness}),
        _form("hcl-schedule", "hcl", per_batch=("beta",)),
        _form("info-nce-guided", "info-nce", {"pair_weight": doubted_by_the_guide}, per_batch=("guide_0", "guide_1")),
        _form("info-nce-moco", "info-nce-queue", {"in_batch": False}),
        _form("info-nce-own", "info-nce-queue", stacked="negatives"),
        _form("info-nce-masked", "info-nce", per_batch=("mask", "ids")),
        _form("info-nce-dot", "info-nce", {"normalize": False}),
        _form("clip-masked", "clip", per_batch=("mask", "ids")),
        _form("clip-dot", "clip", {"normalize": False}),
        _form("clip-same-id", "clip", {"same_id": "positive"}, per_batch=("ids",)),
        _form("siglip-same-id", "siglip", {"same_id": "positive"}, per_batch=("ids",)),
        _form("supcon-views", "supcon", inputs=("embeddings",), stacked="embeddings", anchors_per_row=STACKED),
    )
}
RANK = Case("rank", "positive_rank", None, ("x1", "x2"), scale=None, anchors_per_row=1, frozen=("x1", "x2"))
RANK_IN_CORPUS = replace(RANK, name="rank-in-corpus", per_batch=("positive",), is_form=True)

# The primitive, over a square of pairs. It has no module, and its keywords are not those of the losses.
_SUM = Case("logsumexp", "logsumexp", None, RECTANGLE, {"temperature": 0.07, "reduction": "mean"}, anchors_per_row=1)
_WEIGHTED_SUM = replace(
    _SUM,
    name="logsumexp-weighted",
    options={**_SUM.options, "pair_weight": shifted_without_copies},
    per_batch=("anchor_ids", "candidate_ids", "candidate_weight", "positive", "guide_0", "guide_1", "values_0"),
    is_form=True,
)
SUMS = {case.name: case for case in (_SUM, _WEIGHTED_SUM)}

# The losses of anchors and candidates. They have the keywords of the primitive, and not those of the other losses.
_CROSS_ENTROPY = Case(
    "cross-entropy",
    "cross_entropy_loss",
    "CrossEntropyLoss",
    RECTANGLE,
    anchors_per_row=1,
    candidates_per_row=3,
    per_batch=("target",),
    widths=_ALSO_WIDE,
)
_BIASED_CROSS_ENTROPY = replace(
    _CROSS_ENTROPY,
    name="cross-entropy-biased",
    inputs=(*RECTANGLE, "candidate_bias"),
    options={"label_smoothing": 0.1},
    per_batch=("target", "anchor_ids", "candidate_ids"),
    widths=Case.widths,
    is_form=True,
)
_DISTILLATION = Case(
    "distillation",
    "distillation_loss",
    "DistillationLoss",
    RECTANGLE,
    anchors_per_row=1,
    per_batch=("teacher_0", "teacher_1"),
    widths=_ALSO_WIDE,
)
RECTANGLES = {case.name: case for case in (_CROSS_ENTROPY, _BIASED_CROSS_ENTROPY, _DISTILLATION)}

LOSSES = PLAIN | FORMS | SUMS | RECTANGLES  # all that have a gradient
CASES = LOSSES | {case.name: case for case in (RANK, RANK_IN_CORPUS)}
