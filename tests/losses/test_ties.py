"""A copy of the positive ties with it in a weight function and in mining. A row that is only very near it does not."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_near
from wcl_fast import info_nce_loss, logsumexp, margin_triplet_loss, nt_xent_loss
from wcl_kernels import tiles
from wcl_kernels.weight_stats import fingerprints

BACKENDS = [("reference", "exact"), ("torch", "exact"), ("triton", "exact"), ("triton", "fast")]
RULES = {"main": lambda pair: pair.cos == pair.positive, "guide": lambda pair: pair.guide_cos == pair.guide_positive}


def twice(width, seed):
    """24 queries, and their keys, of which row n + 12 is a copy of row n."""
    generator = torch.Generator().manual_seed(seed)
    key = torch.randn(12, width, generator=generator).repeat(2, 1)
    return (key + torch.randn(24, width, generator=generator)).to(DEVICE), key.to(DEVICE)


@pytest.fixture(autouse=True)
def fast_at_any_size():
    with tiles.tuned(fast_from=(0, 0)):
        yield


@pytest.mark.parametrize(("backend", "precision"), BACKENDS)
@pytest.mark.parametrize("encoder", RULES)
@pytest.mark.parametrize("place", ["keys", "negatives", "own negatives", "views", "candidates"])
def test_only_copies_tie(backend, precision, encoder, place):
    """The function keeps ties alone, so each anchor has one negative that is as strong as its positive."""
    main, guide = twice(64, 0), twice(40, 1)
    query, key = [x.requires_grad_() for x in main]
    common = {"backend": backend, "precision": precision, "pair_weight": RULES[encoder], "reduction": "none"}
    if place == "candidates":
        index = torch.arange(24, device=DEVICE)
        found = logsumexp(*main, guide=guide, positive=index, anchor_ids=index, candidate_ids=index, **common)
        found = F.softplus(found - F.cosine_similarity(query, key))
    elif place == "views":
        found = nt_xent_loss(*main, guide=guide, temperature=1.0, **common)[:24]
    elif place == "keys":
        found = info_nce_loss(*main, guide=guide, temperature=1.0, **common)
    else:
        extra = [
            x[:12].detach() if place == "negatives" else x[:12].detach().expand(24, -1, -1) for _, x in (main, guide)
        ]
        found = info_nce_loss(*main, extra[0], guide=(*guide, extra[1]), temperature=1.0, in_batch=False, **common)
    assert_near([found], [torch.full_like(found, math.log(2))], 1e-3)

    # The backward pass agrees: the copy takes half of the softmax, so it pushes as hard as the positive pulls.
    by_query, by_key = torch.autograd.grad(found[:12].sum(), [query, key])
    assert by_query.norm() < 2e-3 * by_key.norm()


@pytest.mark.parametrize(("backend", "precision"), BACKENDS[:3])
def test_a_row_just_behind_the_positive_is_no_tie(backend, precision):
    query, key = twice(64, 0)
    away = F.normalize(query) - F.cosine_similarity(query, key)[:, None] * F.normalize(key)
    behind = F.normalize(key) - 4e-6 * away
    rule = {"pair_weight": lambda pair: pair.cos >= pair.positive, "backend": backend, "precision": precision}
    assert info_nce_loss(query[:1], key[:1], behind[:1], **rule) == 0


@pytest.mark.parametrize(("backend", "precision"), BACKENDS)
def test_a_function_that_compares_nothing_sees_the_tie_too(backend, precision):
    query, key = twice(64, 0)
    gap = {"pair_weight": lambda pair: pair.positive - pair.cos, "positive": torch.zeros(24, device=DEVICE).long()}
    assert logsumexp(query, key[[0, 12]], backend=backend, precision=precision, **gap).isneginf().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fingerprints_tell_signs_and_places_apart(dtype):
    bits = (torch.arange(2**14)[:, None] >> torch.arange(14)) & 1
    for rows in (bits, 2 * bits - 1):
        assert len(fingerprints(rows.to(DEVICE, dtype)).unique()) == 2**14
    assert len(fingerprints(torch.tensor([[0.0, 1.0], [-0.0, 1.0]], dtype=dtype, device=DEVICE)).unique()) == 1


def test_fingerprints_tell_apart_all_rows_with_two_small_words():
    """They would collide if one place's factor were a small multiple of another's, or two of their sums were equal."""
    units = fingerprints(torch.eye(1536, dtype=torch.int16, device=DEVICE).view(torch.float32))
    first, second = units[torch.triu_indices(1536, 1536, 1, device=DEVICE)]
    sums = torch.cat([first + second, *(n * units for n in range(1, 33))])
    assert len(sums.unique()) == len(sums)


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize("rows", [1, 6])
def test_ties_among_transposed_rows_of_one_number(backend, rows):
    inputs = [torch.linspace(-1, n, rows, device=DEVICE)[None].T for n in (1, 2, 3)]
    rule = {"pair_weight": lambda pair: pair.cos < pair.positive, "backend": backend}
    plain = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    assert info_nce_loss(*inputs, **rule) == info_nce_loss(*plain, **rule)


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize("second", [torch.float16, torch.float32])
def test_ties_in_another_dtype_than_autocasts(backend, second):
    z1, z2 = twice(16, 0)
    z1, z2 = z1.half(), z2.to(second)
    for loss, option in (
        (margin_triplet_loss, {"mining": "semi_hard"}),
        (nt_xent_loss, {"pair_weight": RULES["main"]}),
    ):
        with torch.autocast(DEVICE, torch.bfloat16):
            found = loss(z1, z2, backend=backend, **option)
        assert_near([found], [loss(z1.double(), z2.double(), backend="reference", **option)])


@pytest.mark.parametrize(("backend", "precision"), BACKENDS)
def test_a_copy_of_the_positive_is_not_mined(backend, precision):
    z1, z2 = twice(96, 0)
    z = F.normalize(torch.cat([z1, z2]).double())
    cos, positive = z @ z.T, (z * z.roll(24, 0)).sum(1, keepdim=True)
    itself = torch.eye(48, dtype=torch.bool, device=DEVICE)
    below = (cos < positive - 1e-9) & ~itself
    expected = (cos.masked_fill(~below, -2).amax(1) - positive.squeeze(1) + 0.8).relu()
    found = margin_triplet_loss(
        z1, z2, margin=0.8, mining="semi_hard", reduction="none", backend=backend, precision=precision
    )
    assert_near([found], [expected], 1e-4)
