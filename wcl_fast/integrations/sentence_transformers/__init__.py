"""sentence-transformers' ranking and GIST losses, in memory linear in the batch size.

Each is a subclass of the original and has its signature. The checks of its arguments, its attributes and its entry in
the model card are the original's. The attributes `backend`, `precision` and `workspace` are the keywords listed in
`wcl_fast`. Under the trainer's `bf16=True` or `fp16=True`, a precision of "auto" means "fast".
A use that cannot be fused, such as another similarity or an overridden hook, runs the original's code with one warning.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from wcl_fast.integrations._overrides import overridden
from wcl_fast.integrations._sentence_maths.gist import gist_loss
from wcl_fast.integrations._sentence_maths.ranking import ranking_loss

try:
    from packaging.version import Version
    from sentence_transformers import SentenceTransformer, __version__

    if Version(__version__).release < (6, 3):  # its losses may import, and yet have other formulas or attributes
        raise ImportError(f"found {__version__}")

    from sentence_transformers.base.losses.merged_forward import embed_columns
    from sentence_transformers.sentence_transformer import losses as original
    from sentence_transformers.util import batch_to_device, cos_sim

    from wcl_fast.integrations.sentence_transformers import _caching as caching
    from wcl_fast.integrations.sentence_transformers._caching import Features, Parts
    from wcl_fast.integrations.sentence_transformers._options import (
        gist_of,
        ranking_of,
        runs_original,
        unfused_in_gist,
        unfused_in_ranking,
    )
except ImportError as error:
    raise ImportError(
        f"{__name__} needs sentence-transformers 6.3 or newer ({error}). "
        'Run: pip install "sentence-transformers[train]>=6.3"'
    ) from error

__all__ = ["CachedGISTEmbedLoss", "CachedMultipleNegativesRankingLoss", "GISTEmbedLoss", "MultipleNegativesRankingLoss"]

Similarity = Callable[[Tensor, Tensor], Tensor]
Direction = Literal["query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"]
PartitionMode = Literal["joint", "per_direction"]
HardnessMode = Literal["in_batch_negatives", "hard_negatives", "all_negatives"] | None
MarginStrategy = Literal["absolute", "relative"]


class MultipleNegativesRankingLoss(original.MultipleNegativesRankingLoss):
    """InfoNCE on a data set's columns: queries, their positives, and any number of hard negatives.

    Args:
        model: The model to train.
        scale: 1/t.
        similarity_fct: `cos_sim` and `dot_score` are fused, as is `model.similarity` where it is one of them.
        gather_across_devices: Draw the negatives from every rank.
        directions: "query_to_doc", and any of "query_to_query", "doc_to_query" and "doc_to_doc". GTE uses all four.
        partition_mode: "joint" puts all directions into one softmax, and "per_direction" averages a loss for each.
        hardness_mode: Which negatives' logits gain `hardness_strength` times their similarity, without a gradient:
            other queries' documents ("in_batch_negatives"), the query's own ("hard_negatives"), or "all_negatives".
        hardness_strength: At least 0.

    Example:
        >>> from wcl_fast.integrations.sentence_transformers import MultipleNegativesRankingLoss
        >>> loss = MultipleNegativesRankingLoss(model=None, scale=2.0)
        >>> loss.compute_loss_from_embeddings([torch.eye(4), torch.eye(4)], labels=None)  # log(1 + 3/e²)
        tensor(0.3408)
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        """The mean loss of [B, D] embeddings, one tensor for each column. The labels are not used."""
        unfused = overridden(self, original.MultipleNegativesRankingLoss) or unfused_in_ranking(self)
        if runs_original(self, unfused or _spare_positives(self, embeddings)):
            return super().compute_loss_from_embeddings(embeddings, labels)
        return ranking_loss(embeddings, ranking_of(self))


