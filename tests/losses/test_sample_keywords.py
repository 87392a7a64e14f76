"""`mask`, `ids`, `candidate_weight` and `same_id`, against batches whose samples are really removed or repeated."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from bench import parity
from tests.support import DEVICE, assert_near, gradients, make, run
from wcl_fast.selfcheck.cases import CASES, PLAIN

WEIGHED = [name for name in PLAIN if not name.startswith(("bias", "supcon"))]  # those that take ids and weights
BATCH = 7
MASK = [True, True, False, True, True, True, False]
IDS = [2**53, 2**53 + 1, 2**53, -1, 2**53, 2**63 - 1, -1]  # float64 would merge the first two
WEIGHTS = [1, 3, 2, 0, 1, 2, 1]

every_backend = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])


def tensors(**lists):
    return {name: torch.tensor(values, device=DEVICE) for name, values in lists.items()}


def one_batch_for_each_anchor(case, inputs, t, mask=None, ids=None, candidate_weight=None):
    """The plain loss of each sample, in a batch of its own where each of its negatives stands as often as it counts."""
    extra = len(inputs["negatives"]) if "negatives" in inputs else 0
    mask = [*(mask or [True] * BATCH), *[True] * extra]
    ids = [*(ids or range(BATCH)), *range(100, 100 + extra)]
    copies = [*(candidate_weight or [1] * BATCH), *[1] * extra]
    losses = []
    for i in range(BATCH):
        others = [j for j in range(BATCH + extra) if mask[j] and ids[j] != ids[i] for _ in range(copies[j])]
        samples, queue = [i, *(j for j in others if j < BATCH)], [j - BATCH for j in others if j >= BATCH]
        batch = {name: x[queue if name == "negatives" else samples] for name, x in inputs.items()}
        losses.append(case(batch, t, backend="reference", reduction="none").view(-1, len(samples))[:, 0] * mask[i])
    return torch.stack(losses, 1).flatten()


def check(case, backend, t, **lists):
    inputs = make(case, BATCH, 8)
    upstream = torch.randn(case.anchors_per_row * BATCH, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    whole = parity.copies(inputs, torch.float64)
    expected = one_batch_for_each_anchor(case, whole, t, **lists)
    for name in set(inputs) - {"labels", "negatives"} if "mask" in lists else ():
        inputs[name].detach()[[not live for live in lists["mask"]]] = math.nan
    losses, gradient = parity.evaluate(case, inputs | tensors(**lists), t, upstream, backend=backend)
    limit = parity.tolerance("exact", t).gradient
    torch.testing.assert_close(losses.double(), expected.detach(), rtol=limit, atol=limit)
    assert_near([gradient], [gradients(case, whole, expected, grad_outputs=upstream.double())], 5 * limit)


@every_backend
@pytest.mark.parametrize("name", WEIGHED)
def test_all_three_at_once(name, backend):
    check(CASES[name], backend, 0.5, mask=MASK, ids=IDS, candidate_weight=WEIGHTS)


@pytest.mark.parametrize("t", [0.5, 0.02])
@pytest.mark.parametrize("keyword", [{"mask": MASK}, {"ids": IDS}, {"candidate_weight": WEIGHTS}], ids=list)
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "torch") for name in WEIGHED), ("wcl", "triton"), ("clip", "triton")]
)
def test_each_alone(name, backend, keyword, t):
    check(CASES[name], backend, t, **keyword)


@every_backend
@pytest.mark.parametrize("name", WEIGHED)
def test_one_id_for_the_whole_batch(name, backend):
    check(CASES[name], backend, 0.5, ids=[5] * BATCH)


@every_backend
def test_ids_and_weights_that_go_on_over_the_negatives(backend):
    queue_ids, queue_weights = [2**53, 7, 7, -1, 8, 9, 10, 11, 12, 13], [1, 0, 2, 1, 1, 1, 3, 1, 1, 0]
    check(CASES["info-nce-queue"], backend, 0.5, ids=IDS + queue_ids, candidate_weight=WEIGHTS + queue_weights)


@every_backend
def test_the_mean_is_that_of_the_batch_without_its_masked_rows(case, backend):
    inputs, (mask,) = make(case, BATCH, 8, seed=1), tensors(mask=MASK).values()
    per_sample = [name for name in inputs if name != "negatives"]
    whole = parity.copies(inputs, torch.float64)
    expected = case(whole | {name: whole[name][mask] for name in per_sample}, 0.3, backend="reference")
    for name in set(per_sample) - {"labels"}:
        inputs[name].detach()[~mask] = math.nan
    t = torch.tensor(0.3, requires_grad=True)
    loss = case(inputs, t, mask=mask, backend=backend)
    loss.backward()
    found = torch.cat([inputs[name].grad.flatten() for name in case.trained])
    assert_near([loss, found], [expected, gradients(case, whole, expected)])
    assert not inputs[case.inputs[0]].grad[~mask].any() and (case.scale is None or t.grad.isfinite())


@every_backend
def test_all_rows_masked(case, backend):
    inputs = make(case, 3, 8)
    inputs[case.inputs[0]].detach().fill_(math.nan)
    loss, gradient = run(case, inputs | tensors(mask=[False] * 3), backend=backend)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("name", WEIGHED)
def test_weights_from_0_to_a_million(name, backend):
    case = CASES[name]
    inputs = make(case, BATCH, 8) | tensors(candidate_weight=[0, 1e-6, 1e-2, 0.5, 1e2, 1e6, 1e6])
    parity.check(case, inputs, 0.1, backend, "exact")


def test_a_weight_of_a_million_is_the_log_q_correction(backend):
    query, key = make(CASES["info-nce"], BATCH, 8).values()
    weights = torch.logspace(0, 6, BATCH, device=DEVICE)
    logits = F.normalize(query) @ F.normalize(key).T / 0.07 + weights.log().repeat(BATCH, 1).fill_diagonal_(0)
    expected = F.cross_entropy(logits, torch.arange(BATCH, device=DEVICE))
    assert_near([wcl_fast.info_nce_loss(query, key, candidate_weight=weights, backend=backend)], [expected])


@every_backend
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_samples_with_one_id_as_positives(name, backend):
    case = CASES[name]
    inputs, (ids,) = make(case, BATCH, 8) | case.learnt_scalars(DEVICE), tensors(ids=IDS).values()
    alike = (ids[:, None] == ids).float()
    logits = inputs["logit_scale"] * F.normalize(inputs["image"]) @ F.normalize(inputs["text"]).T
    if name == "clip":
        expected = sum(F.cross_entropy(each, alike / alike.sum(1, keepdim=True)) for each in (logits, logits.T)) / 2
    else:
        expected = -F.logsigmoid((2 * alike - 1) * (logits + inputs["logit_bias"])).sum(1).mean()
    found = case(inputs, ids=ids, same_id="positive", backend=backend)
    assert_near(*([loss, *torch.autograd.grad(loss, [*inputs.values()])] for loss in (found, expected)))


@every_backend
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_masked_row_is_no_positive_and_a_weightless_one_still_is(name, backend):
    case, keywords = CASES[name], tensors(ids=IDS, candidate_weight=WEIGHTS)
    inputs, (mask,) = make(case, BATCH, 8), tensors(mask=[*MASK[:-1], True]).values()
    kept = {key: x[mask] for key, x in (inputs | keywords).items()}
    expected = case(kept, same_id="positive", backend="reference")
    found = run(case, inputs | keywords, mask=mask, same_id="positive", backend=backend)
    assert_near(found, [expected, gradients(case, inputs, expected)])


@pytest.mark.parametrize(
    ("keyword", "value", "error", "message"),
    [
        ("mask", torch.ones(3, dtype=torch.bool), ValueError, r"shape \(4,\), one per sample, got \(3,\)"),
        ("mask", torch.ones(4), TypeError, "dtype torch.bool, got torch.float32"),
        ("mask", [True] * 4, TypeError, "torch.Tensor, got list"),
        ("mask", torch.ones(4, dtype=torch.bool, device="meta"), ValueError, "on the device of z1"),
        ("ids", torch.ones(8, dtype=torch.int64), ValueError, r"got \(8,\)"),
        ("ids", torch.ones(4), TypeError, "integer dtype"),
        ("ids", torch.ones(4, dtype=torch.int64, device="meta"), ValueError, "on the device of z1"),
        ("candidate_weight", torch.ones(4, 1), ValueError, r"got \(4, 1\)"),
        ("candidate_weight", torch.ones(4, dtype=torch.bool), TypeError, "got torch.bool"),
        ("candidate_weight", torch.ones(4, device="meta"), ValueError, "on the device of z1"),
        ("candidate_weight", torch.tensor([1, 1, -2.0, 1]), ValueError, "at least 0, got -2.0 at index 2"),
        ("candidate_weight", torch.tensor([1, math.nan, 1, 1]), ValueError, "got nan at index 1"),
    ],
)
def test_errors_name_the_keyword(keyword, value, error, message):
    with pytest.raises(error, match=f"{keyword} must .*{message}"):
        wcl_fast.nt_xent_loss(torch.ones(4, 8), torch.ones(4, 8), **{keyword: value})


@every_backend
@pytest.mark.parametrize("value", [-1.0, math.nan])
@pytest.mark.parametrize("name", ["wcl", "triplet", "logistic-semi-hard", "info-nce-queue", "siglip"])
def test_a_bad_weight_that_the_host_cannot_read_gives_nan(name, value, backend):
    """As on a GPU."""
    inputs = make(CASES[name], 4, 8) | tensors(candidate_weight=[1, value, 1, 1])
    with mock.patch("wcl_fast._call.validation.is_readable", return_value=False):
        assert CASES[name](inputs, backend=backend).isnan()
