"""The weights that follow the biased encoder or the attribute, against their dense formulas."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

from wcl_train.data.pipeline import Batch
from wcl_train.recipe import Recipe
from wcl_train.training.methods import compute_losses

PAIRS = 7
ATTRIBUTES = torch.tensor([0, 0, 1, 2, 1, 0, 2])
NO_NEGATIVE = torch.eye(PAIRS, dtype=torch.bool).repeat(2, 2)


def embeddings():
    return [x.requires_grad_() for x in torch.randn(2, 2 * PAIRS, 5, generator=torch.Generator().manual_seed(0))]


def dense_loss(method, z, b, t, k):
    cos, guide_cos = (F.normalize(x.double()) @ F.normalize(x.double()).T for x in (z, b))
    u, v = (F.normalize((c / t).exp().masked_fill(NO_NEGATIVE, 0)) for c in (cos, guide_cos))
    weights = {
        "reversed-weight": (v / (u + v)) ** k,
        "guide-weight": (k * guide_cos).exp(),
        "attribute-oracle": torch.where((ATTRIBUTES[:, None] == ATTRIBUTES).repeat(2, 2), math.exp(k), math.exp(-k)),
    }[method]
    logits = (cos / t + weights.detach().log().masked_fill(NO_NEGATIVE, 0)).fill_diagonal_(-math.inf)
    return F.cross_entropy(logits, torch.arange(2 * PAIRS).roll(PAIRS))


@pytest.mark.parametrize("method", ["reversed-weight", "guide-weight", "attribute-oracle"])
@pytest.mark.parametrize(("t", "k"), [(0.5, 1.0), (0.05, 4.0), (0.01, 50.0)])
def test_the_loss_and_its_gradient_are_the_dense_formulas(method, t, k):
    z, b = embeddings()
    recipe = Recipe(method=method, temperature=t, weight_strength=k)
    loss = compute_losses(recipe, [z, b], Batch(z, ATTRIBUTES, ATTRIBUTES), ranks=1)["loss"]
    expected = dense_loss(method, z, b, t, k)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradient, to_guide = torch.autograd.grad(loss, [z, b], allow_unused=True)
    (right,) = torch.autograd.grad(expected, z)
    assert (gradient - right).norm() < 1e-3 * right.norm() and to_guide is None


def rank_of_two(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    own = torch.arange(2 * PAIRS) % PAIRS % 2 == rank  # four images and three
    for method in ("reversed-weight", "guide-weight"):
        z, b = embeddings()
        recipe = Recipe(method=method, temperature=0.3, weight_strength=2.0)
        loss = compute_losses(recipe, [z[own], b[own]], None, ranks=2)["loss"]
        expected = dense_loss(method, z, b, 0.3, 2.0)
        for ours, right in ((loss.detach(), expected), [torch.autograd.grad(x, z)[0] for x in (loss, expected)]):
            dist.all_reduce(ours)
            torch.testing.assert_close(ours / 2, right.float(), rtol=1e-4, atol=1e-6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used CUDA cannot fork")
def test_two_uneven_ranks_average_to_the_loss_of_the_whole_batch(tmp_path):
    mp.start_processes(rank_of_two, (tmp_path / "store",), nprocs=2, start_method="fork")
