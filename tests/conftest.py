"""With a GPU, the Triton back end is tested on it. Without one, it runs in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1":
    from tests.support import interpreter

    interpreter.install()

from tests.support import DEVICE
from wcl_fast.selfcheck.cases import CASES, FORMS, PLAIN, RECTANGLES


@pytest.fixture(params=PLAIN)
def case(request):
    """Each loss, without weights of the user's own."""
    return CASES[request.param]


@pytest.fixture(params=FORMS)
def form(request):
    return CASES[request.param]


@pytest.fixture(params=PLAIN | FORMS | RECTANGLES)
def any_case(request):
    return CASES[request.param]


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Each fast back end."""
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """On a CPU, fresh buffers are filled with NaN, so that a read of unwritten memory shows.

    Every test gets this unless its folder's `conftest.py` overrides the fixture.
    """
    torch.use_deterministic_algorithms(DEVICE == "cpu")
    yield
    torch.use_deterministic_algorithms(False)
