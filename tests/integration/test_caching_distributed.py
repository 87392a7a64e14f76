"""Gradient caching on two Gloo ranks on loopback. One pair of processes runs all the scenarios of `caching_ranks`."""

import pytest

from tests.integration.caching_ranks import HAS_TRAINERS, SCENARIOS, WITH_TRAINERS
from tests.support.two_ranks import failures_of

pytestmark = pytest.mark.xdist_group("caching ranks")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of("tests.integration.caching_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    if scenario in WITH_TRAINERS and not HAS_TRAINERS:
        pytest.skip("it needs Lightning and Accelerate")
    assert not failures[scenario], failures[scenario]
