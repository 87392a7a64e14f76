"""`wcl_weights`."""

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from bench.timing import measure
from tests.support import assert_near, make
from wcl_fast.selfcheck.cases import CASES


@pytest.mark.parametrize("difficulty", ["similarity", "distance"])
@pytest.mark.parametrize("t", [0.5, 0.01])
def test_they_are_the_weights_that_the_loss_uses(difficulty, t):
    inputs, anchors = make(CASES["wcl"], 9, 8, biased_width=5, dtype=torch.float64), [17, 0, 9, 0]
    weights = wcl_fast.wcl_weights(**inputs, anchors=anchors, temperature=t, difficulty=difficulty)
    z = F.normalize(torch.cat([inputs["z1"], inputs["z2"]]))
    ratios = ((z[anchors] @ z.T - (z * z.roll(9, 0)).sum(1, keepdim=True)[anchors]) / t).exp()
    losses = wcl_fast.wcl_loss(**inputs, temperature=t, tau_plus=0, difficulty=difficulty, reduction="none")
    assert_near([(weights * ratios).sum(1).log1p()], [losses[anchors]], 1e-10)
    assert (weights[0] == 0).nonzero().flatten().tolist() == [8, 17] and not weights.requires_grad


def test_memory_follows_the_anchors_asked_for():
    inputs = make(CASES["wcl"], 20_000, 4)
    wcl_fast.wcl_weights(**inputs, anchors=[0, 1])  # cuBLAS allocates its workspace
    assert measure.peak_bytes(lambda: wcl_fast.wcl_weights(**inputs, anchors=range(50))) < 6 * (50 * 40_000 * 4)
    assert wcl_fast.wcl_weights(**inputs, anchors=[]).shape == (0, 40_000)


@pytest.mark.parametrize(
    ("anchors", "error", "message"),
    [
        ([8], ValueError, "0 to 7, got 8"),
        ([0.5], TypeError, "integer"),
        (3, ValueError, "1-D"),
        ("a", TypeError, "'a'"),
    ],
)
def test_bad_anchors(anchors, error, message):
    with pytest.raises(error, match=f"anchors must.*{message}"):
        wcl_fast.wcl_weights(**make(CASES["wcl"], 4, 8), anchors=anchors)
