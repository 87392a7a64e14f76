"""Each loss makes only the sweeps that it needs."""

from unittest import mock

import pytest

from bench.cases import CASES
from tests.support import make
from wcl_fast.engine import fused


def sweeps(name, frozen=()):
    """The number of forward sweeps, and the number of rows whose gradient each backward call works out."""
    inputs = make(CASES[name], 6, 8)
    for key in frozen:
        inputs[key].requires_grad_(False)
    reduce, pull = mock.Mock(wraps=fused.reduce), mock.Mock(wraps=fused.pull)
    with mock.patch.multiple(fused, reduce=reduce, pull=pull):
        CASES[name](inputs, backend="triton").backward()
    rows = [sweep.rows.count + both * sweep.columns.count for sweep, both in (call.args for call in pull.mock_calls)]
    return reduce.call_count, rows


@pytest.mark.parametrize(
    ("name", "frozen", "expected"),
    [
        ("wcl", (), (2, [12])),
        ("bias", (), (0, [])),
        *((name, (), (1, [12])) for name in ("nt-xent", "dcl", "hcl", "logistic", "triplet", "clip", "siglip")),
        ("triplet-semi-hard", (), (1, [])),
        ("supcon", (), (1, [6])),
        ("clip", ("image",), (1, [6])),
        ("info-nce-queue", ("key", "negatives"), (2, [6, 6])),
    ],
)
def test_sweeps(name, frozen, expected):
    assert sweeps(name, frozen) == expected
