"""sentence-transformers' two multiple-negatives ranking losses, in memory linear in the batch size.

Each is a subclass of the original and has its signature. The checks of its arguments, its attributes and its entry in
the model card are the original's.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from wcl_fast import checks
from wcl_fast.caching import MicroBatch, cached_loss
from wcl_fast.integrations.ranking import Hardness, Ranking, ranking_loss
from wcl_fast.options import Common

try:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.losses.gradcache import _create_minibatch, _minibatch_ranges
    from sentence_transformers.sentence_transformer import losses as original
    from sentence_transformers.util import cos_sim, dot_score, similarity_fct_name
    from tqdm import tqdm
except ImportError as error:
    raise ImportError(
        f"{__name__} needs sentence-transformers 6.3 or newer ({error}). "
        'Run: pip install "sentence-transformers[train]>=6.3"'
    ) from error

__all__ = ["CachedMultipleNegativesRankingLoss", "MultipleNegativesRankingLoss"]

Features = dict[str, Any]
Similarity = Callable[[Tensor, Tensor], Tensor]
Direction = Literal["query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"]
PartitionMode = Literal["joint", "per_direction"]
HardnessMode = Literal["in_batch_negatives", "hard_negatives", "all_negatives"] | None

_KEEP_THE_ORIGINAL = "For anything else, keep sentence-transformers' own loss"


class MultipleNegativesRankingLoss(original.MultipleNegativesRankingLoss):
    """InfoNCE on a data set's columns: queries, their positives, and any number of hard negatives.

    Args:
        model: The model to train.
        scale: 1/t.
        similarity_fct: `cos_sim`, `dot_score`, or `model.similarity` where that is one of them.
        gather_across_devices: Draw the negatives from every rank.
        directions: "query_to_doc", alone or with "doc_to_query".
        partition_mode: Must be "per_direction" for two directions, whose losses are then averaged.
        hardness_mode: Which negatives' logits gain `hardness_strength` times their similarity, without a gradient:
            other queries' documents ("in_batch_negatives"), the query's own ("hard_negatives"), or "all_negatives".
        hardness_strength: At least 0.

    Attributes:
        backend, precision: As the keywords listed in `wcl_fast`. Assign to them for anything but "auto".

    Example:
        >>> from wcl_fast.integrations.sentence_transformers import MultipleNegativesRankingLoss
        >>> loss = MultipleNegativesRankingLoss(model=None, scale=2.0)
        >>> loss.compute_loss_from_embeddings([torch.eye(4), torch.eye(4)], labels=None)  # log(1 + 3/e²)
        tensor(0.3408)
    """

    backend = "auto"
    precision = "auto"

    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = 20.0,
        similarity_fct: Similarity = cos_sim,
        gather_across_devices: bool = False,
        directions: tuple[Direction, ...] = ("query_to_doc",),
        partition_mode: PartitionMode = "joint",
        hardness_mode: HardnessMode = None,
        hardness_strength: float = 0.0,
    ) -> None:
        super().__init__(
            model,
            scale=scale,
            similarity_fct=similarity_fct,
            gather_across_devices=gather_across_devices,
            directions=directions,
            partition_mode=partition_mode,
            hardness_mode=hardness_mode,
            hardness_strength=hardness_strength,
        )
        _ranking_of(self)

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor | None) -> Tensor:
        """The mean loss of [B, D] embeddings, one tensor for each column. The labels are not used."""
        return ranking_loss(embeddings, _ranking_of(self))


class CachedMultipleNegativesRankingLoss(original.CachedMultipleNegativesRankingLoss):
    """`MultipleNegativesRankingLoss` through `wcl_fast.cached_loss`, for batches that the model cannot hold.

    Args:
        mini_batch_size: The most texts in one forward pass.
        mini_batch_num_tokens: If given, the most tokens in one forward pass, in place of `mini_batch_size`.
        show_progress_bar: Show a bar for the first run over the mini-batches.

    The other arguments and the attributes are those of `MultipleNegativesRankingLoss`.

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
        for hook in ("embed_minibatch", "embed_minibatch_iter"):
            if getattr(type(self), hook) is not getattr(original.CachedMultipleNegativesRankingLoss, hook):
                raise TypeError(
                    f"{type(self).__name__} overrides {hook}, which wcl_fast never calls. "
                    f"Make that change in a module of the model. {_KEEP_THE_ORIGINAL}"
                )
        if isinstance(mini_batch_size, bool) or not isinstance(mini_batch_size, int) or mini_batch_size < 1:
            raise ValueError(f"mini_batch_size must be a positive integer, got {mini_batch_size!r}")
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
        _ranking_of(self)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """The mean loss of each column's embeddings, in any number of parts. `with_backward` also runs its backward."""
        loss = ranking_loss([parts[0] if len(parts) == 1 else torch.cat(parts) for parts in reps], _ranking_of(self))
        if not with_backward:
            return loss
        if isinstance(self.scale, Tensor) and self.scale.requires_grad:
            raise ValueError(
                "scale cannot be learnt in a cached loss under MatryoshkaLoss, whose early backward pass would miss "
                "loss scaling and accumulation. Pass a number, or use MultipleNegativesRankingLoss"
            )
        loss.backward()
        return loss.detach()

    def forward_cached(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        """The loss of each column's features. Its backward runs the model again."""
        columns = [self._split(features) for features in sentence_features]
        sizes = [mini_batch.rows for column in columns for mini_batch in column]
        with tqdm(total=len(sizes), desc="Embed mini-batches", disable=not self.show_progress_bar) as progress:
            encoder = _SentenceEncoder(self.model, progress.update)
            return cached_loss(
                lambda *embeddings: self._loss_with_graph(embeddings, labels),
                [(encoder, column) for column in columns],
                micro_batch=max(sizes),
            )

    def _split(self, features: Features) -> list[MicroBatch]:
        ranges = _minibatch_ranges(features, self.mini_batch_size, self.mini_batch_num_tokens)
        return [MicroBatch((_create_minibatch(features, start, stop),), stop - start) for start, stop in ranges]

    def _loss_with_graph(self, columns: Sequence[Tensor], labels: Tensor | None) -> Tensor:
        if "calculate_loss" not in vars(self) or not torch.is_grad_enabled():
            return self.calculate_loss([[column] for column in columns], labels)
        # MatryoshkaLoss has replaced that method with one that runs a backward pass for each width. So it gets leaves,
        # wide enough for gradients that no GradScaler has scaled yet, and these are then tied to the columns.
        leaves = [x.detach().to(torch.promote_types(x.dtype, torch.float32)).requires_grad_() for x in columns]
        value = self.calculate_loss([[leaf] for leaf in leaves], labels, with_backward=True)
        gradients = [cast(Tensor, leaf.grad) for leaf in leaves]
        link = torch.stack([(x * gradient).sum() for x, gradient in zip(columns, gradients, strict=True)]).sum()
        return value.detach() + (link - link.detach())


class _SentenceEncoder(nn.Module):
    """Keeps only the sentence embeddings, where the model also returns those of every token."""

    def __init__(self, model: nn.Module, on_call: Callable[[], object]) -> None:
        super().__init__()
        self.model, self.on_call = model, on_call

    def forward(self, features: Features) -> Tensor:
        embeddings = self.model(features)["sentence_embedding"]
        self.on_call()
        return embeddings


def _ranking_of(loss: Any) -> Ranking:
    """Read a loss's attributes, which may have changed since it was built, and refuse what is not supported."""
    directions = set(loss.directions)
    if directions not in ({"query_to_doc"}, {"query_to_doc", "doc_to_query"}):
        raise ValueError(
            f"directions={loss.directions!r} is not supported: only 'query_to_doc', alone or with 'doc_to_query'. "
            + _KEEP_THE_ORIGINAL
        )
    if len(directions) == 2 and loss.partition_mode != "per_direction":
        raise ValueError(
            f"partition_mode={loss.partition_mode!r} is not supported with two directions: only 'per_direction'. "
            + _KEEP_THE_ORIGINAL
        )
    return Ranking(
        scale=loss.scale,
        normalize=_normalizes(loss.similarity_fct),
        both_directions=len(directions) == 2,
        hardness=_hardness(loss.hardness_mode, loss.hardness_strength),
        common=Common(
            backend=loss.backend, precision=loss.precision, gather_distributed=bool(loss.gather_across_devices)
        ),
    )


def _normalizes(similarity: Any) -> bool:
    if getattr(similarity, "__func__", None) is SentenceTransformer.similarity:
        similarity = {"cosine": cos_sim, "dot": dot_score}.get(similarity.__self__.similarity_fn_name, similarity)
    if similarity is not cos_sim and similarity is not dot_score:
        raise ValueError(
            f"similarity_fct={similarity_fct_name(similarity)} is not supported: only cos_sim and dot_score of "
            f"sentence_transformers.util. {_KEEP_THE_ORIGINAL}"
        )
    return similarity is cos_sim


def _hardness(mode: str | None, strength: float) -> Hardness:
    if mode is None:
        return Hardness(others=0.0, own=0.0)
    checks.choice("hardness_mode", mode, ("in_batch_negatives", "hard_negatives", "all_negatives"))
    strength = checks.at_least_zero("hardness_strength", strength)
    return Hardness(
        others=0.0 if mode == "hard_negatives" else strength, own=0.0 if mode == "in_batch_negatives" else strength
    )
