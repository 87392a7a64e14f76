"""Real Gloo process groups on loopback, with uneven batches, against one process on the whole batch."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import DEVICE, make, python
from tests.support.two_ranks import LOOPBACK
from wcl_fast.selfcheck.cases import CASES


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"{n} ranks")) for n in (2, 3)])
def outcomes(request, tmp_path_factory):
    world, store = request.param, tmp_path_factory.mktemp("ranks") / "store"

    def rank(number):
        return python(
            "-m",
            "tests.integration.ranks",
            number,
            world,
            store,
            interpret=DEVICE == "cpu",
            GLOO_SOCKET_IFNAME=LOOPBACK,
        )

    with ThreadPoolExecutor(world) as pool:
        runs = [pool.submit(rank, number) for number in range(world)]
    if crashes := [str(run.exception())[-1500:] for run in runs if run.exception()]:
        pytest.fail("\n\n".join(crashes), pytrace=False)  # one rank's crash takes the others with it
    return [json.loads(run.result().splitlines()[-1]) for run in runs]


@pytest.mark.parametrize("scenario", [*CASES, "even", "queue", "frozen", "tiles", "rectangle", "errors", "groups"])
def test_across_ranks(outcomes, scenario):
    failures = [failure for rank in outcomes for failure in rank[scenario]]
    assert not failures, "\n".join(failures)


def test_without_a_process_group_it_is_the_plain_loss(case):
    inputs = make(case, 5, 8)
    assert case(inputs, gather_distributed=True) == case(inputs)
