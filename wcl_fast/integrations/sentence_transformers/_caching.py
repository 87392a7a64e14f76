"""How the cached sentence-transformers losses run their model: in its own mini-batches, through `cached_loss`."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from sentence_transformers.base.losses.gradcache import _create_minibatch, _minibatch_ranges
from torch import Tensor, nn
from tqdm import tqdm

from wcl_fast.caching import MicroBatch, cached_loss

Features = dict[str, Any]
Parts = list[list[Tensor]]  # each column's embeddings, in any number of parts

HOOKS = ("embed_minibatch", "embed_minibatch_iter")  # through which the originals run their model


def check_mini_batch_size(loss: Any) -> None:
    size = loss.mini_batch_size
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"mini_batch_size must be a positive integer, got {size!r}")


def split(loss: Any, sentence_features: Iterable[Features]) -> list[list[MicroBatch]]:
    """Each column's mini-batches. The only input of each is its features."""
    check_mini_batch_size(loss)

    def mini_batches(features: Features) -> list[MicroBatch]:
        ranges = _minibatch_ranges(features, int(loss.mini_batch_size), loss.mini_batch_num_tokens)
        return [MicroBatch((_create_minibatch(features, start, stop),), stop - start) for start, stop in ranges]

    return [mini_batches(features) for features in sentence_features]


def run(loss: Any, columns: Sequence[list[MicroBatch]], second_argument: Any) -> Tensor:
    """`loss.calculate_loss(embeddings, second_argument)`, with a backward pass that runs the model again."""
    sizes = [mini_batch.rows for column in columns for mini_batch in column]
    with tqdm(total=len(sizes), desc="Embed mini-batches", disable=not loss.show_progress_bar) as progress:
        encoder = _SentenceEncoder(loss.model, progress.update)
        return cached_loss(
            lambda *embeddings: _loss_with_graph(loss, embeddings, second_argument),
            [(encoder, column) for column in columns],
            micro_batch=max(sizes, default=1),
        )


def joined(columns: Parts) -> list[Tensor]:
    return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in columns]


def backward_now(value: Tensor, name: str, number: Tensor | float, uncached: str) -> Tensor:
    """The backward pass that `MatryoshkaLoss` asks of `calculate_loss`. `number` is the loss's scale or temperature."""
    if isinstance(number, Tensor) and number.requires_grad:
        raise ValueError(
            f"{name} cannot be learnt in a cached loss under MatryoshkaLoss, whose early backward pass would miss "
            f"loss scaling and accumulation. Pass a number, or use {uncached}"
        )
    value.backward()
    return value.detach()


def _loss_with_graph(loss: Any, columns: Sequence[Tensor], second_argument: Any) -> Tensor:
    if "calculate_loss" not in vars(loss) or not torch.is_grad_enabled():
        return loss.calculate_loss([[column] for column in columns], second_argument)
    # MatryoshkaLoss has replaced that method with one that runs a backward pass for each width. So it gets leaves,
    # wide enough for gradients that no GradScaler has scaled yet, and these are then tied to the columns.
    leaves = [x.detach().to(torch.promote_types(x.dtype, torch.float32)).requires_grad_() for x in columns]
    value = loss.calculate_loss([[leaf] for leaf in leaves], second_argument, with_backward=True)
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
