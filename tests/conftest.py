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
    """Each fast back end. On a CPU, fresh buffers are filled with NaN, so a read of unwritten memory shows."""
    torch.use_deterministic_algorithms(DEVICE == "cpu")
    yield request.param
    torch.use_deterministic_algorithms(False)
