"""Augmentations for a whole batch on its device, with a separate random draw for each image.

torchvision's transforms make one draw for a batch. These take floats in [0, 1], shaped [n, 3, h, w],
and read nothing back from the device.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import AutoAugmentPolicy, v2

from wcl_train.recipe import Recipe

CHUNK_PIXELS = {"cpu": 1 << 17, "cuda": 1 << 25}  # stay in the CPU's cache; bound the GPU's temporaries
AUTO_AUGMENT_GROUP = 8  # images that share one of AutoAugment's draws


def augment(images: Tensor, recipe: Recipe, *, cropped: bool) -> Tensor:
    """One random uint8 view of each uint8 image. `cropped` images already had their random crop."""
    rows = max(1, CHUNK_PIXELS[images.device.type] // recipe.image_size**2)
    views = torch.cat([_augment(chunk, recipe, cropped) for chunk in images.split(rows)])
    if recipe.auto_augment != "none":
        policy = _auto_augment(recipe.auto_augment)
        views = torch.cat([policy(group) for group in views.split(AUTO_AUGMENT_GROUP)])
    return views


def _augment(images: Tensor, recipe: Recipe, cropped: bool) -> Tensor:
    x = images.float() / 255
    if not cropped or recipe.rotation:
        x = crop_and_rotate(x, recipe.image_size, None if cropped else recipe.crop_scale, recipe.rotation)
    x = x.expand(-1, 3, -1, -1)
    if recipe.flip:
        x = torch.where(_chance(x, 0.5), x.flip(-1), x)
    if recipe.color_strength:
        x = jitter(x, recipe.color_strength)
    if recipe.grey:
        x = torch.lerp(x, luma(x), _chance(x, recipe.grey).float())
    if recipe.blur:
        x = torch.lerp(x, blur(x, _uniform(x, 0.1, 2.0)), _chance(x, recipe.blur).float())
    if recipe.noise:
        x = x.add(torch.randn(x.shape, device=x.device), alpha=recipe.noise).clamp_(0, 1)
    return (255 * x).round().byte()


def crop_and_rotate(x: Tensor, size: int, least_area: float | None, degrees: float) -> Tensor:
    """A random resized crop with an aspect ratio of 3/4 to 4/3, turned about its centre."""
    n, device = len(x), x.device
    extent = torch.ones(n, 2, device=device)
    if least_area is not None:
        # Like torchvision: the first of ten draws that fits, or else the whole image.
        area = torch.empty(n, 10, device=device).uniform_(least_area, 1)
        ratio = torch.empty(n, 10, device=device).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
        draws = torch.cat([torch.stack([area * ratio, area / ratio], -1).sqrt(), extent[:, None]], 1)
        first = (draws.amax(-1) <= 1).byte().argmax(1)
        extent = draws.take_along_dim(first[:, None, None], 1)[:, 0]
    centre = (1 - extent) * torch.empty(n, 2, device=device).uniform_(-1, 1)
    angle = _uniform(x, -degrees, degrees).flatten().deg2rad()
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).view(n, 2, 2) * extent[:, None]
    fine = max(1, min(x.shape[-2:]) // size)  # samples averaged along a pixel's side, so that shrinking does not alias
    shape = [n, 3, fine * size, fine * size]
    grid = F.affine_grid(torch.cat([turn, centre[..., None]], -1), shape, align_corners=False)
    sampled = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    return F.avg_pool2d(sampled, fine) if fine > 1 else sampled


def jitter(x: Tensor, strength: float) -> Tensor:
    """SimCLR's colour distortion on 80% of the images. The order of its four steps is drawn once a call."""
    applied = _chance(x, 0.8)
    for step in torch.randperm(4).tolist():
        if step == 3:
            x = shift_hue(x, applied * _uniform(x, -0.2 * strength, 0.2 * strength))
        else:
            change = applied * _uniform(x, -min(1, 0.8 * strength), 0.8 * strength)
            x = (brightness, contrast, saturation)[step](x, 1 + change)
    return x


def luma(x: Tensor) -> Tensor:
    return (0.299 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def brightness(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).clamp_(0, 1)


def contrast(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).add_(luma(x).mean((2, 3), keepdim=True) * (1 - factor)).clamp_(0, 1)


def saturation(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).add_(luma(x) * (1 - factor)).clamp_(0, 1)


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    from_green_or_blue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, from_green_or_blue) / chroma.clamp(min=1e-8) + 6 * turns
    # Red, green and blue peak at 0, 2 and 4 sixths of the circle, and fade between one and two sixths away.
    away = sixths - torch.arange(0, 6, 2, device=x.device).view(1, 3, 1, 1)
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    return value - chroma * away.sub_(1).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian whose kernel is a tenth of the side, and at least 3."""
    n, channels, height, width = x.shape
    radius = max(1, width // 20)
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernels = (-0.5 * (offsets / sigma.view(n, 1)) ** 2).softmax(-1).repeat_interleave(channels, 0)
    planes = F.pad(x, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=n * channels)
    return F.conv2d(planes, kernels[:, None, :, None], groups=n * channels).view(n, channels, height, width)


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(x), 1, 1, 1, device=x.device).uniform_(low, high)


def _chance(x: Tensor, probability: float) -> Tensor:
    return _uniform(x, 0, 1) < probability


@cache
def _auto_augment(policy: str) -> v2.AutoAugment:
    return v2.AutoAugment(AutoAugmentPolicy(policy))
