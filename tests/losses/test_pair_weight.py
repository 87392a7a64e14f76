"""A user's own weight function."""

import math
import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from tests.support import DEVICE, assert_near, make
from wcl_fast import op
from wcl_fast._call.pair_weight import trace
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels.problem import Inputs

pytestmark = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])

MARGIN = 0.1


def hardness(pair):
    return op.exp(2.0 * pair.cos)


def without_likely_false_negatives(pair):
    return op.where(pair.cos > pair.positive - MARGIN, 0.0, 1.0)


def guided(pair):
    return op.where(pair.guide_cos > pair.guide_positive, 0.0, op.exp(2.0 * pair.cos))


def every_operation(pair):
    near = (pair.cos >= 0) & ~(pair.cos > 0.5) | (pair.cos == pair.positive)
    spread = op.sqrt(op.abs(pair.cos - pair.positive)) + op.log(2 + pair.cos) / 3 + (-pair.cos) ** 2 + 2**pair.cos
    return op.maximum(op.minimum(spread, 3), 1.1) * op.sigmoid(pair.positive) + 0.5 * near


def every_operation_dense(cos, positive, guide):
    near = (cos >= 0) & (cos <= 0.5)
    spread = (cos - positive).abs().sqrt() + (2 + cos).log() / 3 + cos**2 + 2**cos
    return spread.clamp(1.1, 3) * positive.sigmoid() + 0.5 * near


def cosines(a, b):
    return F.normalize(a.double()) @ F.normalize(b.double()).T


def with_gradients(loss, *inputs):
    return [loss, *torch.autograd.grad(loss, inputs)]


@pytest.mark.parametrize(
    ("function", "dense"),
    [
        (hardness, lambda cos, positive, guide: (2 * cos).exp()),
        (without_likely_false_negatives, lambda cos, positive, guide: cos <= positive - 0.1),
        (guided, lambda cos, positive, guide: (2 * cos).exp() * (guide <= guide.diagonal()[:, None])),
        (every_operation, every_operation_dense),
        (lambda pair: 3, lambda cos, positive, guide: 3),
    ],
)
def test_against_the_dense_formula(function, dense, backend):
    query, key = make(CASES["info-nce"], 20, 8).values()
    guide = tuple(make(CASES["info-nce"], 20, 5, seed=1).values())
    cos = cosines(query, key)
    with torch.no_grad():
        weights = (dense(cos, cos.diagonal()[:, None], cosines(*guide)) * torch.ones_like(cos)).fill_diagonal_(1)
    expected = F.cross_entropy(cos / 0.07 + weights.log(), torch.arange(20, device=DEVICE))
    options = {"guide": guide} if function is guided else {}
    found = wcl_fast.info_nce_loss(query, key, pair_weight=function, backend=backend, **options)
    assert_near(with_gradients(found, query, key), with_gradients(expected, query, key))
    assert all(x.grad is None for x in guide)


def test_a_constant_weight_leaves_the_count_of_negatives_alone(backend):
    z1, z2 = make(CASES["dcl"], 9, 8).values()
    found = wcl_fast.debiased_loss(z1, z2, pair_weight=lambda pair: 1.5, backend=backend)
    expected = wcl_fast.debiased_loss(z1, z2, negative_weight=1.5, backend="reference")
    assert_near(with_gradients(found, z1, z2), with_gradients(expected, z1, z2))


@pytest.mark.parametrize("name", ["nt-xent", "info-nce-queue", "info-nce-own"])
def test_with_a_guide_and_the_sample_keywords(name, backend):
    case = CASES[name]
    inputs = make(case, 6, 8) | {"mask": torch.arange(6, device=DEVICE) != 2, "ids": torch.arange(6, device=DEVICE) % 5}
    guide = list(make(case, 6, 40, seed=1).values())
    trained = [inputs[name] for name in case.trained]
    found, expected = (
        case(inputs, 0.2, pair_weight=guided, guide=[x.to(dtype) for x in guide], backend=chosen)
        for chosen, dtype in ((backend, torch.float32), ("reference", torch.float64))
    )
    assert_near(with_gradients(found, *trained), with_gradients(expected, *trained))


