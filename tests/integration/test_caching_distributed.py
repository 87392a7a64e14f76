"""Gradient caching on two Gloo ranks on loopback. One pair of processes runs all the scenarios of `caching_ranks`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.caching_ranks import SCENARIOS
from tests.support import python

pytestmark = pytest.mark.xdist_group("caching ranks")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, each scenario's traceback, or an empty string."""
    store, loopback = tmp_path_factory.mktemp("ranks") / "store", "lo" if sys.platform == "linux" else "lo0"

    def rank(number):
        module = "tests.integration.caching_ranks"
        return python("-m", module, number, store, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(rank, number) for number in range(2)]
    if crashes := [str(run.exception())[-3000:] for run in runs if run.exception()]:
        pytest.fail("\n\n".join(crashes), pytrace=False)  # one rank's crash takes the other with it
    return [json.loads(run.result().splitlines()[-1]) for run in runs]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    if report := "".join(rank[scenario] for rank in failures):
        pytest.fail(report, pytrace=False)
