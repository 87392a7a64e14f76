"""Negatives of other kinds, dot products, views in SupCon, a scheduled β, and `positive_rank`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import wcl_fast
from bench import parity
from tests.support import DEVICE, assert_near, gradients, make, run
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels import tiles

every_backend = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])


@every_backend
@pytest.mark.parametrize("in_batch", [False, True])
@pytest.mark.parametrize("name", ["info-nce-queue", "info-nce-own"])
def test_which_negatives_a_query_meets(name, in_batch, backend):
    case = CASES[name]
    inputs = make(case, 6, 8)
    query, key, negatives = (F.normalize(x.double(), dim=-1) for x in inputs.values())
    keys = query @ key.T if in_batch else (query * key).sum(1, keepdim=True)
    others = (query[:, None] * negatives).sum(2)
    targets = torch.arange(6, device=DEVICE) * in_batch
    expected = F.cross_entropy(torch.cat([keys, others], 1) / 0.07, targets)
    assert_near(run(case, inputs, in_batch=in_batch, backend=backend), [expected, gradients(case, inputs, expected)])


def test_no_negatives_at_all_is_an_error():
    with pytest.raises(ValueError, match=r"in_batch=False .* negatives is None"):
        wcl_fast.info_nce_loss(torch.ones(2, 3), torch.ones(2, 3), in_batch=False)


@pytest.mark.parametrize("name", ["info-nce-queue", "info-nce-own"])
def test_a_half_precision_gradient_is_rounded_once(name, backend):
    """The positive's part and the negatives' part nearly cancel in a tight cluster."""
    case = CASES[name]
    inputs = {key: (1 + 0.05 * x).detach().bfloat16().requires_grad_() for key, x in make(case, 64, 32).items()}
    found = run(case, inputs, backend=backend, precision="exact")[1]
    assert_near([found], run(case, parity.copies(inputs, torch.float64), backend="reference")[1:], 2**-9)


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("name", ["info-nce", "info-nce-queue", "clip", "siglip"])
def test_dot_products_of_rows_from_a_hundredth_to_a_hundred_long(name, precision, backend):
    """The scale keeps the largest possible logit where the table's t = 0.07 has it, and then where t = 0.01 does."""
    case, generator = CASES[name], torch.Generator().manual_seed(0)
    inputs = {}
    for key, x in make(case, 60, 48, clustered=True).items():
        lengths = torch.logspace(-2, 2, len(x))[torch.randperm(len(x), generator=generator), None].to(DEVICE)
        inputs[key] = (F.normalize(x.detach()) * lengths).requires_grad_()
    for t, table in ((700, 0.07), (100, 0.01), (1, 0.01)):
        errors = parity.measure(case, inputs, t, backend, precision, normalize=False)
        parity.hold(errors, parity.tolerance(precision, table), f"t = {t}")


def test_dot_products_are_not_cosines():
    query, key = make(CASES["info-nce"], 5, 8).values()
    expected = F.cross_entropy(query @ key.T / 2, torch.arange(5, device=DEVICE))
    assert_near([wcl_fast.info_nce_loss(query, key, temperature=2, normalize=False, backend="reference")], [expected])


@every_backend
@pytest.mark.parametrize("labels", [None, [3, 1, 3, 2, 1]])
def test_supcon_over_views(labels, backend):
    (views,) = make(CASES["supcon-views"], 5, 8).values()
    classes = torch.tensor(labels or range(5), device=DEVICE)
    flat = views.transpose(0, 1).flatten(0, 1)
    for reduction in ("none", "mean"):
        found = wcl_fast.supcon_loss(views, labels and classes, reduction=reduction, backend=backend)
        expected = wcl_fast.supcon_loss(flat, classes.repeat(3), reduction=reduction, backend="reference")
        assert_near([found], [expected])


def test_a_schedule_of_beta_compiles_once():
    torch.compiler.reset()
    case, counter = CASES["hcl"], CompileCounterWithBackend("aot_eager")
    inputs = make(case, 4, 8)
    compiled = torch.compile(lambda beta: case(inputs, beta=beta), fullgraph=True, backend=counter)
    for beta in torch.linspace(0, 4, 20).tolist():
        assert_near([compiled(torch.tensor(beta, device=DEVICE))], [case(inputs, beta=beta, backend="reference")])
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="beta gets no gradient"):
        case(inputs, beta=torch.ones((), requires_grad=True))


@every_backend
@pytest.mark.parametrize("views", [False, True])
def test_positive_rank(views, backend):
    x1, x2 = (x.detach() for x in make(CASES["rank"], 150, 16, clustered=True).values())
    x2[7] = x2[8]  # a tie counts against the positive
    sample = torch.arange(150, device=DEVICE)
    ids, mask = sample // 2 + 2**60 * (sample > 20) + sample * (sample <= 20) * 1000, sample % 11 != 5
    anchors, candidates = (torch.cat([x1, x2]),) * 2 if views else (x1, x2)
    cos = F.normalize(anchors.double()) @ F.normalize(candidates.double()).T
    ahead = cos > F.cosine_similarity(x1.double(), x2.double()).repeat(1 + views)[:, None] - 1e-9
    for keywords, counts in [
        ({}, sample[:, None] != sample),
        ({"ids": ids, "mask": mask}, (ids[:, None] != ids) & mask & mask[:, None]),
    ]:
        ranks = wcl_fast.positive_rank(x1, x2, views=views, backend=backend, **keywords)
        assert ranks.dtype == torch.int64 and ranks.any()
        assert torch.equal(ranks, (ahead & counts.repeat(1 + views, 1 + views)).sum(1))


@every_backend
def test_a_collapsed_encoder_ranks_every_positive_last(backend):
    same = torch.randn(32, generator=torch.Generator().manual_seed(0)).expand(40, 32).to(DEVICE)
    assert (wcl_fast.positive_rank(same, same, backend=backend) == 39).all()
    assert (wcl_fast.positive_rank(same, same, views=True, backend=backend) == 78).all()


@every_backend
def test_a_nan_anchor_is_never_ranked_first(backend):
    x = torch.eye(3, device=DEVICE)
    query = x.clone()
    query[1] = math.nan
    assert (wcl_fast.positive_rank(query, x, backend=backend) == 0).tolist() == [True, False, True]


@pytest.mark.parametrize("name", ["supcon", "clip-same-id", "wcl-distance"])
def test_by_default_rows_that_have_drawn_together_keep_their_gradient_under_autocast(name):
    case, generator = CASES[name], torch.Generator().manual_seed(0)
    classes, centres = torch.arange(64, device=DEVICE) % 4, torch.randn(4, 64, generator=generator).to(DEVICE)
    inputs = make(case, 64, 64) | {key: classes for key in ("labels", "ids") if key in (*case.inputs, *case.per_batch)}
    for key in case.frozen or case.trained:  # WCL's biased encoder has one centre
        inputs[key].detach().normal_(0, 0.01, generator=generator).add_(centres[0 if case.frozen else classes])
    expected = run(case, parity.copies(inputs, torch.float64), 0.07, backend="reference")
    with torch.autocast(DEVICE, torch.bfloat16), tiles.tuned(fast_from=(0, 0)):
        default, rounded = (run(case, inputs, 0.07, backend="triton", precision=each) for each in ("auto", "fast"))
    assert_near(default, expected, 2e-3)
    assert parity.relative(rounded[1], expected[1]) > 1e-2
