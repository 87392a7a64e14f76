"""One pair of Gloo ranks on loopback runs all the scenarios of `clip_ranks`."""

import pytest

from tests.integration.clip_ranks import SCENARIOS
from tests.integration.peers import peer
from tests.support import DEVICE
from tests.support.two_ranks import failures_of

pytestmark = pytest.mark.xdist_group("CLIP's ranks")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if DEVICE == "cuda":  # the ranks see no GPU, so they would not skip
        for name in ("open_clip", "transformers", "accelerate"):
            peer(name)
    return failures_of("tests.integration.clip_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    assert not failures[scenario], failures[scenario]
