"""InfoNCE's log-Q correction, its ragged negatives, and rows wider than the kernels take."""

import math

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from bench import parity
from tests.support import DEVICE, assert_near, make
from wcl_fast import info_nce_loss, op
from wcl_fast._call import backends
from wcl_fast.selfcheck.cases import CASES

BACKENDS = ["torch", "triton", "reference"]


def drawn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE).requires_grad_()


def logits_of(query, key, negatives, t):
    query, key, negatives = (F.normalize(x.double(), dim=-1) for x in (query, key, negatives))
    return torch.cat([query @ key.T, (query[:, None] * negatives).sum(2)], 1) / t


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(len(logits), device=DEVICE))


def with_gradients(loss, *trained):
    """Those of the embeddings are one vector, as in the accuracy table."""
    found = torch.autograd.grad(loss, trained)
    return loss, torch.cat([x.flatten() for x in found if x.dim()]), *[x for x in found if not x.dim()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("t", [0.2, 0.01])
@pytest.mark.parametrize(("shape", "covered"), [((0, 16), 10), ((7, 16), 10), ((7, 16), 17), ((10, 3, 16), 10)])
def test_log_q_corrects_every_logit(backend, t, shape, covered):
    query, key, negatives = drawn(10, 16, seed=0), drawn(10, 16, seed=1), drawn(*shape, seed=2)
    t, p = torch.tensor(t, device=DEVICE, requires_grad=True), torch.logspace(-9, 0, covered, device=DEVICE)
    logits = logits_of(query, key, negatives, t)
    expected = cross_entropy(logits - F.pad(p.double().log(), (0, logits.shape[1] - covered)))
    found = info_nce_loss(query, key, negatives, temperature=t, sampling_probability=p, backend=backend)
    trained = query, key, negatives, t
    assert_near(with_gradients(found, *trained), with_gradients(expected, *trained), 2e-5 if t > 0.1 else 2e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_log_q_with_a_mask_and_candidate_weights(backend):
    query, key, negatives = drawn(10, 16, seed=0), drawn(10, 16, seed=1), drawn(4, 16, seed=2)
    mask, weight = torch.arange(10, device=DEVICE) < 8, torch.linspace(0.5, 3, 14, device=DEVICE)
    p = torch.linspace(0.01, 0.5, 10, device=DEVICE).where(mask, math.nan)
    own = torch.eye(8, 12, dtype=torch.bool, device=DEVICE)
    shifts = torch.cat([weight[:8], weight[10:]]).log().where(~own, 0) - F.pad(p[:8].log(), (0, 4))
    expected = cross_entropy(logits_of(query[:8], key[:8], negatives, 0.07) + shifts)
    keywords = {"mask": mask, "candidate_weight": weight, "sampling_probability": p, "backend": backend}
    found = info_nce_loss(query, key, negatives, **keywords)
    assert_near(with_gradients(found, query, key, negatives), with_gradients(expected, query, key, negatives))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("guided", [False, True])
def test_queries_with_unequal_numbers_of_negatives(backend, guided):
    query, key, negatives = drawn(4, 16, seed=0), drawn(4, 16, seed=1), drawn(4, 3, 16, seed=2)
    real = (torch.arange(3) < torch.tensor([3, 1, 0, 2])[:, None]).to(DEVICE)
    logits, padded = logits_of(query, key, negatives, 0.5), negatives.where(real[:, :, None], math.nan)
    keywords = {"temperature": 0.5, "negative_mask": real, "backend": backend}
    if guided:  # the function is not defined at the padding's cosine of 0
        keywords |= {
            "guide": (query, key, padded),
            "pair_weight": lambda pair: op.abs(pair.guide_cos) / op.abs(pair.cos),
        }
    expected = cross_entropy(logits.where(F.pad(real, (4, 0), value=True), -math.inf))
    found = info_nce_loss(query, key, padded, **keywords)
    assert_near(with_gradients(found, query, key, negatives), with_gradients(expected, query, key, negatives))
    alone = info_nce_loss(query, key, padded, in_batch=False, reduction="none", **keywords)
    assert alone[2] == 0 and alone[[0, 1, 3]].min() > 0


def test_check_and_compile_take_both_keywords():
    inputs = drawn(70, 16, seed=0), drawn(70, 16, seed=1), drawn(70, 3, 16, seed=2)
    keywords = {"negative_mask": drawn(70, 3, seed=3) > 0, "sampling_probability": drawn(70, seed=4).detach().sigmoid()}
    module = wcl_fast.InfoNCELoss(0.2)
    assert wcl_fast.check(module, *inputs, **keywords).ok
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_near(*[with_gradients(loss(*inputs, **keywords), *inputs) for loss in (compiled, module)])
    keywords["sampling_probability"][0] = 0  # which a compiled call cannot look at
    alone = torch.compile(wcl_fast.InfoNCELoss(in_batch=False), fullgraph=True, backend="eager")
    assert alone(*inputs, **keywords).isnan()


def test_the_probabilities_may_change_before_the_backward_pass():
    query, key, p = drawn(6, 16, seed=0), drawn(6, 16, seed=1), torch.linspace(0.1, 0.6, 6, device=DEVICE)
    expected = with_gradients(info_nce_loss(query, key, sampling_probability=p), query, key)
    found = info_nce_loss(query, key, sampling_probability=p)
    p.mul_(0.5)
    assert_near(with_gradients(found, query, key), expected, 0)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"sampling_probability": torch.tensor([0.5, 0.0])},
            ValueError,
            "sampling_probability.*greater than 0.*index 1",
        ),
        ({"sampling_probability": torch.ones(3)}, ValueError, r"sampling_probability must have shape \(2,\)"),
        ({"sampling_probability": 0.5}, TypeError, "sampling_probability must be a torch.Tensor"),
        ({"negative_mask": torch.ones(2, 3)}, TypeError, "negative_mask must have dtype torch.bool"),
        ({"negative_mask": torch.ones(3, 2) > 0}, ValueError, r"negative_mask must have shape \(2, 3\)"),
        ({"negative_mask": torch.ones(2, 3) > 0, "negatives": torch.ones(3, 4)}, ValueError, "needs 3-D negatives"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=message):
        info_nce_loss(torch.ones(2, 4), torch.ones(2, 4), **{"negatives": torch.ones(2, 3, 4)} | keywords)


@pytest.mark.parametrize(("name", "width"), [("info-nce", 2**19), ("clip-dot", 30522), ("wcl", 4097), ("bias", 4097)])
def test_the_torch_back_end_takes_wide_rows_and_the_kernels_refuse_them(name, width):
    inputs = make(CASES[name], 4, width)
    parity.check(CASES[name], inputs, 0.07, "torch", "exact")
    with pytest.raises(ValueError, match="the kernels take embeddings up to 4096 wide; use backend='auto'"):
        CASES[name](inputs, backend="triton")


def test_a_gpu_user_is_told_that_wide_rows_leave_the_kernels():
    backends._automatic_backend.cache_clear()
    with pytest.warns(UserWarning, match="slower torch back end: the kernels take embeddings up to 4096 wide"):
        assert backends.resolve_backend("auto", torch.device("cuda", 0), False, too_wide=True) == "torch"
