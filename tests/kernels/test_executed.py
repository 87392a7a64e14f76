"""Runs the tests that execute compiled PTX. This process has the interpreter on, so each group gets another."""

import pytest

from tests.support import NEWEST, OLDEST, python


def passes(file, selection="", first_on_path=()):
    """pytest fails if it selects nothing."""
    python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", file, "-k", selection, first_on_path=first_on_path)


@pytest.mark.parametrize(
    "group",
    ["test_losses", "test_forms", "test_sums", "test_wcl", "test_paths", "test_tuned", "test_kept", "test_targets"],
)
def test_compiled_kernels_against_float64(group):
    passes("tests/kernels/executed.py", group)


@pytest.mark.parametrize("triton", [OLDEST, NEWEST])
def test_wcl_compiled_by_other_tritons(triton):
    passes("tests/kernels/executed.py", "test_wcl and not 80 and not exact", triton.path)


def test_the_runner_itself():
    passes("tests/ptx_runner/self_tests.py")
