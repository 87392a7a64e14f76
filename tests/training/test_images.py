"""Every kind of image file gives its picture, or is refused."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.training.support import TINY
from wcl_train.data import load_data
from wcl_train.data.images import Levels, open_image
from wcl_train.data.pipeline import Pipeline, plain_batches
from wcl_train.errors import UserError
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World

RAMP = np.tile(np.linspace(0, 1, 64), (32, 1))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("I;16", "png")])
def test_every_colour_mode_gives_the_same_pixels(mode, suffix, tmp_path):
    grey = Image.new("RGB", (8, 8), (100, 100, 100))
    image = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / f"image.{suffix}", quality=100)
    assert np.array_equal(open_image(tmp_path / f"image.{suffix}"), grey)


def test_deep_and_transparent_images_keep_their_picture(tmp_path):
    (tmp_path / "deep.pgm").write_bytes(b"P5 2 1 65535 " + np.array([0x1000, 0x8000], ">u2").tobytes())
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "drawing.png")
    assert np.asarray(open_image(tmp_path / "deep.pgm"))[0, :, 0].tolist() == [0x10, 0x80]
    assert np.asarray(open_image(tmp_path / "drawing.png"))[0, :, 0].tolist() == [0, 255]


def test_sixteen_bits_keep_their_upper_eight(tmp_path):
    values = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    Image.fromarray(values).save(tmp_path / "all.png")
    assert np.array_equal(np.asarray(open_image(tmp_path / "all.png"))[..., 0], values >> 8)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("float32", 0, 1),
        ("float32", 0, 65535),
        ("int32", 0, 255),
        ("int32", -1000, 3000),
        ("int32", 0, 1 << 24),
        ("uint16", 0, 255),
        ("uint16", 0, 4095),
        ("uint16", 7000, 8000),
    ],
)
def test_other_ranges_are_refused_until_they_are_stated(dtype, black, white, tmp_path):
    Image.fromarray((black + (white - black) * RAMP).astype(dtype)).save(path := tmp_path / "image.tif")
    with pytest.raises(UserError, match=r"image\.tif has values from .* --white-level"):
        open_image(path)
    assert np.asarray(open_image(path, levels=Levels(black, white)))[..., 0] == pytest.approx(255 * RAMP, abs=1.5)


def test_pixels_that_are_not_finite_are_refused(tmp_path):
    Image.fromarray(np.array([[0, np.nan]], np.float32)).save(tmp_path / "image.tif")
    with pytest.raises(UserError, match="not finite"):
        open_image(tmp_path / "image.tif", levels=Levels(0, 1))


def write_deep_colour(path, white):
    """Pillow cannot write a PNG file with 16-bit colour."""
    rows = b"".join(b"\0" + (white * row).repeat(3).astype(">u2").tobytes() for row in RAMP)
    chunks = [b"IHDR" + struct.pack(">2I5B", 64, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def test_sixteen_bit_colour_is_read_only_if_it_keeps_its_contrast(tmp_path):
    full = open_image(write_deep_colour(tmp_path / "full.png", 65535))
    assert np.asarray(full)[..., 1] == pytest.approx(255 * RAMP, abs=1)
    for white, levels in ((255, None), (4095, None), (4095, Levels(0, 4095))):
        with pytest.raises(UserError, match="16-bit colour image"):
            open_image(write_deep_colour(tmp_path / "dim.png", white), levels=levels)


@pytest.mark.parametrize("size", [8, 72], ids=["kept in memory", "read at each step"])
def test_one_range_serves_the_whole_data_set(size, tmp_path):
    for i, value in enumerate((1000, 3000)):
        Image.fromarray(np.full((8, 8), value, np.float32)).save(tmp_path / f"{i}.tif")
    keys = {"white_level": 4000, "image_size": size, "batch_size": 2, "workers": 0, "color_strength": 0, "grey": 0}
    recipe, cpu = load_recipe("folder", {"data": str(tmp_path), **keys}), World(torch.device("cpu"))
    data = load_data(recipe, cpu)
    (plain,), (batch,) = plain_batches(data.train, recipe, cpu.device), Pipeline(recipe, data, cpu).batches(0, 1)
    assert plain.unique().tolist() == batch.views.unique().tolist() == [64, 192]


def test_a_run_does_not_go_on_with_another_range(folder, wcl, tmp_path):
    command = ["train", "folder", "--data", folder, *TINY, "--out", tmp_path / "run"]
    wcl(*command)
    assert "already finished" in wcl(*command, "--white-level", 65535)  # which is how the first release read them
    assert "trained on other data" in wcl(*command, "--white-level", 4095, fails=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("mode", "suffix"), [("L", "tif"), ("RGBA", "tif"), ("I;16", "tif"), ("RGB", "png")])
def test_images_are_turned_upright(orientation, mode, suffix, tmp_path):
    values = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    grey = Image.fromarray(values)
    grey.getexif()[0x112] = orientation
    image = Image.fromarray(values.astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / f"image.{suffix}", exif=grey.getexif())
    assert np.array_equal(np.asarray(open_image(tmp_path / f"image.{suffix}"))[..., 0], ImageOps.exif_transpose(grey))
