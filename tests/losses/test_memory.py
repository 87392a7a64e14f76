"""Memory is linear in the batch. `pytest bench/` and `python -m bench.memory` give the figures at full size."""

import functools

import pytest

from bench.cases import CASES
from bench.timing import measure
from tests.support import make, run


@pytest.fixture(autouse=True)
def workspaces():
    """cuBLAS allocates these at its first call from each thread."""
    run(CASES["nt-xent"], make(CASES["nt-xent"], 64, 8), backend="reference")


def test_doubling_the_batch_at_most_doubles_the_memory(case):
    small, large = (measure.peak_bytes(functools.partial(run, case, make(case, b, 64))) for b in (768, 1536))
    assert 0 < large <= 2.1 * small


def test_the_measure_sees_quadratic_memory():
    case = CASES["nt-xent"]
    steps = (functools.partial(run, case, make(case, b, 8), backend="reference") for b in (256, 512))
    small, large = map(measure.peak_bytes, steps)
    assert large > 3.5 * small
