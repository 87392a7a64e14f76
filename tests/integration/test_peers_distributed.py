"""The peers' losses on two Gloo ranks on loopback. One pair of processes runs all the scenarios of `peers_ranks`."""

import json
import sys

import pytest

from tests.integration.peers import peer
from tests.integration.peers_ranks import SCENARIOS
from tests.support import DEVICE, python

pytestmark = pytest.mark.xdist_group("peers' ranks")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, each scenario's traceback, or an empty string."""
    if DEVICE == "cuda":  # the ranks see no GPU, so they would not skip
        for name in ("lightly", "open_clip", "sentence_transformers"):
            peer(name)
    folder, loopback = tmp_path_factory.mktemp("ranks"), "lo" if sys.platform == "linux" else "lo0"
    python("-m", "tests.integration.peers_ranks", folder, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    if report := "".join(rank[scenario] for rank in failures):
        pytest.fail(report, pytrace=False)