class CachedMultipleNegativesRankingLoss(original.CachedMultipleNegativesRankingLoss):
    """`MultipleNegativesRankingLoss` through `wcl_fast.cached_loss`, for batches that the model cannot hold.

    Args:
        mini_batch_size: The most texts in one forward pass.
        mini_batch_num_tokens: If given, the most tokens in one forward pass, in place of `mini_batch_size`.
        show_progress_bar: Show a bar for the first run over the mini-batches.

    The other arguments are those of `MultipleNegativesRankingLoss`.

    Example:
        >>> from sentence_transformers import SentenceTransformer
        >>> from sentence_transformers.sentence_transformer.modules import Dense
        >>> from wcl_fast.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss
        >>> model = SentenceTransformer(modules=[Dense(8, 4)], device="cpu")
        >>> columns = [{"sentence_embedding": x} for x in torch.randn(2, 100, 8)]
        >>> CachedMultipleNegativesRankingLoss(model, mini_batch_size=32)(columns, None).backward()
        >>> model[0].linear.weight.grad.shape
        torch.Size([4, 8])
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = 20.0,
        similarity_fct: Similarity = cos_sim,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        gather_across_devices: bool = False,
        directions: tuple[Direction, ...] = ("query_to_doc",),
        partition_mode: PartitionMode = "joint",
        show_progress_bar: bool = False,
        hardness_mode: HardnessMode = None,
        hardness_strength: float = 0.0,
    ) -> None:
        super().__init__(
            model,
            scale=scale,
            similarity_fct=similarity_fct,
            mini_batch_size=mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            gather_across_devices=gather_across_devices,
            directions=directions,
            partition_mode=partition_mode,
            show_progress_bar=show_progress_bar,
            hardness_mode=hardness_mode,
            hardness_strength=hardness_strength,
        )
        caching.check_mini_batch_size(self)

    def calculate_loss(self, reps: Parts, labels: Tensor | None = None, *, with_backward: bool = False) -> Tensor:
        """The mean loss of each column's embeddings, in any number of parts. `with_backward` also runs its backward."""
        columns = caching.joined(reps)
        if runs_original(self, self._unfused() or _spare_positives(self, columns)):
            return super().calculate_loss(reps, labels, with_backward=with_backward)
        loss = ranking_loss(columns, ranking_of(self))
        if with_backward:
            return caching.backward_now(loss, "scale", self.scale, "MultipleNegativesRankingLoss")
        return loss

    def forward_cached(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        """The loss of each column's features. Its backward runs the model again."""
        if runs_original(self, self._unfused()):
            return super().forward_cached(sentence_features, labels)
        return caching.run(self, caching.split(self, sentence_features), labels)

    def _unfused(self) -> str | None:
        return overridden(self, original.CachedMultipleNegativesRankingLoss, caching.HOOKS) or unfused_in_ranking(self)


class GISTEmbedLoss(original.GISTEmbedLoss):
    """InfoNCE without the negatives that a guide model finds more similar to the anchor than its positive is.

    Args:
        model: The model to train.
        guide: The model that judges the negatives. It gets no gradient.
        temperature: t.
        margin_strategy: Whether `margin` is a cosine ("absolute") or a share of the positive's cosine ("relative").
        margin: Negatives that come within this of the positive are left out too.
        contrast_anchors: The other anchors of this rank are negatives as well.
        contrast_positives: So are the pairs of an anchor's positive with the other positives.
        gather_across_devices: Draw the positives and the hard negatives from every rank.
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None) -> Tensor:
        """The mean loss of each column's features: the anchors, their positives, and any number of hard negatives."""
        if runs_original(self, unfused_in_gist(self, original.GISTEmbedLoss)):
            return super().forward(sentence_features, labels)
        columns = list(sentence_features)
        guide_columns = [_for_the_guide(self, features) for features in columns]
        embeddings = embed_columns(self.model, columns)
        with torch.no_grad():
            guides = embed_columns(self.guide, guide_columns)
        return gist_loss(embeddings, guides, gist_of(self))


class CachedGISTEmbedLoss(original.CachedGISTEmbedLoss):
    """`GISTEmbedLoss` through `wcl_fast.cached_loss`. The model runs twice on each mini-batch, and the guide once.

    The arguments are those of `GISTEmbedLoss` and `CachedMultipleNegativesRankingLoss`.
    """

    backend = "auto"
    precision = "auto"
    workspace: int | None = None

    def __init__(
        self,
        model: SentenceTransformer,
        guide: SentenceTransformer,
        temperature: float = 0.01,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        show_progress_bar: bool = False,
        margin_strategy: MarginStrategy = "absolute",
        margin: float = 0.0,
        contrast_anchors: bool = True,
        contrast_positives: bool = True,
        gather_across_devices: bool = False,
    ) -> None:
        super().__init__(
            model,
            guide,
            temperature=temperature,
            mini_batch_size=mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            show_progress_bar=show_progress_bar,
            margin_strategy=margin_strategy,
            margin=margin,
            contrast_anchors=contrast_anchors,
            contrast_positives=contrast_positives,
            gather_across_devices=gather_across_devices,
        )
        caching.check_mini_batch_size(self)

    def calculate_loss(self, reps: Parts, reps_guided: Parts, *, with_backward: bool = False) -> Tensor:
        """The mean loss of the model's and the guide's embeddings. `with_backward` also runs its backward."""
        if runs_original(self, self._unfused()):
            return super().calculate_loss(reps, reps_guided, with_backward=with_backward)
        loss = gist_loss(caching.joined(reps), caching.joined(reps_guided), gist_of(self))
        return caching.backward_now(loss, "temperature", self.temperature, "GISTEmbedLoss") if with_backward else loss

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None) -> Tensor:
        """The loss of each column's features. Its backward runs the model again."""
        if runs_original(self, self._unfused()):
            return super().forward(sentence_features, labels)
        columns = caching.split(self, sentence_features)
        guides = [[self._guide_embeddings(*mini_batch.inputs) for mini_batch in column] for column in columns]
        return caching.run(self, columns, guides)

    @torch.no_grad()
    def _guide_embeddings(self, features: Features) -> Tensor:
        # The copy lets go of all the tokens' embeddings, where the result is a view of the first of them.
        return self.guide(_for_the_guide(self, features))["sentence_embedding"].clone()

    def _unfused(self) -> str | None:
        hooks = [*caching.HOOKS, "calculate_loss_and_cache_gradients"]
        return unfused_in_gist(self, original.CachedGISTEmbedLoss, hooks)


def _spare_positives(loss: Any, columns: list[Tensor]) -> str | None:
    """The original takes the rows past the last query's positive as negatives. Across ranks it would mismatch them."""
    has_spare = len(columns) > 1 and len(columns[1]) > len(columns[0])
    return "more positives than queries" if has_spare and not loss.gather_across_devices else None


def _for_the_guide(loss: Any, features: Features) -> Features:
    """The same texts in the guide's tokens. It is a new dictionary, because a model writes its outputs into it."""
    if not loss.must_retokenize:
        return dict(features)
    tokens = features["input_ids"]
    if "cu_seq_lens_q" in features:  # all texts are packed into one row
        tokens = tokens[0].split(features["cu_seq_lens_q"].diff().tolist())
    texts = loss.tokenizer.batch_decode([row.tolist() for row in tokens], skip_special_tokens=True)
    return batch_to_device(loss.guide.preprocess(texts), loss.guide.device)