@pytest.mark.parametrize("name", ["nt-xent", "info-nce", "info-nce-own"])
def test_a_function_that_is_not_defined_for_masked_anchors(name, backend):
    case, mask = CASES[name], torch.arange(6, device=DEVICE) < 4
    inputs, t = make(case, 6, 8), torch.tensor(0.3, requires_grad=True)
    options = {"pair_weight": lambda pair: (pair.cos / pair.positive) ** 2, "backend": backend}
    found, expected = case(inputs, t, mask=mask, **options), case({k: x[:4] for k, x in inputs.items()}, t, **options)
    assert_near(with_gradients(found, t, *inputs.values()), with_gradients(expected, t, *inputs.values()))


@pytest.mark.parametrize(("t", "slope"), [(0.02, 100), (0.01, 130), (0.005, 100)])
def test_a_tiny_weight_on_the_nearest_negative_hides_no_other(t, slope, backend):
    query, noise, other = torch.randn(3, 32, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    query, key, copies = query.requires_grad_(), query.detach() + 2.2 * noise, query.detach() + 0.05 * other

    def loss(dtype, backend):
        options = {"pair_weight": lambda pair: op.sigmoid(slope * (pair.positive - pair.cos)), "backend": backend}
        return wcl_fast.info_nce_loss(query.to(dtype), key.to(dtype), copies.to(dtype), temperature=t, **options)

    found, expected = loss(torch.float32, backend), loss(torch.float64, "reference")
    assert_near(with_gradients(found, query), with_gradients(expected, query), 2e-4)


@pytest.mark.parametrize("name", ["info-nce-queue", "info-nce-own"])
def test_a_nan_negative_shows_even_if_it_gets_no_weight(name, backend):
    inputs = make(CASES[name], 4, 8)
    inputs["negatives"].detach()[-1] = math.nan
    assert CASES[name](inputs, pair_weight=lambda pair: pair.cos < 0.5, backend=backend).isnan()
    if name == "info-nce-queue":
        weights = (torch.arange(11, device=DEVICE) < 10).float()
        assert CASES[name](inputs, candidate_weight=weights, backend=backend).isnan()


def test_per_query_negatives_compile_in_one_graph(backend):
    torch.compiler.reset()
    inputs = make(CASES["info-nce-own"], 4, 8)

    def loss(x):
        return CASES["info-nce-own"](x, pair_weight=hardness, backend=backend)

    assert_near([torch.compile(loss, fullgraph=True, backend="eager")(inputs)], [loss(inputs)])


def test_numbers_that_the_result_does_not_use_change_nothing(backend):
    def wasteful(pair):
        weight = hardness(pair)
        op.where(pair.cos > 0.9, 0.0, weight)
        return weight

    assert trace(wasteful, Inputs(None)) == trace(hardness, Inputs(None))
    inputs = make(CASES["nt-xent"], 4, 8)
    assert len({CASES["nt-xent"](inputs, pair_weight=f, backend=backend).item() for f in (hardness, wasteful)}) == 1


def test_a_function_without_source_text_and_a_constant_that_changes(backend):
    """A notebook's cell is compiled from a string, and its globals change between calls."""
    z1, z2 = make(CASES["nt-xent"], 5, 8).values()
    notebook = {"op": op}
    exec("def weight(pair):\n    return SIZE * op.exp(0 * pair.cos)", notebook)
    for notebook["SIZE"] in (1, 2.5):
        found = wcl_fast.nt_xent_loss(z1, z2, pair_weight=notebook["weight"], backend=backend)
        expected = wcl_fast.debiased_loss(z1, z2, tau_plus=0, negative_weight=notebook["SIZE"])
        assert_near([found], [expected])


def test_compiled_in_one_graph_with_a_closure_that_changes(backend):
    torch.compiler.reset()
    (z1, z2), settings = make(CASES["nt-xent"], 5, 8).values(), {}
    module = wcl_fast.NTXentLoss(pair_weight=lambda pair: op.exp(settings["beta"] * pair.cos), backend=backend)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for settings["beta"] in (1.0, 3.0):
        assert_near(with_gradients(compiled(z1, z2), z1, z2), with_gradients(module(z1, z2), z1, z2))


@pytest.mark.parametrize("function", [lambda pair: pair.cos - 2, lambda pair: op.log(pair.cos - 2)])
def test_a_negative_or_nan_weight_gives_nan(function, backend):
    assert CASES["nt-xent"](make(CASES["nt-xent"], 4, 8), pair_weight=function, backend=backend).isnan()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda pair: 0 if pair.cos > 0 else 1, "write op.where for `if`"),
        (lambda pair: math.exp(pair.cos), "use those of wcl_fast.op"),
        (lambda pair: torch.exp(pair.cos), "exp"),
        (lambda pair: pair.cos * torch.ones(()), "uses a Tensor"),
        (lambda pair: pair.cosine, "no 'cosine', only cos, positive"),
        (lambda pair: pair.guide_cos, "given no guide"),
        (lambda pair: None, "returns nothing"),
        (lambda: 1, "argument"),
    ],
)
def test_a_function_that_cannot_be_compiled(function, cause, backend):
    with pytest.raises(TypeError, match=f"pair_weight=<lambda> cannot be compiled: .*{cause}"):
        CASES["nt-xent"](make(CASES["nt-xent"], 4, 8), pair_weight=function, backend=backend)


