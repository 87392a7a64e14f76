"""With a GPU, the Triton back end is tested on it. Without one, it runs in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1":
    from tests import interpreter

    interpreter.install()

from bench.cases import CASES
from tests.support import DEVICE


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Each fast back end."""
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers(request):
    """On a CPU, the library's tests fill fresh buffers with NaN, so that a read of unwritten memory shows."""
    torch.use_deterministic_algorithms(DEVICE == "cpu" and request.path.parent.name == "tests")
    yield
    torch.use_deterministic_algorithms(False)
