"""Memory is linear in the batch. `pytest bench/` and `python -m bench.memory` give the figures at full size."""

import functools

import pytest

from bench.timing import measure
from tests.support import DEVICE, make, run
from wcl_fast.selfcheck.cases import CASES, SUMS
from wcl_kernels.tiled import sweeps


@pytest.fixture(autouse=True)
def workspaces():
    """cuBLAS allocates these at its first call from each thread."""
    run(CASES["nt-xent"], make(CASES["nt-xent"], 64, 8), backend="reference")


def test_doubling_the_batch_at_most_doubles_the_memory_beyond_the_workspace(any_case, monkeypatch):
    def peak(batch, workspace):
        inputs = make(any_case, batch, 16)
        return measure.peak_bytes(functools.partial(run, any_case, inputs, backend="torch", workspace=workspace))

    for name in ("CPU_TILES", "DEVICE_TILES"):
        monkeypatch.setattr(sweeps, name, sweeps.TileSizes(256, 128, 256))
    small, large = peak(256, 0), peak(512, 0)
    assert 0 < large <= 2.1 * small
    assert peak(512, 2**19) <= large + 2**19


def test_the_allowance_is_64_mib():
    step = functools.partial(run, CASES["nt-xent"], make(CASES["nt-xent"], 4096, 8), backend="torch")
    assert 60 < measure.peak_bytes(step) / measure.MIB < 64 + (8 if DEVICE == "cpu" else 64)  # the triangle takes 136


def test_the_measure_sees_quadratic_memory():
    case = CASES["nt-xent"]
    steps = (functools.partial(run, case, make(case, b, 8), backend="reference") for b in (256, 512))
    small, large = map(measure.peak_bytes, steps)
    assert large > 3.5 * small


@pytest.mark.parametrize("name", SUMS)
def test_the_primitive_is_linear_too(name, monkeypatch):
    test_doubling_the_batch_at_most_doubles_the_memory_beyond_the_workspace(CASES[name], monkeypatch)
