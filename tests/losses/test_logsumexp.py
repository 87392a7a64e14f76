"""`logsumexp` against its formula in float64, which is written out here."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from tests.support import DEVICE, assert_near
from wcl_fast import logsumexp, op
from wcl_fast.selfcheck.accuracy import tolerance, worst_anchor
from wcl_kernels import tiles

BACKENDS = ["torch", "triton", "reference"]


def rows(count, width=48, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(count, width, generator=generator) + 0.5).to(DEVICE).requires_grad_()


def draw(high, count, seed=0):
    return torch.randint(high, (count,), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def cosines(a, b):
    return F.normalize(a.double()) @ F.normalize(b.double()).T


def formula(cos, t, weights):
    """Only for the anchors that have something to sum."""
    weights = weights * torch.ones_like(cos)
    some = weights.sum(1) > 0
    return (cos[some] / t + weights[some].log()).logsumexp(1), some


def assert_matches(found, expected, some, trained, limits):
    assert found[~some].isneginf().all()
    assert worst_anchor(found[some].detach(), expected.detach()) <= limits.anchor
    upstream = torch.linspace(0.5, 1.5, len(expected), device=DEVICE)
    ours, true = (torch.autograd.grad((x * upstream).sum(), trained) for x in (found[some], expected))
    assert_near(ours, true, limits.gradient)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("anchors", "candidates"), [(1, 1), (1, 70), (70, 1), (63, 129), (128, 64), (129, 257)])
@pytest.mark.parametrize("learnt", [False, True])
def test_sizes_around_a_tile(backend, anchors, candidates, learnt):
    a, c = rows(anchors), rows(candidates, seed=1)
    t = torch.tensor(0.1, device=DEVICE, requires_grad=True) if learnt else 0.1
    found = logsumexp(a, c, temperature=t, backend=backend)
    assert_matches(found, *formula(cosines(a, c), t, 1), [a, c, t][: 2 + learnt], tolerance("exact", 0.1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("precision", "t", "width"), [("exact", 0.01, 48), ("fast", 0.5, 128), ("fast", 0.07, 300)])
def test_every_keyword_at_once(backend, precision, t, width):
    a, c, guide = rows(70, width), rows(90, width, 1), (rows(70, 20, 2), rows(90, 20, 3))
    anchor_ids, candidate_ids, positive, copies = draw(9, 70), draw(9, 90, 1), draw(90, 70, 2), draw(4, 90, 3) / 2
    values, t = [draw(5, 70, n) / 4 for n in range(4)], torch.tensor(t, device=DEVICE, requires_grad=True)

    def weight(pair):
        first, second, third, fourth = pair.values
        doubt = op.sigmoid(3 * (pair.guide_positive - pair.guide_cos) + second)
        return first * doubt * op.exp(third * (pair.cos - pair.positive) - 2 * fourth)

    cos, guide_cos, (first, second, third, fourth) = cosines(a, c), cosines(*guide), [x[:, None] for x in values]
    gap, guide_gap = (x.detach() - x.detach().gather(1, positive[:, None]) for x in (cos, guide_cos))
    weights = first * (second - 3 * guide_gap).sigmoid() * (third * gap - 2 * fourth).exp()
    expected, some = formula(cos, t, weights * copies * (anchor_ids[:, None] != candidate_ids))
    keywords = {"anchor_ids": anchor_ids, "candidate_ids": candidate_ids, "candidate_weight": copies}
    keywords |= {"pair_weight": weight, "positive": positive, "guide": guide, "values": values}
    with tiles.tuned(fast_from=(0, 0)):
        found = logsumexp(a, c, temperature=t, backend=backend, precision=precision, **keywords)
        assert 0 < some.sum() < 70
        assert_matches(found, expected, some, [a, c, t], tolerance(precision, round(t.item(), 6)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalize", [True, False])
def test_one_tensor_as_both_inputs(backend, normalize):
    x, ids = rows(65), torch.arange(65, device=DEVICE)
    t = 0.3 if normalize else 10.0
    found = logsumexp(x, x, temperature=t, normalize=normalize, anchor_ids=ids, candidate_ids=ids, backend=backend)
    cos = cosines(x, x) if normalize else x.double() @ x.double().T
    assert_matches(found, *formula(cos, t, ids[:, None] != ids), [x], tolerance("exact", t))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("frozen", ["anchors", "candidates"])
def test_a_frozen_input_with_a_guide_and_no_positive(backend, frozen):
    given, guide = {"anchors": rows(9), "candidates": rows(20, seed=1)}, (rows(9, 5, 2), rows(20, 5, 3))
    given[frozen].requires_grad_(False)
    t = torch.tensor(0.2, device=DEVICE, requires_grad=True)
    found = logsumexp(**given, temperature=t, pair_weight=lambda p: op.exp(p.guide_cos), guide=guide, backend=backend)
    expected = formula(cosines(*given.values()), t, cosines(*guide).detach().exp())
    assert_matches(found, *expected, [x for x in (*given.values(), t) if x.requires_grad], tolerance("exact", 0.2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("t", [0.5, 0.01])
@pytest.mark.parametrize("emptied_by", ["no candidates", "ids", "weights", "tiny weights", "tiny product", "function"])
def test_empty_sums_pass_no_gradient_on_even_if_it_is_nan(backend, t, emptied_by):
    a, c, same = rows(3), rows(0 if emptied_by == "no candidates" else 4), torch.zeros(4, device=DEVICE).long()
    keywords = {
        "no candidates": {},
        "ids": {"anchor_ids": same[:3], "candidate_ids": same},
        "weights": {"candidate_weight": same},
        "tiny weights": {"candidate_weight": same + 1e-35},
        "tiny product": {"candidate_weight": same + 1e-3, "pair_weight": lambda pair: 1e-29},
        "function": {"pair_weight": lambda pair: pair.cos > 2},
    }[emptied_by]
    found = logsumexp(a, c, temperature=t, backend=backend, **keywords)
    assert found.tolist() == [-math.inf] * 3
    assert not any(x.any() for x in torch.autograd.grad(found, [a, c], torch.full_like(found, math.nan)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spoilt", ["anchors", "candidates"])
def test_a_nan_shows_even_in_a_row_that_is_left_out(backend, spoilt):
    given = {"anchors": rows(3).detach(), "candidates": rows(4).detach()}
    given[spoilt][0, 0] = math.nan
    assert logsumexp(**given, candidate_weight=torch.arange(4, device=DEVICE), backend=backend)[0].isnan()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_wcl_equals_ours(backend):
    (z1, z2, b1, b2), t, tau_plus = [rows(40, seed=n) for n in range(4)], 0.5, 0.1
    z, b, ids = torch.cat([z1, z2]), torch.cat([b1, b2]), torch.arange(40, device=DEVICE).repeat(2)
    sums = functools.partial(logsumexp, anchor_ids=ids, candidate_ids=ids, backend=backend)

    def weight(pair):
        u, v = op.exp(pair.cos / t - pair.values[0]), op.exp(pair.guide_cos / t - pair.values[1])
        return 1 + u / (u + v + 1e-6)

    with torch.no_grad():
        log_norms = tuple(sums(x, x, temperature=t / 2) / 2 for x in (z, b))
    total = sums(z, z, temperature=t, pair_weight=weight, guide=(b, b), values=log_norms).exp()
    positive, n = (F.cosine_similarity(z1, z2) / t).exp().repeat(2), len(z) - 2
    debiased = ((total - tau_plus * n * positive) / (1 - tau_plus)).clamp_min(n * math.exp(-1 / t))
    losses = (debiased / positive).log1p().mean(), wcl_fast.wcl_loss(z1, z2, b1, b2, backend=backend)
    assert_near(*[(loss, *torch.autograd.grad(loss, [z1, z2])) for loss in losses])


def weighted_sums(a, c, t, positive, shift, **common):
    def weight(pair):
        return op.where(pair.cos >= pair.positive, 0.0, op.exp(pair.values[0]))

    return logsumexp(a, c, temperature=t, pair_weight=weight, positive=positive, values=[shift], **common)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_as_one_graph_with_changing_sizes(backend):
    torch.compiler.reset()
    compiled = torch.compile(weighted_sums, backend="aot_eager", fullgraph=True)
    for count in (10, 14):
        a, c, t = rows(count), rows(3 * count, seed=1), torch.tensor(0.3, device=DEVICE, requires_grad=True)
        positive, results = cosines(a, c).argmax(1), []
        for function in (compiled, weighted_sums):
            found = function(a, c, t, positive, draw(3, count), backend=backend)
            results.append((found, *torch.autograd.grad(found.square().sum(), [a, c, t])))
        assert_near(*results, 1e-6)
    positive[1] = len(c)  # a compiled call cannot look at it
    assert compiled(a, c, t, positive, draw(3, count), backend=backend)[1].isnan()


@pytest.mark.parametrize("backend", BACKENDS)
def test_by_default_a_positive_cancels_near_convergence_under_autocast(backend):
    generator = torch.Generator().manual_seed(0)
    key, noise = torch.randn(2, 130, 64, generator=generator).to(DEVICE)
    query, key, t = (key + 0.8 * noise).requires_grad_(), key.requires_grad_(), 0.05
    logits = F.normalize(query.double()) @ F.normalize(key.double()).T / t
    expected = F.cross_entropy(logits, torch.arange(130, device=DEVICE))
    with torch.autocast(DEVICE, torch.bfloat16), tiles.tuned(fast_from=(0, 0)):
        found = (logsumexp(query, key, temperature=t, backend=backend) - F.cosine_similarity(query, key) / t).mean()
    assert expected < 0.01
    assert_near(*[torch.autograd.grad(loss, [query, key]) for loss in (found, expected)], 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["anchors", "candidates"])
def test_a_gradient_in_half_precision_must_be_asked_for(name, dtype):
    given = {"anchors": rows(9), "candidates": rows(20, seed=1)}
    given[name] = given[name].detach().to(dtype).requires_grad_()
    for precision in ("auto", "exact"):
        with pytest.raises(TypeError, match=rf"{name} is {dtype}, so autograd would round.*\.float\(\)"):
            logsumexp(**given, precision=precision)
    with torch.no_grad():
        expected = logsumexp(**given)
        assert wcl_fast.check(logsumexp, **given).ok
    assert_near([logsumexp(**given, precision="fast")], [expected])


def test_half_precision_embeddings_that_are_widened_once_keep_their_gradient_near_convergence():
    key, noise = torch.randn(2, 130, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    leaves, t = [x.bfloat16().requires_grad_() for x in (key + 0.8 * noise, key)], 0.05
    query, key = (F.normalize(x.double()) for x in leaves)
    expected = F.cross_entropy(query @ key.T / t, torch.arange(130, device=DEVICE))
    query, key = (x.float() for x in leaves)
    found = (logsumexp(query, key, temperature=t) - F.cosine_similarity(query, key) / t).mean()
    assert_near(*[torch.autograd.grad(loss, leaves) for loss in (found, expected)], 2**-8)


def test_autocast_leaves_the_sums_in_float32(backend):
    a, c = rows(9).detach().bfloat16(), rows(20, seed=1)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = logsumexp(a, c, temperature=0.2, backend=backend)
    assert found.dtype == torch.float32
    assert_near([found], [formula(cosines(a, c), 0.2, 1)[0]])


def test_reductions():
    a, c = rows(5), rows(7)
    assert_near([logsumexp(a, c, reduction=name) for name in ("sum", "mean")], [(x := logsumexp(a, c)).sum(), x.mean()])


def test_check_takes_it_with_empty_sums_and_more_rows_than_it_checks_densely(backend):
    a, c, t = rows(70), rows(100, seed=1), torch.tensor(0.3, device=DEVICE, requires_grad=True)
    positive = cosines(a, c).argmax(1)
    positive[0] = cosines(a, c)[0].argmin()
    assert weighted_sums(a, c, t, positive, draw(3, 70))[0] == -math.inf
    report = wcl_fast.check(weighted_sums, a, c, t, positive, draw(3, 70), backend=backend)
    assert report.ok and "gradient of temperature" in str(report)


def test_check_of_logarithms_near_zero_and_of_a_mean_that_is_not_finite():
    a, c = rows(9), rows(13, seed=1)
    assert wcl_fast.check(logsumexp, a, c, temperature=100.0, candidate_weight=torch.full_like(c[:, 0], 1 / 13)).ok
    ids = {"anchor_ids": torch.arange(9, device=DEVICE), "candidate_ids": 0 * draw(1, 13)}
    assert "not finite" in str(wcl_fast.check(logsumexp, a, c, reduction="mean", **ids))


def test_check_fails_a_loss_that_is_not_finite_although_its_sums_are_right():
    ids = {"anchor_ids": draw(1, 3), "candidate_ids": draw(1, 3)}
    report = wcl_fast.check(lambda x: logsumexp(x, x, **ids).mean(), rows(3))
    assert report.calls[0].ok and not report.ok and "returned is not finite" in str(report)


def one(pair):
    return 1.0


THREE, FOUR = torch.arange(3), torch.arange(4)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"anchors": torch.ones(8)}, ValueError, r"anchors must be 2-D.*\(8,\)"),
        ({"candidates": torch.ones(3, 4, 8)}, ValueError, r"candidates must be 2-D \(batch, width\), got"),
        ({"candidates": None}, TypeError, "candidates must be a torch.Tensor"),
        ({"candidates": torch.ones(4, 7)}, ValueError, "anchors and candidates must have the same width"),
        ({"anchors": torch.ones(0, 8)}, ValueError, "anchors must have from 1"),
        ({"anchor_ids": THREE}, ValueError, "given together, got only anchor_ids"),
        (
            {"anchor_ids": THREE, "candidate_ids": THREE},
            ValueError,
            r"candidate_ids.*\(4,\), one per row of candidates",
        ),
        ({"anchor_ids": THREE / 2, "candidate_ids": FOUR}, TypeError, "anchor_ids must have an integer dtype"),
        ({"candidate_weight": THREE}, ValueError, r"candidate_weight must have shape \(4,\)"),
        ({"candidate_weight": 1 - FOUR}, ValueError, "candidate_weight must be finite.*-1 at index 2"),
        ({"positive": THREE}, ValueError, "positive is read only by a weight function"),
        ({"pair_weight": one, "positive": THREE + 2}, ValueError, "positive must be from 0 to 3.*got 4 at index 2"),
        ({"pair_weight": one, "positive": THREE - 1}, ValueError, "positive must be from 0 to 3.*got -1 at index 0"),
        ({"pair_weight": one, "positive": THREE > 0}, TypeError, "positive must have an integer dtype"),
        ({"pair_weight": one, "values": [THREE] * 5}, ValueError, "at most 4 tensors, got 5"),
        ({"pair_weight": one, "values": THREE}, TypeError, "values must be a tuple of tensors"),
        ({"pair_weight": one, "values": [THREE, FOUR]}, ValueError, r"values\[1\] must have shape \(3,\)"),
        ({"pair_weight": one, "values": [None]}, TypeError, r"values\[0\] must be a torch.Tensor"),
        ({"pair_weight": one, "guide": [torch.ones(3, 2)]}, TypeError, r"each of \(anchors, candidates\), got 1"),
        ({"pair_weight": one, "guide": [torch.ones(3, 2)] * 2}, ValueError, r"candidates and guide\[1\].*rows"),
        ({"pair_weight": lambda pair: pair.values[1], "values": [THREE]}, TypeError, r"values\[1\].*given 1"),
        ({"pair_weight": lambda pair: pair.positive}, TypeError, "given no positive"),
        ({"mask": THREE > 0}, TypeError, "no option mask; give candidate_weight=0"),
        ({"ids": THREE}, TypeError, "no option ids; give anchor_ids and candidate_ids"),
        ({"margin": 1}, TypeError, "unknown option margin"),
    ],
)
def test_bad_input_names_its_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        logsumexp(**{"anchors": torch.ones(3, 8), "candidates": torch.ones(4, 8)} | keywords)
