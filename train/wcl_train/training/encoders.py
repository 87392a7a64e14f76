"""The encoders: two small ones, torchvision's ResNets, and timm's models."""

from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import nn

from wcl_train.errors import UserError, is_out_of_memory
from wcl_train.recipe import TIMM, Recipe
from wcl_train.training.pretrained import load_pretrained

RESNET_STAGES = (("conv1.", "bn1."), ("layer1.",), ("layer2.",), ("layer3.",), ("layer4.",))


@dataclass(frozen=True)
class Encoder:
    module: nn.Module
    width: int  # of the features
    stages: list[list[str]]  # the names of each stage's parameters, from the stem on
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's, as torchvision's weights expect
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def build_encoder(recipe: Recipe, *, pretrained: bool) -> Encoder:
    """With `feature_dim`, a fresh linear layer stands where the model's classifier would."""
    if recipe.model.startswith(TIMM):
        return _timm_encoder(recipe, pretrained)
    module: nn.Module
    stages = []
    if recipe.model == "mlp":
        pixels, width = 3 * recipe.image_size**2, 64
        module = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, width))
    elif recipe.model == "convnet":
        width = 128
        blocks = [_block(3, 16, 2), _block(16, 32, 2), _block(32, 64, 2), _block(64, width, 1)]
        module = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    else:
        resnet = torchvision.models.get_model(recipe.model)
        module, width = resnet, resnet.fc.in_features
        if recipe.small_stem:
            module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        names = [name for name, _ in module.named_parameters()]
        stages = [[name for name in names if name.startswith(prefixes)] for prefixes in RESNET_STAGES]
    # A ResNet calls its `fc` last, and a Sequential calls whatever was added last.
    module.fc = nn.Linear(width, recipe.feature_dim) if recipe.feature_dim else nn.Identity()
    if pretrained:
        load_pretrained(module, recipe)
    return Encoder(module, recipe.feature_dim or width, stages)


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


def _timm_encoder(recipe: Recipe, pretrained: bool) -> Encoder:
    import timm  # it takes seconds, which the other encoders need not pay

    name = recipe.model.removeprefix(TIMM)
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}; timm.list_models() gives the names")
    own_weights = pretrained and recipe.weights == "torchvision"
    try:
        config = timm.get_pretrained_cfg(name)
        size: dict[str, Any] = {"img_size": recipe.image_size} if config and config.fixed_input_size else {}
        module: Any = timm.create_model(name, pretrained=own_weights, num_classes=recipe.feature_dim, **size)
        with torch.no_grad():
            width = module.eval()(torch.zeros(2, 3, recipe.image_size, recipe.image_size)).shape[1]
    except Exception as error:  # timm's models and the Hub's client raise every kind
        if is_out_of_memory(error):
            raise
        start = "with its pretrained weights " if own_weights else ""
        raise UserError(f"{recipe.model} could not be built {start}for {recipe.image_size} px: {error}") from None

    settings = module.pretrained_cfg
    layers = settings["classifier"]
    classifier = tuple(f"{layer}." for layer in ([layers] if isinstance(layers, str) else layers or ()))
    if pretrained and not own_weights:
        load_pretrained(module, recipe, classifier)
    if recipe.frozen_stages and not hasattr(module, "group_matcher"):
        raise UserError(f"timm does not divide {name} into stages, so none can be frozen; use --frozen-stages 0")
    groups = timm.models.group_parameters(module, module.group_matcher(coarse=True)) if recipe.frozen_stages else {}
    stages = [[name for name in groups[index] if not name.startswith(classifier)] for index in sorted(groups)]
    return Encoder(module.train(), width, [stage for stage in stages if stage], settings["mean"], settings["std"])
