"""Bad input raises an error that names the argument, the value given and what is allowed."""

import math

import pytest
import torch

import wcl_fast
from tests.support import WITH_TEMPERATURE, make, python
from wcl_fast.selfcheck.cases import CASES

BACKENDS = ["torch", "triton", "reference"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x[0], ValueError, r"2-D.*\(8,\)"),
        (lambda x: x[None, None], ValueError, r"2-D.*\(1, 1, "),
        (lambda x: x.long(), TypeError, "float32.*int64"),
        (lambda x: x.tolist(), TypeError, "Tensor, got list"),
        (lambda x: x.detach().to_sparse(), TypeError, "dense.*sparse"),
        (lambda x: x[:, :0], ValueError, r"1 to 524288.*, 0\)"),
        (lambda x: x[:, :1].expand(-1, 2**19 + 1), ValueError, "1 to 524288.*524289"),
    ],
)
def test_a_bad_embedding(case, backend, spoil, error, message):
    inputs = make(case, 4, 8)
    for name in set(case.inputs) - {"labels"}:
        with pytest.raises(error, match=f"{name} must.*{message}"):
            case(inputs | {name: spoil(inputs[name])}, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_that_do_not_match(case, backend):
    inputs = make(case, 4, 8)
    for name in case.inputs[1:]:
        with pytest.raises(ValueError, match=f"{name} must be on the device.*meta"):
            case(inputs | {name: inputs[name].to("meta")}, backend=backend)
        if name != "negatives":
            with pytest.raises(ValueError, match=rf"{name} must have.*\(3,"):
                case(inputs | {name: inputs[name][:3]}, backend=backend)
        if name != "labels":
            with pytest.raises(ValueError, match=rf"{name}.*must have the same width.*, 5\)"):
                case(inputs | {name: inputs[name][:, :5]}, backend=backend)
    with pytest.raises(ValueError, match=f"{case.inputs[0]} must have from 1 to.*got 0"):
        case({name: x[:0] for name, x in inputs.items()}, backend=backend)
    with pytest.raises(ValueError, match="from 1 to 8388608 rows, got 8388609"):
        case({name: x[:1].expand(2**23 + 1, *x.shape[1:]) for name, x in inputs.items()}, backend=backend)


@pytest.mark.parametrize("name", WITH_TEMPERATURE)
@pytest.mark.parametrize(
    ("value", "error"),
    [
        *((value, ValueError) for value in (0, -0.5, math.nan, math.inf, torch.tensor(-1.0), torch.ones(2))),
        *((value, TypeError) for value in ("0.5", None, True, torch.tensor(1))),
    ],
)
def test_a_bad_temperature(name, value, error):
    case = CASES[name]
    with pytest.raises(error, match=f"{case.scale} must.*got"):
        getattr(wcl_fast, case.function)(**make(case, 4, 8), **case.options | {case.scale: value})


@pytest.mark.parametrize(
    ("name", "option", "value", "allowed"),
    [
        *((name, "tau_plus", value, r"\[0, 1\)") for name in ("wcl", "dcl", "hcl", "bias") for value in (-0.1, 1)),
        ("hcl", "beta", -1, r"\[0, inf\)"),
        ("dcl", "negative_weight", 0, "greater than 0"),
        ("triplet", "margin", -0.1, r"\[0, inf\)"),
        ("wcl", "difficulty", "hard", "'similarity', 'distance'"),
        ("bias", "negatives", "all", "'sum', 'mean'"),
        ("logistic", "mining", "hard", "'all', 'semi_hard'"),
        ("triplet", "mining", "hard", "'all', 'semi_hard'"),
        ("clip", "reduction", "max", "'mean', 'sum', 'none'"),
        ("supcon", "backend", "cuda", "'auto', 'triton', 'torch', 'reference'"),
        ("nt-xent", "precision", "half", "'auto', 'fast', 'exact'"),
    ],
)
def test_a_bad_option(name, option, value, allowed):
    case, message = CASES[name], f"{option} must.*{allowed}.*got {value!r}"
    with pytest.raises(ValueError, match=message):
        case(make(case, 4, 8), **{option: value})
    with pytest.raises(ValueError, match=message):
        getattr(wcl_fast, case.module)(**{option: value})


def test_an_unknown_keyword(case):
    with pytest.raises(TypeError, match=r"unknown option tempreature=0\.1"):
        case(make(case, 4, 8), tempreature=0.1)


@pytest.mark.parametrize("keyword", ["hard_texts", "reduction", "same_id", "normalize", "even_batches"])
def test_a_message_stays_on_one_line_whatever_the_keyword_holds(keyword):
    x = torch.ones(16, 8)
    for value in (x, [x, x], x.numpy()):
        with pytest.raises((TypeError, ValueError), match=keyword) as caught:
            wcl_fast.clip_loss(x, x, 10.0, **{keyword: value})
        assert "\n" not in str(caught.value) and len(str(caught.value)) < 220


def test_labels_in_place_of_a_second_view_point_to_the_loss_that_takes_them():
    with pytest.raises(TypeError, match="with labels, use supcon_loss"):
        wcl_fast.NTXentLoss(0.07)(torch.ones(4, 8), torch.arange(4))


def test_a_kind_of_call_that_has_passed_does_not_let_a_bad_one_through():
    x, weights = torch.ones(4, 8), torch.ones(4)
    wcl_fast.nt_xent_loss(x, x, temperature=1.0, candidate_weight=weights, even_batches=False)
    for changes in ({"temperature": True}, {"temperature": -1.0}, {"candidate_weight": -weights}, {"even_batches": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(changes))):
            wcl_fast.nt_xent_loss(x, x, **{"candidate_weight": weights, "even_batches": False} | changes)


def test_a_guide_of_nothing_is_not_taken_for_a_call_without_one():
    x = torch.ones(4, 8)
    wcl_fast.nt_xent_loss(x, x)
    with pytest.raises(TypeError, match=r"guide\[0\] must be a torch.Tensor"):
        wcl_fast.nt_xent_loss(x, x, guide=(None, None), pair_weight=lambda pair: pair.guide_cos)


def test_float_labels():
    with pytest.raises(TypeError, match=r"labels must have an integer dtype, got torch\.float32"):
        wcl_fast.supcon_loss(torch.ones(3, 2), torch.ones(3))


def test_float64_is_refused_by_triton_and_served_by_auto(case):
    inputs = make(case, 4, 8, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"backend='triton' takes.*got float64"):
        case(inputs, backend="triton")
    assert case(inputs).dtype == torch.float64


def test_importing_needs_no_triton_and_triton_never_falls_back():
    script = """
import sys, torch, wcl_fast
assert not {"triton", "nvtx", "torchvision"} & set(sys.modules)
try:
    wcl_fast.nt_xent_loss(torch.ones(2, 3), torch.ones(2, 3), backend="triton")
except ValueError as error:
    print(error)
"""
    assert "need CUDA tensors (or TRITON_INTERPRET=1), got tensors on cpu" in python("-c", script)


@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        (wcl_fast.nt_xent_loss, "candidate_weight"),
        (wcl_fast.info_nce_loss, "sampling_probability"),
        (wcl_fast.logsumexp, "candidate_weight"),
        (wcl_fast.logsumexp, "values"),
    ],
)
def test_a_weight_that_wants_a_gradient_is_refused(function, keyword):
    x, weight = torch.eye(4), torch.ones(4)
    given = (
        {"values": [weight], "pair_weight": lambda pair: pair.values[0]} if keyword == "values" else {keyword: weight}
    )
    expected = function(x, x, **given)
    weight.requires_grad_()
    with pytest.raises(ValueError, match=rf"{keyword}\S* gets no gradient.*detach"):
        function(x, x, **given)
    with torch.no_grad():
        assert torch.equal(function(x, x, **given), expected)


def test_too_many_candidates_are_refused_before_anything_is_copied():
    """Copying these weights or ids would need terabytes."""
    rows, anchors = 2**40, torch.ones(2, 4)
    candidates, weights = anchors[:1].expand(rows, 4), torch.ones(1).expand(rows)
    with pytest.raises(ValueError, match="candidates must have from 1 to 8388608 rows"):
        wcl_fast.logsumexp(anchors, candidates, candidate_weight=weights)
    with pytest.raises(ValueError, match="query must have from 1 to 8388608 rows"):
        wcl_fast.info_nce_loss(candidates, candidates, sampling_probability=weights)
