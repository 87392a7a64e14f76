"""Cross-entropy, distillation and ranks with more candidates than anchors, against PyTorch's own in float64."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from tests.support import DEVICE, assert_near, make
from wcl_fast import cross_entropy_loss, distillation_loss, positive_rank
from wcl_fast.selfcheck.accuracy import tolerance
from wcl_fast.selfcheck.cases import RECTANGLES
from wcl_kernels import tiles
from wcl_kernels.tiled import sweeps

every_backend = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
A, C = 37, 300


@pytest.fixture(autouse=True)
def several_tiles_and_fast_at_any_size():
    with tiles.tuned(fast_from=(0, 0)), mock.patch.object(sweeps, "CPU_TILES", sweeps.TileSizes(32, 2, 64)):
        yield


def problem(width=48, noise=3.0, anchors=A, candidates=C, seed=0, dtype=torch.float32):
    """Anchors near their targets. Every third shares one."""
    generator = torch.Generator().manual_seed(seed)
    table, target = torch.randn(candidates, width, generator=generator), torch.randperm(candidates, generator=generator)
    target = target[:anchors].where(torch.arange(anchors) % 3 > 0, candidates - 1)
    rows = table[target] + noise * torch.randn(anchors, width, generator=generator)
    return *(x.to(DEVICE, dtype).requires_grad_() for x in (rows, table)), target.to(DEVICE)


def logits_of(anchors, candidates, t, normalize=True):
    anchors, candidates = (F.normalize(x.double()) if normalize else x.double() for x in (anchors, candidates))
    return anchors @ candidates.T / t


def with_gradients(loss, *inputs):
    upstream = 1 + torch.arange(loss.numel(), device=DEVICE).view_as(loss) % 3
    return [loss, *torch.autograd.grad(loss, inputs, upstream.to(loss.dtype))]


def assert_meets_table(found, expected, inputs, precision, t):
    (loss, *gradients), (true_loss, *true_gradients) = (with_gradients(x, *inputs) for x in (found, expected))
    limits = tolerance(precision, t)
    assert_near([loss], [true_loss], limits.anchor if loss.dim() else limits.loss)
    assert_near(gradients, true_gradients, limits.gradient)


@every_backend
@pytest.mark.parametrize(
    ("precision", "width", "reduction", "smoothing", "learnt_bias", "normalize"),
    [
        ("exact", 48, "mean", 0.0, False, True),
        ("exact", 48, "none", 0.1, True, True),
        ("exact", 300, "sum", 0.0, True, False),
        ("exact", 300, "mean", 0.2, False, True),
        ("fast", 128, "mean", 0.0, True, True),
        ("fast", 300, "mean", 0.0, False, True),
    ],
)
def test_cross_entropy_with_every_keyword(backend, precision, width, reduction, smoothing, learnt_bias, normalize):
    anchors, candidates, target = problem(width)
    t = torch.tensor(0.1 if normalize else 100.0, device=DEVICE, requires_grad=True)
    bias = torch.arange(C, device=DEVICE).sin().mul(3).add(50).requires_grad_(learnt_bias)
    anchor_ids, candidate_ids = target % 7 + (torch.arange(A, device=DEVICE) % 2), torch.arange(C, device=DEVICE) % 7
    remains = (anchor_ids[:, None] != candidate_ids) | F.one_hot(target, C).bool()
    ignored = torch.arange(A, device=DEVICE) % 5 == 4

    log_p = (logits_of(anchors, candidates, t, normalize) + bias).masked_fill(~remains, -math.inf).log_softmax(1)
    wanted = (1 - smoothing) * F.one_hot(target, C) + smoothing * remains.double() / remains.sum(1, keepdim=True)
    losses = -(wanted * log_p.masked_fill(~remains, 0)).sum(1) * ~ignored
    expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (~ignored).sum()}[reduction]
    found = cross_entropy_loss(
        anchors.masked_fill(ignored[:, None], math.nan),
        candidates,
        target.masked_fill(ignored, -1),
        temperature=t,
        normalize=normalize,
        label_smoothing=smoothing,
        candidate_bias=bias,
        anchor_ids=anchor_ids,
        candidate_ids=candidate_ids,
        ignore_index=-1,
        reduction=reduction,
        backend=backend,
        precision=precision,
    )
    assert_meets_table(found, expected, [anchors, candidates, t, *[bias] * learnt_bias], precision, 0.1)


@every_backend
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_it_is_pytorchs_cross_entropy(backend, smoothing):
    anchors, candidates, target = problem()
    target[3] = -100
    expected = F.cross_entropy(logits_of(anchors, candidates, 0.07), target, label_smoothing=smoothing)
    found = cross_entropy_loss(anchors, candidates, target, label_smoothing=smoothing, backend=backend)
    assert_meets_table(found, expected, [anchors, candidates], "exact", 0.07)


@every_backend
@pytest.mark.parametrize(("precision", "width"), [("exact", 48), ("fast", 128), ("fast", 300)])
def test_cross_entropy_keeps_its_digits_near_zero(backend, precision, width):
    anchors, candidates, target = problem(width, noise=0.3)
    expected = F.cross_entropy(logits_of(anchors, candidates, 0.04), target)
    found = cross_entropy_loss(anchors, candidates, target, temperature=0.04, backend=backend, precision=precision)
    assert 0 < expected < 1e-4
    assert_meets_table(found, expected, [anchors, candidates], precision, 0.04)


@every_backend
def test_a_bias_may_span_any_range_and_bar_candidates(backend):
    anchors, candidates, target = problem(noise=0.3)
    bias = torch.zeros(C, device=DEVICE).index_fill(0, target, -90.0)
    bias[(bias == 0) & (torch.arange(C, device=DEVICE) % 2 == 0)] = -math.inf
    expected = F.cross_entropy(logits_of(anchors, candidates, 0.01) + bias.requires_grad_(), target)
    found = cross_entropy_loss(anchors, candidates, target, temperature=0.01, candidate_bias=bias, backend=backend)
    assert_meets_table(found, expected, [anchors, candidates, bias], "exact", 0.01)


@every_backend
@pytest.mark.parametrize("low", [-1e9, torch.finfo().min])
def test_a_very_low_bias_swamps_no_other_logit(backend, low):
    """It is on one anchor's target, and on a candidate that the ids take out of every anchor's smoothing."""
    anchors, candidates, target = problem()
    bias, places = torch.zeros(C, device=DEVICE), torch.arange(C, device=DEVICE)
    on_target, logits = bias.index_fill(0, target[1], low), logits_of(anchors, candidates, 0.07)
    expected = F.cross_entropy(logits + on_target, target)
    found = cross_entropy_loss(anchors, candidates, target, candidate_bias=on_target, backend=backend)
    assert_near(*(torch.autograd.grad(x, [anchors, candidates], retain_graph=True) for x in (found, expected)))

    kept, left_out = target.unique(), ~torch.isin(places, target)
    expected = F.cross_entropy(logits[:, kept], torch.searchsorted(kept, target), label_smoothing=0.1)
    keywords = {"candidate_bias": left_out * low, "anchor_ids": target * 0 + 1, "candidate_ids": left_out}
    found = cross_entropy_loss(anchors, candidates, target, label_smoothing=0.1, backend=backend, **keywords)
    assert_meets_table(found, expected, [anchors, candidates], "exact", 0.07)


def test_check_keeps_the_targets_among_the_candidates_that_it_samples():
    anchors, candidates, target = problem(candidates=250)
    bias = torch.full((250,), -math.inf, device=DEVICE).index_fill(0, target, 0)
    assert wcl_fast.check(cross_entropy_loss, anchors, candidates, target.byte(), candidate_bias=bias).ok


@every_backend
@pytest.mark.parametrize("trained", range(3))
@pytest.mark.parametrize("width", [48, 300])
def test_only_one_input_is_trained(backend, trained, width):
    *inputs, target = problem(width)
    inputs = [x.detach().requires_grad_(n == trained) for n, x in enumerate([*inputs, torch.zeros(C, device=DEVICE)])]
    expected = F.cross_entropy(logits_of(*inputs[:2], 0.07) + inputs[2], target)
    found = cross_entropy_loss(*inputs[:2], target, candidate_bias=inputs[2], backend=backend)
    assert_meets_table(found, expected, [inputs[trained]], "exact", 0.07)


@every_backend
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_ignoring_every_target_gives_zeros(backend, smoothing):
    anchors, candidates, target = problem()
    loss = cross_entropy_loss(anchors, candidates, target * 0 - 100, label_smoothing=smoothing, backend=backend)
    assert not any(x.any() for x in with_gradients(loss, anchors, candidates))
    candidates.detach()[9] = math.nan
    assert cross_entropy_loss(anchors, candidates, target * 0 - 100, backend=backend).isnan()


@pytest.mark.parametrize("width", [48, 300])
def test_a_half_precision_table_gets_a_gradient_that_is_rounded_once(backend, width):
    anchors, candidates, target = problem(width, dtype=torch.bfloat16)
    wide = candidates.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(F.cross_entropy(logits_of(anchors, wide, 0.07), target), wide)
    loss = cross_entropy_loss(anchors, candidates, target, backend=backend, precision="exact")
    first, again = (torch.autograd.grad(loss, candidates, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, again) and (first != expected.bfloat16()).float().mean() < 0.01


def soft_cross_entropy(logits, teacher_logits):
    """In float64, which itself loses the digits of a loss below 1e-10."""
    return -(teacher_logits.detach().softmax(1) * logits.log_softmax(1)).sum(1)


@every_backend
@pytest.mark.parametrize(
    ("precision", "width", "t", "teacher_t", "noise", "normalize"),
    [
        ("exact", 48, 0.1, None, 3.0, True),
        ("exact", 48, 0.01, 0.01, 3.0, True),
        ("exact", 48, 0.03, 0.025, 0.3, True),
        ("exact", 300, 100.0, 5.0, 3.0, False),
        ("fast", 128, 0.01, 0.01, 3.0, True),
        ("fast", 128, 0.04, 0.025, 0.3, True),
        ("fast", 300, 0.2, 0.07, 3.0, True),
    ],
)
def test_distillation(backend, precision, width, t, teacher_t, noise, normalize):
    anchors, candidates, target = problem(width, noise)
    teachers_table = problem(72, seed=1)[1]
    teacher = (teachers_table[target] + noise * problem(72, seed=2)[1][:A], teachers_table)
    learnt = torch.tensor(t, device=DEVICE, requires_grad=True)
    logits = logits_of(anchors, candidates, learnt, normalize)
    expected = soft_cross_entropy(logits, logits_of(*teacher, teacher_t or t, normalize)).mean()
    options = {"teacher_temperature": teacher_t, "normalize": normalize, "backend": backend, "precision": precision}
    found = distillation_loss(anchors, candidates, teacher, temperature=learnt, **options)
    assert (0 < expected < 1e-4) == (noise < 1)
    assert torch.autograd.grad(found, teachers_table, allow_unused=True, retain_graph=True) == (None,)
    assert_meets_table(found, expected, [anchors, candidates, learnt], precision, t)


@pytest.mark.parametrize(("t", "teacher_t", "noise"), [(0.04, 0.036, 0.3), (0.07, 0.5, 3.0), (0.5, 0.005, 3.0)])
def test_distillation_at_fixed_temperatures_over_whole_blocks_of_candidates(t, teacher_t, noise):
    anchors, candidates, _ = problem(128, noise, candidates=256)
    teacher = problem(128, 0.9 * noise, candidates=256)[:2]
    expected = soft_cross_entropy(logits_of(anchors, candidates, t), logits_of(*teacher, teacher_t)).mean()
    with mock.patch.object(sweeps, "CPU_TILES", sweeps.TileSizes(32, 2, 256)):
        found = distillation_loss(anchors, candidates, teacher, temperature=t, teacher_temperature=teacher_t)
    assert (expected < 1e-4) == (noise < 1)
    assert_meets_table(found, expected, [anchors, candidates], "exact", min(t, teacher_t))


@every_backend
def test_one_candidate_leaves_nothing_to_learn(backend):
    anchors, candidates, target = problem(anchors=1, candidates=1)
    for loss in (
        cross_entropy_loss(anchors, candidates, target, backend=backend),
        distillation_loss(anchors, candidates, (anchors, candidates), backend=backend),
    ):
        assert not any(x.any() for x in with_gradients(loss, anchors, candidates))


@every_backend
def test_ranks_in_a_corpus(backend):
    queries, corpus, positive = (x.detach() for x in problem())
    corpus[0] = corpus[-1]  # a copy of the shared positive
    cos, places = logits_of(queries, corpus, 1), torch.arange(C, device=DEVICE)
    ahead = cos > cos.gather(1, positive[:, None]) - 1e-9
    found = positive_rank(queries, corpus, positive=positive, backend=backend)
    assert found.dtype == torch.int64 and torch.equal(found, (ahead & (places != positive[:, None])).sum(1))
    ids, mask = places % (C - 1), torch.arange(A, device=DEVICE) != 1
    found = positive_rank(queries, corpus, positive=positive.where(mask, -1), ids=ids, mask=mask, backend=backend)
    assert torch.equal(found, (ahead & (ids != ids[positive, None])).sum(1) * mask)


@every_backend
def test_a_target_out_of_range_that_cannot_be_read_gives_nan(backend):
    anchors, candidates, target = problem()
    target[1] = C
    with mock.patch("wcl_fast._call.validation.is_readable", return_value=False):
        losses = cross_entropy_loss(anchors, candidates, target, reduction="none", backend=backend)
    assert losses.isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize("name", RECTANGLES)
def test_compiled_in_one_graph_with_changing_sizes(name, backend):
    torch.compiler.reset()
    case, t = RECTANGLES[name], torch.tensor(0.2, device=DEVICE, requires_grad=True)
    compiled = torch.compile(lambda x: case(x, t, backend=backend), fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (9, 14):
        inputs = make(case, batch, 16)
        trained = [t, *(inputs[name] for name in case.trained)]
        assert_near(*(with_gradients(loss, *trained) for loss in (compiled(inputs), case(inputs, t))))


def test_ranks_in_a_corpus_compile_in_one_graph():
    queries, corpus, positive = problem()
    compiled = torch.compile(positive_rank, fullgraph=True, backend="aot_eager")
    assert torch.equal(*(rank(queries, corpus, positive=positive) for rank in (compiled, positive_rank)))


@pytest.mark.parametrize("name", RECTANGLES)
def test_a_module_is_its_function_also_under_autocast(name):
    case, inputs = RECTANGLES[name], make(RECTANGLES[name], 9, 16)
    teacher = {"teacher": (inputs["teacher_0"], inputs["teacher_1"])} if "teacher_0" in inputs else {}
    given = {name: x for name, x in inputs.items() if "teacher" not in name} | teacher
    with torch.autocast(DEVICE, torch.bfloat16):
        found = getattr(wcl_fast, case.module)(0.2, **case.options)(**given)
    assert_near([found], [case(inputs, 0.2)])


ROWS, TABLE, TARGET = torch.ones(3, 4), torch.ones(5, 4), torch.tensor([0, 4, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET + 1), "target must be from 0 to 4.*-100, got 5 at index 1"),
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET[:2]), r"target must have shape \(3,\)"),
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET.float()), "target must have an integer dtype"),
        (lambda: cross_entropy_loss(ROWS, TABLE, None), "target must be a torch.Tensor"),
        (lambda: cross_entropy_loss(ROWS, TABLE[:0], TARGET), "candidates, which has no rows"),
        (lambda: cross_entropy_loss(ROWS, TABLE[:, :2], TARGET), "anchors and candidates must have the same width"),
        (
            lambda: cross_entropy_loss(ROWS, TABLE, TARGET, candidate_bias=ROWS[0]),
            r"candidate_bias must have shape \(5,",
        ),
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET, anchor_ids=TARGET), "must be given together"),
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET, label_smoothing=1.5), r"label_smoothing must be in \[0, 1\]"),
        (lambda: cross_entropy_loss(ROWS, TABLE, TARGET, ignore_index=None), "ignore_index must be an integer"),
        (lambda: distillation_loss(ROWS, TABLE, TABLE), r"teacher must be a tuple .* \(anchors, candidates\)"),
        (lambda: distillation_loss(ROWS, TABLE, (TABLE, TABLE)), r"anchors and teacher\[0\] must have the same number"),
        (
            lambda: distillation_loss(ROWS, TABLE, (ROWS, ROWS)),
            r"candidates and teacher\[1\] must have the same number",
        ),
        (lambda: distillation_loss(ROWS, TABLE[:0], (ROWS, TABLE[:0])), "candidates must have from 1 to"),
        (lambda: distillation_loss(ROWS, TABLE, (ROWS, TABLE), teacher_temperature=0), "teacher_temperature must be"),
        (lambda: positive_rank(ROWS, TABLE, positive=-TARGET), "positive must be from 0 to 4, to index x2"),
        (lambda: positive_rank(ROWS, TABLE, positive=TARGET, ids=TARGET), r"ids must have shape \(5,\)"),
        (lambda: positive_rank(ROWS, TABLE, positive=TARGET, views=True), "views is True"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_smoothing_over_one_candidate_has_no_gradient(backend):
    torch.manual_seed(0)
    anchors, candidate = (torch.randn(rows, 16, device=DEVICE, requires_grad=True) for rows in (7, 1))
    arguments = anchors, candidate, torch.zeros(7, dtype=torch.long, device=DEVICE)
    wcl_fast.cross_entropy_loss(*arguments, label_smoothing=0.1, backend=backend).backward()
    assert not anchors.grad.any() and not candidate.grad.any()
    assert wcl_fast.check(wcl_fast.cross_entropy_loss, *arguments, label_smoothing=0.1, backend=backend).ok
