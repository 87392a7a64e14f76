"""Input that is unusual but valid."""

import math

import pytest
import torch

from bench import parity
from tests.support import DEVICE, assert_near, gradients, make, run
from wcl_fast.selfcheck.cases import CASES

SOFTMAX = ["wcl", "wcl-distance", "nt-xent", "dcl", "hcl", "info-nce", "clip", "supcon"]


def expected(case, inputs, t=None, **options):
    return run(case, parity.copies(inputs, torch.float64), t, backend="reference", **options)


def embeddings(case):
    return [name for name in case.inputs if name != "labels"]


def test_a_short_last_batch(case, backend):
    for batch in (12, 5, 2):
        inputs = make(case, batch, 7, seed=batch)
        assert_near(run(case, inputs, 0.5, backend=backend), expected(case, inputs, 0.5))


@pytest.mark.parametrize("t", [0.5, 0.01])
def test_one_sample(case, backend, t):
    inputs = make(case, 1, 7)
    found = run(case, inputs, t, backend=backend)
    assert_near(found, expected(case, inputs, t), 2e-4)
    if case.name in SOFTMAX:
        assert found[0] == 0 and not found[1].any()


def test_one_dimension(case, backend):
    inputs = make(case, 6, 1, seed=3)
    loss, gradient = run(case, inputs, 0.5, backend=backend)
    assert_near([loss], expected(case, inputs, 0.5)[:1])
    assert gradient.abs().max() < 1e-4  # a sign has no gradient


def test_strided_and_transposed_inputs(case, backend):
    plain = make(case, 6, 8)
    names = embeddings(case)
    layouts = [
        lambda x: torch.stack([x, -x, 2 * x], 1)[:, 0],
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),  # not aligned
    ]
    odd = plain | {n: layout(plain[n].detach()).requires_grad_() for n, layout in zip(names, layouts, strict=False)}
    before = parity.copies(odd)
    assert_near(run(case, odd, backend=backend), run(case, plain, backend=backend), 1e-6)
    assert all(torch.equal(odd[name], before[name]) for name in odd)


def test_one_row_expanded_to_a_batch(backend):
    case = CASES["wcl"]
    inputs = make(case, 6, 8)
    inputs["z2"] = inputs["z2"].detach()[:1].expand(6, 8).requires_grad_()
    assert_near(run(case, inputs, backend=backend), expected(case, inputs))


