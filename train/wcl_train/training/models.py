"""The encoders and their heads."""

import torch
import torchvision
from torch import Tensor, nn

from wcl_train.recipe import Recipe
from wcl_train.support.seeding import reseed
from wcl_train.training.pretrained import load_pretrained

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as torchvision's weights expect


class Network(nn.Module):
    """uint8 images → `encoder` → the probed features → `head` → embeddings, or logits if supervised."""

    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.encoder, width = _encoder(recipe)
        self.head = _head(recipe, width, classes)
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD).view(3, 1, 1), persistent=False)

    def features(self, images: Tensor) -> Tensor:
        return self.encoder(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def build_networks(recipe: Recipe, classes: int, device: torch.device, *, fresh: bool) -> dict[str, Network]:
    """The main network, and for WCL the biased one. Only `fresh` networks fetch pretrained weights."""
    networks = {}
    for name in ("main", "biased") if recipe.method == "wcl" else ("main",):
        reseed(recipe.seed, "weights", name)
        networks[name] = network = Network(recipe, classes)
        if fresh and recipe.pretrained:
            load_pretrained(network.encoder, recipe)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return networks


def _encoder(recipe: Recipe) -> tuple[nn.Module, int]:
    encoder: nn.Module
    if recipe.model == "mlp":
        pixels, width = 3 * recipe.image_size**2, 64
        encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, width))
    elif recipe.model == "convnet":
        width = 128
        blocks = [_block(3, 16, 2), _block(16, 32, 2), _block(32, 64, 2), _block(64, width, 1)]
        encoder = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    else:
        resnet = torchvision.models.get_model(recipe.model)
        encoder, width = resnet, resnet.fc.in_features
        if recipe.small_stem:
            encoder.conv1, encoder.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    # A ResNet calls its `fc` last, and a Sequential calls whatever was added last.
    encoder.fc = nn.Linear(width, recipe.feature_dim) if recipe.feature_dim else nn.Identity()
    return encoder, recipe.feature_dim or width


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


def _head(recipe: Recipe, width: int, classes: int) -> nn.Module:
    hidden, outputs = recipe.head_hidden, recipe.embedding_dim
    if recipe.method == "supervised":
        return nn.Linear(width, classes)
    if not hidden:
        return nn.Sequential(nn.ReLU(), nn.Linear(width, outputs))
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )
