"""Reading a sentence-transformers loss's attributes, in every step because they may change after it is built."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.util import cos_sim, dot_score, similarity_fct_name
from torch import nn

from wcl_fast._call import validation
from wcl_fast._call.keywords import Common
from wcl_fast.integrations._overrides import (
    changed_cross_entropy,
    is_plain,
    not_one_float,
    overridden,
    warn_of_original,
)
from wcl_fast.integrations._sentence_maths.gist import Gist
from wcl_fast.integrations._sentence_maths.ranking import Hardness, Joint, Ranking

HARDNESS_MODES = (None, "in_batch_negatives", "hard_negatives", "all_negatives")
FURTHER_DIRECTIONS = {"joint": Joint._fields, "per_direction": ("doc_to_query",)}  # for each partition_mode


def runs_original(loss: Any, unfused: str | None) -> bool:
    """Whether there is something that cannot be fused, of which this warns."""
    if unfused:
        warn_of_original(loss, "sentence-transformers", unfused)
    return unfused is not None


def unfused_in_ranking(loss: Any) -> str | None:
    """The first setting that `ranking_of` cannot follow. The original checks its settings only when it is built."""
    if _similarity(loss) is not cos_sim and _similarity(loss) is not dot_score:
        return f"similarity_fct={similarity_fct_name(loss.similarity_fct)}"
    further = FURTHER_DIRECTIONS.get(loss.partition_mode)
    if further is None or not set(loss.directions) <= {"query_to_doc", *further}:
        return f"directions={loss.directions!r} with partition_mode={loss.partition_mode!r}"
    mode, strength = loss.hardness_mode, loss.hardness_strength
    if mode not in HARDNESS_MODES or (mode and not (isinstance(strength, numbers.Real) and float(strength) >= 0)):
        return f"hardness_mode={mode!r} with hardness_strength={strength!r}"
    return not_one_float(loss, "scale")


def unfused_in_gist(loss: Any, original: type, hooks: Iterable[str] = ()) -> str | None:
    """The first setting that `gist_of` cannot follow, or the first overridden hook."""
    similarity = loss.similarity_fct
    if not is_plain(similarity, nn.CosineSimilarity) or similarity.dim not in (-1, 2) or similarity.eps > 1e-8:
        return "a changed similarity_fct"
    if not isinstance(loss.margin, numbers.Real) or abs(loss.margin) == math.inf:
        return "a margin that is a tensor or infinite"
    return (
        overridden(loss, original, ["sim_matrix", *hooks])
        or changed_cross_entropy(loss, "cross_entropy_loss")
        or not_one_float(loss, "temperature")
    )


def ranking_of(loss: Any) -> Ranking:
    separate = loss.partition_mode == "per_direction"
    return Ranking(
        scale=loss.scale,
        normalize=_similarity(loss) is cos_sim,
        both_directions=separate and "doc_to_query" in loss.directions,
        hardness=_hardness(loss.hardness_mode, loss.hardness_strength),
        common=_common(loss),
        joint=Joint() if separate else Joint(*[name in loss.directions for name in Joint._fields]),
    )


def gist_of(loss: Any) -> Gist:
    return Gist(
        temperature=validation.scalar("temperature", loss.temperature),
        margin=validation.above("margin", loss.margin, -math.inf),
        relative_margin=validation.choice("margin_strategy", loss.margin_strategy, ("absolute", "relative"))
        == "relative",
        contrast_anchors=bool(loss.contrast_anchors),
        contrast_positives=bool(loss.contrast_positives),
        common=_common(loss),
    )


def _common(loss: Any) -> Common:
    fast = loss.precision == "auto" and _runs_under_autocast(getattr(loss, "model", None))
    precision: Any = "fast" if fast else loss.precision
    gathers = bool(loss.gather_across_devices)
    return {"backend": loss.backend, "precision": precision, "workspace": loss.workspace, "gather_distributed": gathers}


def _runs_under_autocast(model: Any) -> bool:
    """Whether Accelerate has put the model under autocast, as the trainer's `bf16` and `fp16` make it do.

    The loss runs outside that autocast and gets float32 embeddings, so only Accelerate's mark on the model shows it.
    """
    if not isinstance(model, nn.Module):
        return False
    wrapped = [child for name, child in model.named_children() if name in ("module", "_orig_mod")]  # DDP, torch.compile
    return "_original_forward" in vars(model) or any(map(_runs_under_autocast, wrapped))


def _similarity(loss: Any) -> Any:
    """The loss's function, or the one that its `model.similarity` stands for just now."""
    similarity = loss.similarity_fct
    if getattr(similarity, "__func__", None) is SentenceTransformer.similarity:
        return {"cosine": cos_sim, "dot": dot_score}.get(similarity.__self__.similarity_fn_name, similarity)
    return similarity


def _hardness(mode: str | None, strength: float) -> Hardness:
    if mode is None:
        return Hardness(others=0.0, own=0.0)
    strength = validation.at_least_zero("hardness_strength", strength)
    return Hardness(
        others=0.0 if mode == "hard_negatives" else strength, own=0.0 if mode == "in_batch_negatives" else strength
    )
