"""Decoding image files, and checking all of them before a run starts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import tqdm

from wcl_train.errors import UserError

T = TypeVar("T")


def open_image(path: Path, draft: int | None = None) -> Image.Image:
    """Decode to upright RGB. With `draft`, a JPEG may be decoded at a smaller scale, down to that side."""
    try:
        with Image.open(path) as image:
            if draft:
                image.draft(None, (draft, draft))
            image.load()
            upright = ImageOps.exif_transpose(image)
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error})") from None
    if upright.mode.startswith("I"):  # 16 bits: Pillow's conversion would clip nearly every pixel to white
        upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    if upright.has_transparency_data:  # the colour under a transparent pixel is arbitrary, and often black
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def centre_crop(image: Image.Image, size: int, share: float = 1.0) -> Tensor:
    """The central square, whose side is `share` of the shorter side, as uint8 [3, size, size]."""
    side = min(image.size) * share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return pil_to_tensor(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))


def load_images(paths: Sequence[Path], size: int) -> Tensor:
    return torch.stack(_for_each(paths, lambda path: centre_crop(open_image(path, 2 * size), size), "loading images"))


def check_images(paths: Sequence[Path]) -> None:
    _for_each(paths, lambda path: open_image(path, draft=8).size, "checking images")


def _for_each(paths: Sequence[Path], read: Callable[[Path], T], title: str) -> list[T]:
    """Read every file, and report the bad ones together."""
    results: list[T] = []
    problems: list[str] = []
    with ThreadPoolExecutor() as pool, tqdm(total=len(paths), desc=title, unit="image", delay=2, leave=False) as bar:
        for start in range(0, len(paths), 1024):
            for future in [pool.submit(read, path) for path in paths[start : start + 1024]]:
                try:
                    results.append(future.result())
                except UserError as error:
                    problems.append(str(error))
                bar.update()
    if problems:
        shown = "\n  ".join(problems[:10] + ["..."] * (len(problems) > 10))
        raise UserError(f"{len(problems)} of {len(paths)} images cannot be used:\n  {shown}")
    return results
