"""Reading a sentence-transformers loss's attributes, in every step because they may change after it is built."""

import math
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.util import cos_sim, dot_score, similarity_fct_name
from torch import nn

from wcl_fast._call import validation
from wcl_fast._call.keywords import Common
from wcl_fast.integrations._sentence_maths.gist import Gist
from wcl_fast.integrations._sentence_maths.ranking import Hardness, Joint, Ranking

KEEP_THE_ORIGINAL = "For anything else, keep sentence-transformers' own loss"


def ranking_of(loss: Any) -> Ranking:
    """The options of a ranking loss. Any that is not supported is refused."""
    separate = validation.choice("partition_mode", loss.partition_mode, ("joint", "per_direction")) == "per_direction"
    further = ("doc_to_query",) if separate else Joint._fields
    if "query_to_doc" not in loss.directions or not set(loss.directions) <= {"query_to_doc", *further}:
        raise ValueError(
            f"with partition_mode={loss.partition_mode!r}, directions must hold 'query_to_doc' and may hold "
            f"{', '.join(map(repr, further))}, got {loss.directions!r}"
        )
    return Ranking(
        scale=loss.scale,
        normalize=_normalizes(loss.similarity_fct),
        both_directions=separate and "doc_to_query" in loss.directions,
        hardness=_hardness(loss.hardness_mode, loss.hardness_strength),
        common=_common(loss),
        joint=Joint() if separate else Joint(*[name in loss.directions for name in Joint._fields]),
    )


def gist_of(loss: Any) -> Gist:
    """The options of a GIST loss. Any that is not supported is refused."""
    if type(loss.similarity_fct) is not nn.CosineSimilarity:
        raise ValueError(
            f"similarity_fct={validation.shown(loss.similarity_fct)} is not supported: only nn.CosineSimilarity. "
            + KEEP_THE_ORIGINAL
        )
    if not _is_plain_cross_entropy(loss.cross_entropy_loss):
        raise ValueError(
            f"cross_entropy_loss must stay a plain nn.CrossEntropyLoss(): wcl_fast never calls it. {KEEP_THE_ORIGINAL}"
        )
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


def _normalizes(similarity: Any) -> bool:
    if getattr(similarity, "__func__", None) is SentenceTransformer.similarity:
        similarity = {"cosine": cos_sim, "dot": dot_score}.get(similarity.__self__.similarity_fn_name, similarity)
    if similarity is not cos_sim and similarity is not dot_score:
        raise ValueError(
            f"similarity_fct={similarity_fct_name(similarity)} is not supported: only cos_sim and dot_score of "
            f"sentence_transformers.util. {KEEP_THE_ORIGINAL}"
        )
    return similarity is cos_sim


def _hardness(mode: str | None, strength: float) -> Hardness:
    if mode is None:
        return Hardness(others=0.0, own=0.0)
    validation.choice("hardness_mode", mode, ("in_batch_negatives", "hard_negatives", "all_negatives"))
    strength = validation.at_least_zero("hardness_strength", strength)
    return Hardness(
        others=0.0 if mode == "hard_negatives" else strength, own=0.0 if mode == "in_batch_negatives" else strength
    )


def _is_plain_cross_entropy(module: Any) -> bool:
    if type(module) is not nn.CrossEntropyLoss:
        return False
    return (
        module.weight is None and module.ignore_index < 0 and module.reduction == "mean" and not module.label_smoothing
    )
