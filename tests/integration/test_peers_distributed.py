"""The peers' losses on two Gloo ranks on loopback. One pair of processes runs all the scenarios of `peers_ranks`."""

import pytest

from tests.integration.peers import peer
from tests.integration.peers_ranks import SCENARIOS
from tests.support import DEVICE
from tests.support.two_ranks import failures_of

pytestmark = pytest.mark.xdist_group("peers' ranks")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if DEVICE == "cuda":  # the ranks see no GPU, so they would not skip
        for name in ("lightly", "pytorch_metric_learning", "sentence_transformers"):
            peer(name)
    return failures_of("tests.integration.peers_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    assert not failures[scenario], failures[scenario]
