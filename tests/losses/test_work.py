"""Each loss makes only the B×B×D products that it needs."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.cases import CASES
from tests.support import make
from wcl_kernels import tiles
from wcl_kernels.gpu.host import launch, products
from wcl_kernels.tiled import sweeps

BATCH = 256


class MatrixProducts(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def step(name, width, frozen, **options):
    inputs = make(CASES[name], BATCH, width)
    for key in frozen:
        inputs[key].requires_grad_(False)
    loss = CASES[name](inputs, precision="fast", **options)
    if loss.requires_grad:
        loss.sum().backward()


def torch_products(name, frozen=(), **options):
    with MatrixProducts() as counted:
        step(name, 8, frozen, backend="torch", **options)
    return counted.multiplications / (CASES[name].pairs(BATCH) * 8)


def triton_products(name, width, frozen=(), **options):
    """The kernels are counted by their arguments, and not run."""
    pairs = []

    def count_kernel(self, *arguments):
        if "BLOCK_M" in self.fixed:
            variant, fixed = self.fixed["VARIANT"], self.fixed
            pulls = "backward" in variant.name and not variant.pairs.streamed
            visited = self.grid[0] * fixed["BLOCK_M"] * (fixed["end_column"] - fixed["first_column"])
            pairs.append(visited * (1 + bool(variant.pairs.guide_depth) + pulls))

    with (
        tiles.tuned(fast_from=(0, 0)),
        mock.patch.object(launch.Launch, "__call__", count_kernel),
        mock.patch.object(products, "multiply_halves", lambda total, left, right: pairs.append(left.numel())),
    ):
        step(name, width, frozen, backend="triton", **options)
    return sum(pairs) / CASES[name].pairs(BATCH)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["siglip", "info-nce", "info-nce-queue", "clip"])
def test_two_towers_take_three_products_on_the_torch_back_end(name, reduction, monkeypatch):
    monkeypatch.setattr(sweeps, "CPU_TILES", sweeps.TileSizes(64, 32, 96))
    assert torch_products(name, reduction=reduction) == 3


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["siglip", "siglip-same-id"])
def test_wide_siglip_takes_three_products_in_triton(name, reduction):
    assert triton_products(name, 768, reduction=reduction) == 3


def test_an_upstream_vector_takes_a_fourth():
    assert triton_products("siglip", 768, reduction="none") == torch_products("siglip", reduction="none") == 4


@pytest.mark.parametrize("name", ["siglip", "info-nce", "clip"])
def test_no_gradient_takes_one_product_and_a_frozen_tower_saves_one(name):
    first, second = CASES[name].inputs
    assert torch_products(name, (first, second)) == triton_products(name, 768, (first, second)) == 1
    with torch.no_grad():
        assert torch_products(name) == triton_products(name, 768) == 1
    assert torch_products(name, (first,)) == 2
    assert triton_products(name, 768, (first,)) == triton_products(name, 768) - 1


@pytest.mark.parametrize(
    ("name", "frozen", "expected"),
    [
        ("wcl", (), 7),
        ("bias", (), 0),
        *((name, (), 3) for name in ("nt-xent", "dcl", "hcl", "logistic", "triplet", "supcon")),
        ("triplet-semi-hard", (), 1),
        ("clip", (), 5),
        ("clip", ("image",), 3),
        ("info-nce-queue", ("key", "negatives"), 3),
    ],
)
def test_products_of_rows_that_stay_on_chip(name, frozen, expected):
    assert triton_products(name, 64, frozen) == expected