def test_a_guide_that_does_not_fit(backend):
    inputs, x = make(CASES["nt-xent"], 4, 8), torch.ones(4, 3, device=DEVICE)
    for options, error, message in [
        ({"guide": (x, x)}, ValueError, "pair_weight is None"),
        ({"guide": x, "pair_weight": guided}, TypeError, r"guide must be a tuple .* \(z1, z2\)"),
        ({"guide": (x, x[:3]), "pair_weight": guided}, ValueError, r"guide\[1\] must have the same number of rows"),
    ]:
        with pytest.raises(error, match=message):
            CASES["nt-xent"](inputs, backend=backend, **options)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_with_thresholds_that_change(backend, dynamic):
    def loss(query, key, margin, flag):
        threshold = 0.5 - margin

        def weight(pair):
            return 1.0 * (pair.cos > threshold) + 2.0 * (margin >= pair.cos) + 4.0 * (0 * pair.cos == flag)

        return wcl_fast.info_nce_loss(query, key, pair_weight=weight, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    query, key = torch.randn(2, 24, 16, device=DEVICE)
    for margin, flag in ((0.1, 1), (0.2, 2), (0.3, 0)):
        assert_near([compiled(query, key, margin, flag)], [loss(query, key, margin, flag)])


def test_a_pytorch_without_dynamos_private_names_loses_only_the_single_graph(backend, monkeypatch):
    monkeypatch.setattr("wcl_fast._call.dynamo._wrap_comparisons", mock.Mock(side_effect=ImportError))
    query, key = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def loss(margin, flag):
        def weight(pair):
            return op.where(op.where(pair.cos > margin, 1.0, 0.0) == flag, 1.0, 0.0)

        return wcl_fast.info_nce_loss(query, key, pair_weight=weight, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="eager")
    for numbers in [(0.1, 1.0), (-0.2, 0.0), (0.3, 1.0)]:
        assert_near([compiled(*numbers)], [loss(*numbers)])


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt])
def test_compiled_with_comparisons_that_are_called_as_functions(backend, compare):
    def loss(query, key, flag):
        def weight(pair):
            one = 0 * pair.cos + 1
            return 1.0 + 2.0 * compare(one, flag) + 4.0 * compare(flag, one)

        return wcl_fast.logsumexp(query, key, pair_weight=weight, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="eager", dynamic=True)
    query, key = torch.randn(2, 6, 16, device=DEVICE)
    for flag in (2, 1, 0.5, 1.0):
        expected = wcl_fast.logsumexp(query, key) + math.log(1 + 2 * compare(1, flag) + 4 * compare(flag, 1))
        assert_near([compiled(query, key, flag)], [expected])


def test_a_heavy_pair_counts_from_far_below_the_largest_logit(backend):
    generator = torch.Generator().manual_seed(0)
    query, key = (x.to(DEVICE).requires_grad_() for x in torch.randn(2, 40, 3, generator=generator))
    cos = F.normalize(query.double()) @ F.normalize(key.double()).T
    log_weights = torch.where(cos > 0, -60.0, 60.0).fill_diagonal_(0)
    expected = F.cross_entropy(cos / 0.01 + log_weights, torch.arange(40, device=DEVICE))

    def weight(pair):
        return op.where(pair.cos > 0, math.exp(-60), math.exp(60))

    found = wcl_fast.info_nce_loss(query, key, temperature=0.01, pair_weight=weight, backend=backend)
    assert_near(with_gradients(found, query, key), with_gradients(expected, query, key), 2e-4)
