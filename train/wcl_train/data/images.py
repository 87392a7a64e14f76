"""Decoding image files, and checking all of them before a run starts."""

import hashlib
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import tqdm

from wcl_train.errors import UserError, some
from wcl_train.recipe import Recipe

T = TypeVar("T")


class Levels(NamedTuple):
    """The values that become black and white in every image of more than 8 bits."""

    black: float
    white: float


class Loaded(NamedTuple):
    images: Tensor  # uint8 [n, 3, size, size]
    digests: list[int]  # of the images before they were cropped


SIXTEEN_BITS = Levels(0, 65535)
FEWEST_SHADES = 16  # of 256. An image that would keep fewer was not meant to be read as 16 bits.


def stated_levels(recipe: Recipe) -> Levels | None:
    levels = Levels(float(recipe.black_level), float(recipe.white_level))
    return levels if any(levels) else None


def open_image(path: Path, draft: int | None = None, levels: Levels | None = None) -> Image.Image:
    """Decode to upright RGB. With `draft`, a JPEG may be decoded at a smaller scale, down to that side."""
    try:
        # Given a name and not a file, Pillow maps an uncompressed TIFF into memory and scrambles it if it is turned.
        with path.open("rb") as file, Image.open(file) as image:
            if draft:
                image.draft(None, (draft, draft))
            sixteen_bits = any(re.search(";16[BLN]", str(tile)) for tile in image.tile)
            image.load()
            upright = ImageOps.exif_transpose(image)
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not a readable image (its format is unknown)") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error})") from None
    if upright.mode.startswith(("I", "F")):
        upright = Image.fromarray(_to_eight_bits(np.asarray(upright), levels, path))
    elif sixteen_bits:
        _check_deep_colour(upright, levels, path)
    if upright.has_transparency_data:  # the colour under a transparent pixel is arbitrary, and often black
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def _to_eight_bits(values: np.ndarray, levels: Levels | None, path: Path) -> np.ndarray:
    """Stretching each image by its own range would change their brightness relative to each other."""
    if not np.isfinite(values).all():
        raise UserError(f"{path} has pixels that are not finite")
    if levels is None:
        low, high = float(values.min()), float(values.max())
        if values.dtype.kind == "f" or low < 0 or high > 65535 or 0 < high - low < 256 * FEWEST_SHADES:
            raise UserError(
                f"{path} has values from {low:g} to {high:g}, which fit neither 8 nor 16 bits; "
                "give the range of the whole data set with --white-level and, unless it is 0, --black-level"
            )
        levels = SIXTEEN_BITS
    shares = (values.astype(np.float64) - levels.black) / (levels.white - levels.black)
    return (256 * shares).clip(0, 255).astype(np.uint8)


def _check_deep_colour(image: Image.Image, levels: Levels | None, path: Path) -> None:
    """Pillow keeps only the upper 8 bits of 16-bit colour, so no other range can be applied to it."""
    if levels is None:
        values = np.asarray(image.convert("RGB"))
        usable = values.max() >= FEWEST_SHADES and not 0 < np.ptp(values) < FEWEST_SHADES
    else:
        usable = levels == SIXTEEN_BITS
    if not usable:
        raise UserError(
            f"{path} is a 16-bit colour image that would lose its contrast, as only its upper 8 bits can be read; "
            "convert the data set to 8 bits, or accept that with --white-level 65535"
        )


def centre_crop(image: Image.Image, size: int, share: float = 1.0) -> Tensor:
    """The central square, whose side is `share` of the shorter side, as uint8 [3, size, size]."""
    side = min(image.size) * share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return pil_to_tensor(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))


def digest_pixels(pixels: np.ndarray) -> int:
    """A number that fits an int64, and that only identical images share."""
    digest = hashlib.blake2b(repr(pixels.shape).encode(), digest_size=8)
    digest.update(pixels.tobytes())
    return int.from_bytes(digest.digest(), "little", signed=True)


def digest_images(images: Tensor) -> list[int]:
    """For uint8 [n, channels, height, width]. An RGB image gets the digest that its PNG file would."""
    return [digest_pixels(image) for image in images.permute(0, 2, 3, 1).numpy()]


def load_images(paths: Sequence[Path], size: int, levels: Levels | None = None) -> Loaded:
    def load(path: Path) -> tuple[Tensor, int]:
        image = open_image(path, 2 * size, levels)
        return centre_crop(image, size), digest_pixels(np.asarray(image))

    results = _for_each(paths, load, "loading images")
    return Loaded(torch.stack([crop for crop, _ in results]), [digest for _, digest in results])


def check_images(paths: Sequence[Path], draft: int, levels: Levels | None) -> list[int]:
    """Decode every file, and return the digests."""
    return _for_each(paths, lambda path: digest_pixels(np.asarray(open_image(path, draft, levels))), "checking images")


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
        raise UserError(f"{len(problems)} of {len(paths)} images cannot be used:{some(problems)}")
    return results