@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(case, backend, autocast):
    inputs = make(case, 6, 8)
    for name, dtype in zip(embeddings(case), [torch.bfloat16, torch.float32, torch.float16], strict=False):
        inputs[name] = inputs[name].detach().to(dtype).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = case(inputs, backend=backend)
    found = torch.autograd.grad(loss, [inputs[name] for name in case.trained])
    assert loss.dtype == torch.float32
    wide = parity.copies(inputs, torch.float32)
    wanted = case(wide, backend=backend)
    assert_near([loss], [wanted], 1e-6)
    for name, gradient in zip(case.trained, found, strict=True):
        (reference,) = torch.autograd.grad(wanted, wide[name], retain_graph=True)
        assert gradient.dtype == inputs[name].dtype
        assert_near([gradient], [reference], max(torch.finfo(gradient.dtype).eps, 1e-6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_of_zeros(case, backend, dtype):
    inputs = make(case, 6, 8, dtype=dtype)
    with torch.no_grad():
        for row, name in enumerate(embeddings(case)[::2]):
            inputs[name][row + 1] = 0
    loss, gradient = run(case, inputs, 0.5, backend=backend)
    assert not gradient[8:16].any()
    assert_near([loss, gradient], expected(case, inputs, 0.5), 2e-5 if dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("length", [1e-25, 1e25])
@pytest.mark.parametrize("name", ["wcl", "bias", "triplet-semi-hard"])
def test_rows_whose_squares_leave_float32(name, backend, length):
    case = CASES[name]
    inputs = {key: (x.detach() * length).requires_grad_() for key, x in make(case, 6, 8).items()}
    assert_near(run(case, inputs, backend=backend), expected(case, inputs))


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize(("value", "batch", "t"), [(math.nan, 5, 0.5), (math.inf, 5, 0.01), (-math.inf, 1, 0.5)])
def test_a_non_finite_embedding_gives_a_non_finite_loss(case, backend, value, batch, t):
    for name in embeddings(case)[::-2]:
        inputs = make(case, batch, 8)
        clean = case(inputs, t, backend="reference", reduction="none")
        with torch.no_grad():
            inputs[name][-1, 3] = value
        losses = case(inputs, t, backend=backend, reduction="none")
        assert not losses.sum().isfinite()
        assert ((losses - clean).abs() <= 2e-4 * clean.abs().max())[losses.isfinite()].all()
        if name != "negatives":  # every anchor of the sample itself says so
            assert not losses.view(-1, batch)[:, -1].isfinite().any()


def test_a_non_finite_query_leaves_the_other_queries_alone(backend):
    case = CASES["info-nce"]
    inputs = make(case, 5, 8)
    clean = case(inputs, backend="reference", reduction="none")
    with torch.no_grad():
        inputs["query"][-1, 3] = math.nan
    losses = case(inputs, backend=backend, reduction="none")
    assert losses[-1].isnan()
    assert_near([losses[:-1]], [clean[:-1]])


@pytest.mark.parametrize("sign", [1, -1])
def test_identical_and_opposite_views_at_the_lowest_temperature(case, backend, sign):
    inputs = make(case, 6, 8)
    names = embeddings(case)
    with torch.no_grad():
        inputs[names[0]][3:] = sign * inputs[names[0]][:3]
        if len(names) > 1:
            inputs[names[1]].copy_(sign * inputs[names[0]])
    t = torch.tensor(0.001, requires_grad=True)
    options = {"beta": 10.0} if case.name == "hcl" else {}
    loss = case(inputs, t, backend=backend, **options)
    loss.backward()
    assert all(inputs[name].grad.isfinite().all() for name in case.trained)
    assert loss.isfinite() and (case.scale is None or t.grad.isfinite())
    if not case.jumps:
        assert loss.item() == pytest.approx(expected(case, inputs, 0.001, **options)[0].item(), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("t", [0.0351, 0.0349, 9.9, 1000.0])
@pytest.mark.parametrize("name", ["wcl", "wcl-distance", "hcl"])
def test_the_ends_of_the_range_without_a_running_peak(name, backend, t):
    """Negatives at cosine −1 under one encoder and +1 under the other push every sum to its limit."""
    case = CASES[name]
    for main, biased in ((-1, 1), (1, -1), (-1, -1)):
        inputs = make(case, 2, 8)
        with torch.no_grad():
            for key, x in inputs.items():
                x.mul_(0.05).add_(torch.tensor([[1.0], [main if key[0] == "z" else biased]], device=DEVICE))
        found, wanted = run(case, inputs, t, backend=backend), expected(case, inputs, t)
        assert_near(found[:1], wanted[:1], 2e-4)
        assert_near(found[1:], wanted[1:], 2e-3)  # rows this close to parallel leave little tangent gradient


def test_only_some_inputs_need_gradients(case, backend):
    inputs = make(case, 6, 8)
    t = torch.tensor(0.3, requires_grad=True)
    leaves = {name: inputs[name] for name in case.trained} | ({"t": t} if case.scale else {})
    wanted = dict(
        zip(leaves, torch.autograd.grad(case(inputs, t, backend="reference"), [*leaves.values()]), strict=True)
    )
    for name, leaf in leaves.items():
        frozen = {key: x if key == name else x.detach() for key, x in inputs.items()}
        loss = case(frozen, t if name == "t" else t.detach(), backend=backend)
        assert_near(torch.autograd.grad(loss, leaf), [wanted[name]])


def test_no_grad_and_a_second_backward(case, backend):
    inputs = make(case, 6, 8)
    loss = case(inputs, backend=backend)
    assert torch.equal(gradients(case, inputs, loss, retain_graph=True), gradients(case, inputs, loss))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            quiet = case(inputs, backend=backend)
        assert not quiet.requires_grad and quiet == loss


def test_reductions_and_a_stride_0_upstream_gradient(case, backend):
    inputs = make(case, 6, 8)
    each = case(inputs, backend=backend, reduction="none")
    assert each.shape == (6 * case.anchors_per_row,)
    assert_near([each], [case(inputs, backend="reference", reduction="none")])
    upstream = torch.ones((), device=DEVICE).expand_as(each)
    total = run(case, inputs, backend=backend, reduction="sum")
    assert_near([each.sum(), gradients(case, inputs, each, grad_outputs=upstream)], total, 1e-6)


def test_a_zero_upstream_gradient(case, backend):
    inputs = make(case, 6, 8)
    assert not gradients(case, inputs, 0 * case(inputs, backend=backend)).any()


def test_a_second_derivative_is_right_or_refused(case, backend):
    inputs = make(case, 6, 8)

    def second(backend):
        first = gradients(case, inputs, case(inputs, backend=backend), create_graph=True)
        return gradients(case, inputs, first.square().sum())

    wanted = second("reference")
    if case.function == "bias_amplifying_loss" or "mining" in case.options:  # PyTorch differentiates these
        assert_near([second(backend)], [wanted])
    else:
        with pytest.raises(RuntimeError, match='backend="reference"'):
            second(backend)


@pytest.mark.parametrize("labels", [[4] * 6, range(6), [0, 0, 1, 2, 2, 2], [2**40, 2**40 + 1, -3, -3, 2**40, 9]])
@pytest.mark.parametrize("t", [0.1, 0.01])
def test_supcon_labels(backend, labels, t):
    case = CASES["supcon"]
    inputs = make(case, 6, 8) | {"labels": torch.tensor(labels, device=DEVICE)}
    assert_near(run(case, inputs, t, backend=backend), expected(case, inputs, t))


def test_an_empty_queue(backend):
    inputs = make(CASES["info-nce"], 6, 8)
    empty = inputs | {"negatives": torch.empty(0, 8, device=DEVICE)}
    assert CASES["info-nce"](empty, backend=backend) == CASES["info-nce"](inputs, backend=backend)
