"""Each loss makes only the B×B×D products that it needs."""

from unittest import mock

import pytest
import torch

import wcl_fast
from bench import work
from bench.offline.host import counted_launches
from tests.support import make
from wcl_fast.selfcheck.cases import CASES, doubted_by_the_guide
from wcl_kernels import tiles
from wcl_kernels.tiled import sweeps

BATCH = 256


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Nothing reads these steps' buffers, and filling them would take minutes."""


def products(name, width, frozen=(), **options):
    inputs = make(CASES[name], BATCH, width)
    for key in frozen:
        inputs[key].requires_grad_(False)

    def step():
        loss = CASES[name](inputs, precision="fast", **options)
        if loss.requires_grad:
            loss.sum().backward()

    with tiles.tuned(fast_from=(0, 0)):
        return work.work_of(step).multiplications / (CASES[name].pairs(BATCH) * width)


def torch_products(name, frozen=(), width=8, **options):
    return products(name, width, frozen, backend="torch", **options)


def triton_products(name, width, frozen=(), **options):
    return products(name, width, frozen, backend="triton", **options)


# At D = 768, with 32,768 samples on one GPU or 1024 on each of 8 ranks: our products, and the dense formula's.
EXPECTED = {
    "InfoNCE": (3, 3),
    "InfoNCE, learnt temperature": (3, 3),
    "InfoNCE, frozen keys": (2, 2),
    "InfoNCE, B hard negatives": (6, 6),
    "InfoNCE, dot products": (3, 3),
    "InfoNCE, exact": (9, 3),
    "Cross-entropy": (3, 3),
    "Cross-entropy, frozen candidates": (2, 2),
    "Distillation": (6, 4),
    "SigLIP": (3, 3),
    "CLIP": (3.875, 3),
    "CLIP, workspace of 2 GiB": (3, 3),
    "InfoNCE across ranks": (3, 3),
    "SigLIP across ranks": (3, 3),
    "CLIP across ranks": (3, 6),
    "GTE's four directions": (8.258, 9),
    "Both directions, B hard negatives": (7.75, 6),
    "GIST, with a guide half as wide": (14.625, 10.5),
    "NT-Xent at t = 0.02": (2.064, 3),
}


@pytest.mark.parametrize("name", work.ROWS)
def test_the_table_of_work(name):
    row = work.ROWS[name]
    rows, ranks = (1024, 8) if row.across_ranks else (32768, 1)
    ours, dense = (count(row, rows, 768, ranks) for count in (work.ours, work.dense))
    assert (ours.products, dense.products) == pytest.approx(EXPECTED[name], abs=1e-3)
    assert ours.launches <= (600 if "GIST" in name else 400)
    # The candidates arrive in 2 bytes, and their gradients in 4.
    assert ours.received == pytest.approx((ranks - 1) * rows * 768 * 6, rel=0.02)


@pytest.mark.parametrize("batch", [1024, 4352, 2**16])
@pytest.mark.parametrize("name", ["InfoNCE", "InfoNCE, learnt temperature", "SigLIP"])
def test_three_products_at_any_batch_size(name, batch):
    assert work.ours(work.ROWS[name], batch, 320).products == 3


def test_no_product_is_repeated_where_the_default_workspace_is_at_its_largest():
    row = work.ROWS["InfoNCE, frozen keys"]._replace(across_ranks=True)
    assert work.ours(row, 4096, 320, ranks=80).products == 2


def test_no_grid_passes_cudas_limit():
    """A band takes all its candidates in one launch."""
    from wcl_kernels.gpu.host.launch import Launch

    query, key, negatives = torch.empty(256, 264), torch.empty(256, 264), torch.empty(1, 264).expand(2**21, -1)
    guide, grids = [x[:, :1] for x in (query, key, negatives)], []
    with (
        tiles.tuned(fast_from=(0, 0), tiles={"*": tiles.TileConfig(128, 16, 64, 8, 3)}),
        counted_launches(),
        mock.patch.object(Launch, "__call__", lambda launch, *arguments: grids.append(launch.grid)),
        mock.patch("wcl_kernels.gpu.plan.aligned", lambda *values: values),
        mock.patch("wcl_fast._call.call.Call.nan_unless_finite"),
    ):
        options = {"pair_weight": doubted_by_the_guide, "guide": guide, "backend": "triton", "precision": "fast"}
        wcl_fast.info_nce_loss(query.requires_grad_(), key, negatives, **options)
    assert max(grid[1] for grid in grids) == 65535


def test_exact_precision_makes_few_launches_without_a_workspace_too():
    row = work.ROWS["InfoNCE, exact"]
    assert work.ours(row._replace(options={**row.options, "workspace": 0}), 32768).launches <= 400


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the interpreter's products")
@pytest.mark.parametrize(("name", "width"), [("info-nce", 320), ("clip", 320), ("info-nce-guided", 320), ("wcl", 64)])
def test_the_counts_are_those_of_the_products_that_really_run(name, width, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    made, dot, inputs = [], InterpreterBuilder.create_dot, make(CASES[name], 64 if name == "wcl" else 260, width)

    def counted_dot(builder, a, b, *rest):
        made.append(a.data.size * b.data.shape[1])
        return dot(builder, a, b, *rest)

    def step():
        with tiles.tuned(fast_from=(0, 0), triangle_from=0):
            CASES[name](inputs, backend="triton", precision="fast", workspace=2**18).backward()

    expected = work.work_of(step).multiplications
    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted_dot)
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, left, right: made.append(left.numel() * right.shape[1]))
    step()
    assert sum(made) == expected


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["siglip", "info-nce", "info-nce-queue", "clip"])
def test_two_towers_take_three_products_on_the_torch_back_end(name, reduction, monkeypatch):
    monkeypatch.setattr(sweeps, "CPU_TILES", sweeps.TileSizes(64, 32, 96))
    assert torch_products(name, reduction=reduction) == 3


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["siglip", "siglip-same-id"])
def test_wide_siglip_takes_three_products_in_triton(name, reduction):
    assert triton_products(name, 768, reduction=reduction) == 3


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["siglip", "info-nce", "clip", "logsumexp"])
def test_an_upstream_vector_takes_a_fourth_unless_the_cosines_are_kept(name, backend):
    assert products(name, 768, backend=backend, reduction="none") == 3
    assert products(name, 768, backend=backend, reduction="none", workspace=0) == 4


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
        ("info-nce", ("key",), 3),
    ],
)
def test_products_of_rows_that_stay_on_chip(name, frozen, expected):
    assert triton_products(name, 64, frozen) == expected
