"""The numbers and formulas that the papers and their authors' programs give."""

import json

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from tests.support import DEVICE, ROOT, assert_near, make, run
from wcl_fast.selfcheck.cases import CASES

GOLDEN = json.loads((ROOT / "tests/data/published_losses.json").read_text())
BACKENDS = ["reference", "torch", "triton"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("golden", GOLDEN["cases"], ids=lambda golden: f"{golden['function']}-{golden['batch']}")
def test_the_authors_values_and_gradients(golden, backend):
    dtype, tolerance = (torch.float32, 2e-5) if backend == "triton" else (torch.float64, 1e-10)
    batch = GOLDEN["batches"][golden["batch"]]
    inputs = {n: torch.tensor(batch[n], dtype=dtype, device=DEVICE, requires_grad=True) for n in golden["inputs"]}
    loss = getattr(wcl_fast, golden["function"])(**inputs, **golden["options"], backend=backend)
    loss.backward()
    assert loss.dtype == dtype
    assert loss.item() == pytest.approx(golden["loss"], rel=tolerance)
    for name, x in inputs.items():
        if name in golden["grad"]:
            assert_near([x.grad.cpu()], [torch.tensor(golden["grad"][name], dtype=torch.float64)], tolerance)
        else:
            assert x.grad is None


def table_2(name, u, positive, negatives, t, margin):
    """SimCLR's gradients of the negative loss. Its pairwise rows have one negative, so they are averaged."""
    if name == "nt-xent":
        shares = (torch.cat([positive[None], negatives]) @ u / t).softmax(0)
        return (1 - shares[0]) / t * positive - shares[1:] / t @ negatives
    if name == "logistic":
        each = [(-u @ positive / t).sigmoid() / t * positive - (u @ v / t).sigmoid() / t * v for v in negatives]
    else:
        each = [(positive - v) * (u @ positive - u @ v < margin) for v in negatives]
        assert 0 < sum(bool(term.any()) for term in each) < len(each)
    return torch.stack(each).mean(0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["nt-xent", "logistic", "triplet"])
def test_simclr_table_2(name, backend):
    z1, z2 = (F.normalize(x.detach(), dim=1) for x in make(CASES[name], 9, 6, clustered=True).values())
    u, negatives = z1[0].clone(), torch.cat([z1[1:], z2[1:]])
    loss = CASES[name]({"z1": z1.requires_grad_(), "z2": z2}, 0.3, backend=backend, reduction="none")[0]
    expected = table_2(name, u, z2[0], negatives, 0.3, 0.4)
    # The loss normalises u itself, which removes the gradient's component along u.
    assert_near([torch.autograd.grad(-loss, z1)[0][0]], [expected - (expected @ u) * u])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("t", [0.5, 0.02])
def test_identities(backend, t):
    inputs = make(CASES["dcl"], 11, 20)
    nt_xent, debiased = (run(CASES[name], inputs, t, backend=backend) for name in ("nt-xent", "dcl"))
    assert_near(run(CASES["dcl"], inputs, t, tau_plus=0, backend=backend), nt_xent)
    assert_near(run(CASES["hcl"], inputs, t, beta=0, backend=backend), debiased)
    assert_near(run(CASES["hcl"], inputs, t, beta=1e-9, backend=backend), debiased)  # through the tilted sweep


@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_encoders_give_the_constant_weight_control(backend):
    views = make(CASES["dcl"], 11, 20)
    both = views | {"b1": views["z1"], "b2": views["z2"]}
    assert_near(
        run(CASES["wcl"], both, backend=backend), run(CASES["dcl"], views, negative_weight=1.5, backend=backend)
    )
