"""The contract in which a loss's maths is written: each operation, and what a loss must declare."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tests.support import DEVICE, assert_near
from wcl_fast._call.arguments import checked_call
from wcl_fast._call.call import Logits
from wcl_fast.losses.softmax import VIEWS
from wcl_kernels import op
from wcl_kernels.gpu.device import op as triton_op
from wcl_kernels.losses import softmax
from wcl_kernels.losses.softmax import EXP, SOFTMAX, Total, cross_entropy, exp, rescale_total
from wcl_kernels.losses.wcl import BY_SIMILARITY, DebiasedOptions
from wcl_kernels.maths import LOSSES, Nothing, Pair, PairLoss, Pass, Value
from wcl_kernels.problem import BOTH_TOWERS, TOWERS, TWO_VIEWS, Inputs

FINITE = [-80.0, -3.0, -2.5, -1.0, -0.3, -1e-6, 0.0, 1e-6, 0.3, 1.0, 2.0, 3.5, 80.0, math.nan]
ANY = [*FINITE, -math.inf, math.inf]
POSITIVE = [2.0**-63, 1e-6, 0.3, 1.0, 7.0, 2.0**63]
# The values that each argument takes. "if" stands for a condition, and a float for itself.
ARGUMENTS = dict.fromkeys(("abs", "exp", "exp2", "flushed_exp2", "log", "sigmoid", "softplus", "sqrt", "step"), (ANY,))
ARGUMENTS |= {"log1p": (FINITE,), "power": (FINITE, FINITE[1:-2]), "maximum": (ANY, ANY), "minimum": (ANY, ANY)}
ARGUMENTS |= {"clamp": (ANY, -1.0, 2.0), "number": ("if", FINITE), "where": ("if", ANY, ANY)}
ARGUMENTS |= {"multiply_add": ([-2.0, 0.0, math.inf], ANY, [0.5, math.nan]), "divide_views": (FINITE, POSITIVE)}


@triton.jit
def apply(out, arguments, FUNCTION: tl.constexpr, COUNT: tl.constexpr, CONDITION: tl.constexpr):
    places = 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)[None, :]
    values = (tl.load(arguments + places) > 0 if CONDITION else tl.load(arguments + places),)
    for n in tl.static_range(1, COUNT):
        values = values + (tl.load(arguments + 1024 * n + places),)  # noqa: RUF005
    tl.store(out + places, FUNCTION(*values))


def test_every_operation_is_compared():
    assert {name for name, value in vars(triton_op).items() if hasattr(value, "fn")} == set(ARGUMENTS)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_operation_means_the_same_on_both_back_ends(name):
    kinds = ARGUMENTS[name]
    choices = [[0.0, 1.0] if kind == "if" else [kind] if isinstance(kind, float) else kind for kind in kinds]
    rows = list(itertools.islice(itertools.cycle(itertools.product(*choices)), 1024))
    columns = torch.tensor(rows, device=DEVICE).T.contiguous()
    found, before = torch.empty(1024, device=DEVICE), columns.clone()
    apply[(1,)](found, columns, getattr(triton_op, name), len(kinds), kinds[0] == "if")
    given = [
        x > 0 if kind == "if" else kind if isinstance(kind, float) else x
        for x, kind in zip(columns, kinds, strict=True)
    ]
    torch.testing.assert_close(getattr(op, name)(*given), found, rtol=2e-5, atol=2.0**-60, equal_nan=True)
    torch.testing.assert_close(columns, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [name for name, kinds in ARGUMENTS.items() if len(kinds) == 1])
def test_an_operation_takes_a_plain_number(name):
    assert getattr(op, name)(0.7) == getattr(op, name)(torch.tensor(0.7, dtype=torch.float64))


@pytest.mark.parametrize("name", list(LOSSES))
def test_no_loss_changes_its_pair_in_place(name):
    """That would have an effect in PyTorch, and none in Triton."""
    loss, fields = LOSSES[name], torch.rand(len(Pair._fields) - 2, 4, 4)
    norms = loss.norms_type(*torch.rand(len(loss.norms_type._fields), 4, 1))
    before = [x.clone() for x in (fields, *norms)]
    for sweep_pass in loss.passes:
        pair = Pair(*fields, norms=norms, options=loss.options(*[0.5] * len(loss.options._fields)))
        sweep_pass.terms(pair._replace(is_copy=pair.is_copy > 0.5))
    assert all(map(torch.equal, (fields, *norms), before))


class Power(NamedTuple):
    power: Value


def from_exponent(pair: Pair) -> Total:
    return Total(op.exp2(pair.exponent * pair.options.power))


def if_alike(pair: Pair) -> Total:
    return Total(pair.alike)


def through_a_module(pair: Pair) -> Total:
    return softmax.exp(pair)


def closure(factor):
    def scaled(pair: Pair) -> Total:
        return Total(factor * pair.e)

    return scaled


@pytest.fixture
def own_loss():
    yield lambda *arguments, **keywords: PairLoss("own", *arguments, **keywords)
    LOSSES.pop("own", None)


def evaluate(loss, layout, backend, options=(), guided=False):
    z = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    names = VIEWS._replace(guide_first="b1", guide_second="b2") if guided else VIEWS
    inputs = Inputs(z[0], z[1], guide_first=z[2], guide_second=z[3]) if guided else Inputs(z[0], z[1])
    call = checked_call("own", names, inputs, {}, {"backend": backend})
    return call.fused(loss, layout, Logits(temperature=0.01), loss.options(*options))


def test_what_a_loss_reads_is_derived(own_loss, backend):
    """Here its options, and the exponent without e."""
    loss = own_loss(Pass(from_exponent, rescale_total), cross_entropy, slopes=Total, options=Power)
    assert_near([evaluate(loss, TWO_VIEWS, backend, [1.0])], [evaluate(SOFTMAX, TWO_VIEWS, backend)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sums": Pass(exp)}, "give a `rescale`"),
        ({"sums": Pass(if_alike)}, "set `by_id`"),
        ({"sums": Pass(from_exponent, rescale_total)}, "name the type of its `options`"),
        ({"sums": Pass(closure(2.0), rescale_total)}, "scaled: define it at the top level"),
        ({"sums": Pass(through_a_module, rescale_total)}, "import what it needs from softmax"),
        ({"slopes": Power}, "name its slopes after its terms"),
        ({"first_pass": EXP}, "both a `first_pass` and `norms`"),
    ],
)
def test_a_missing_declaration_is_refused(own_loss, changes, message):
    with pytest.raises(ValueError, match=message):
        own_loss(**{"sums": EXP, "epilogue": cross_entropy, "slopes": Total} | changes)


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(ValueError, match="have a name of its own"):
        PairLoss("softmax", EXP, cross_entropy, slopes=Nothing)


@pytest.mark.parametrize("layout", [TOWERS, BOTH_TOWERS])
def test_dividing_by_views_is_refused_for_towers(layout, backend):
    with pytest.raises(ValueError, match="needs two views"):
        evaluate(BY_SIMILARITY, layout, backend, DebiasedOptions(0.1, 1.0), guided=True)


def test_an_option_without_a_check_is_refused():
    with pytest.raises(NotImplementedError, match=r"sharpness has no check.*OPTIONS"):
        checked_call("own", VIEWS, Inputs(torch.ones(2, 2), torch.ones(2, 2)), {"sharpness": 1.0}, {})
