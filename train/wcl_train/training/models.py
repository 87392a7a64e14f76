"""A network: an encoder, perhaps partly frozen, and its head."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from wcl_train.errors import UserError
from wcl_train.recipe import TWO_ENCODERS, Recipe
from wcl_train.support.seeding import reseed
from wcl_train.training.encoders import build_encoder


class Network(nn.Module):
    """uint8 images → `encoder` → the probed features → `head` → embeddings, or logits if supervised."""

    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, classes: int, *, pretrained: bool = False) -> None:
        super().__init__()
        encoder = build_encoder(recipe, pretrained=pretrained)
        self.encoder = encoder.module
        self.head = _head(recipe, encoder.width, classes)
        self.register_buffer("mean", 255 * torch.tensor(encoder.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(encoder.std).view(-1, 1, 1), persistent=False)

        if recipe.frozen_stages > len(encoder.stages):
            raise UserError(f"frozen_stages is {recipe.frozen_stages}, but {recipe.model} has {len(encoder.stages)}")
        frozen = {name for stage in encoder.stages[: recipe.frozen_stages] for name in stage}
        for name in frozen:
            self.encoder.get_parameter(name).requires_grad_(False)
        self.frozen_modules = [
            prefix
            for prefix, module in self.encoder.named_modules()
            if (names := {name for name, _ in module.named_parameters(prefix)}) and names <= frozen
        ]
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Frozen stages stay in evaluation mode, so that their batch-norm statistics are frozen too."""
        super().train(mode)
        for name in self.frozen_modules:
            self.encoder.get_submodule(name).eval()
        return self

    def features(self, images: Tensor) -> Tensor:
        return self.encoder(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def forward(self, *batches: Tensor) -> Tensor:
        """Each batch gets a pass of its own, and the outputs are stacked. To DDP it is all one call."""
        return torch.cat([self.head(self.features(images)) for images in batches])


def build_networks(recipe: Recipe, classes: int, device: torch.device, *, fresh: bool) -> dict[str, Network]:
    """The main network, and the biased one if the method has it. Only `fresh` networks fetch pretrained weights."""
    names = ("main", "biased") if recipe.method in TWO_ENCODERS else ("main",)
    return {name: starting_network(recipe, name, classes, device, fetch=fresh) for name in names}


def starting_network(recipe: Recipe, name: str, classes: int, device: torch.device, *, fetch: bool = True) -> Network:
    """As it is before the first step: its weights come from the seed, or are fetched if they are pretrained."""
    reseed(recipe.seed, "weights", name)
    network = Network(recipe, classes, pretrained=fetch and recipe.pretrained)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def restore(networks: Mapping[str, Network], saved: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Load a checkpoint's weights."""
    problem = "checkpoint.pt belongs to another run than the run.json beside it"
    if networks.keys() != saved.keys():
        raise UserError(f"{problem}: it has the networks {', '.join(saved)}, not {', '.join(networks)}")
    for name, network in networks.items():
        try:
            network.load_state_dict(saved[name])
        except RuntimeError as error:
            raise UserError(f"{problem}: its weights do not fit the model") from error


def _head(recipe: Recipe, width: int, classes: int) -> nn.Module:
    hidden, outputs = recipe.head_hidden, recipe.embedding_dim or width
    if recipe.method == "supervised":
        return nn.Linear(width, classes)
    if not hidden and not recipe.embedding_dim:
        return nn.Identity()
    if not hidden:
        return nn.Sequential(nn.ReLU(), nn.Linear(width, outputs))
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )
