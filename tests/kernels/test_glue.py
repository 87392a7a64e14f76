"""The host code between a call and its kernels, where a slip would leave ordinary results right."""

import itertools
import json
import warnings
from importlib import resources
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from bench import audit, parity
from bench.retrieval import WITH_COMPOSED
from tests.support import DEVICE, ROOT, assert_near, make, run
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels import tiles
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import Launch
from wcl_kernels.gpu.host.translate import Variant


def test_wide_siglip_with_weights_that_would_overflow_a_fixed_scale():
    case = CASES["siglip"]
    inputs = make(case, 20, 300) | {"candidate_weight": torch.full((20,), 1000.0, device=DEVICE)}
    with tiles.tuned(fast_from=(0, 0)):
        found = run(case, inputs, logit_bias=0.0, backend="triton", precision="fast")
    assert_near(found, run(case, parity.copies(inputs, torch.float64), logit_bias=0.0, backend="reference"), 1e-3)


def test_every_tensor_that_a_kernel_gets_is_aligned(any_case):
    """A compiled kernel is launched again without Triton's look at its arguments."""

    def shifted(x):
        place = x.new_empty(x.numel() + 1)[1:].view(x.shape)
        return place.copy_(x.detach()).requires_grad_(x.requires_grad)

    inputs = {name: shifted(x) for name, x in make(any_case, 6, 8).items()}
    with mock.patch.object(Launch, "__call__") as launched:
        loss = any_case(inputs, shifted(torch.tensor(0.3, device=DEVICE)), backend="triton")
        loss.backward(shifted(torch.ones((), device=DEVICE)))
    tensors = [x for x in tree_leaves([call.args for call in launched.mock_calls]) if torch.is_tensor(x)]
    assert tensors and all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors)


def test_a_variants_key_covers_all_that_it_holds():
    class Function(SimpleNamespace):
        def __repr__(self):
            return "two versions of one function"

    def record(*fields):
        return NamedTuple("Sums", [(field, float) for field in fields])

    values = [1, 2, record("a", "b"), record("b", "a"), Function(cache_key="old"), Function(cache_key="new")]
    values += [(value,) for value in values] + [Variant(inner=value) for value in values]
    variants = [Variant(**{name: value}) for name in ("one", "other") for value in values]
    assert len({variant.cache_key for variant in variants}) == len(set(variants)) == len(variants)
    assert Variant(one=values[2]) == Variant(one=record("a", "b"))


def test_every_key_of_the_packaged_table_belongs_to_a_kernel():
    table, launched = json.loads(resources.files("wcl_kernels").joinpath("tiles.json").read_text()), set()
    settings = itertools.product(WITH_COMPOSED, (64, 256, 320), ("fast", "exact"), ("ordinary", "low"), audit.BATCHES)
    with (
        mock.patch.object(Launch, "__call__", lambda launch, *_: launched.update(launch.tile_keys)),
        mock.patch.object(runtime, "architecture", return_value=90),
    ):
        for setting in settings:
            audit.run(audit.Scenario(*setting), DEVICE)
    assert {key for keys in table.values() for key in keys} - tiles.GENERAL_KEYS - launched == set()


@pytest.mark.parametrize("ending", ["expo", "exp fast", "bounded exp", "narrow", "exp ruled"])
def test_a_users_key_that_matches_no_kernel_draws_a_warning(ending):
    with pytest.warns(UserWarning, match=f"mine.json: no kernel has the key 'forward fast 128 one {ending}'"):
        tiles.read_table(json.dumps({"sm_90": {f"forward fast 128 one {ending}": [64, 32, 0, 4, 2]}}), "mine.json")


@pytest.mark.parametrize("release", ["a3dec0f", "29e48d5"])
def test_a_releases_table_still_chooses_its_tiles(release, monkeypatch, tmp_path):
    table, path = json.loads((ROOT / f"tests/data/released/{release}/tiles.json").read_text()), tmp_path / "tiles.json"
    table["sm_90"]["forward fast 128 one"] = [64, 32, 0, 4, 2]  # as a user's own timings might choose
    path.write_text(json.dumps(table))
    monkeypatch.setenv("WCL_TILES", str(path))
    monkeypatch.setattr(tiles, "users_table", tiles.users_table.__wrapped__)
    monkeypatch.setattr(runtime, "architecture", lambda: 90)
    case = CASES["wcl"]
    with warnings.catch_warnings(record=True, action="always") as caught, tiles.tuned(triangle_from=0):
        chosen = tiles.choose(90, tiles.keys("forward", "hinge", False, False, 128, 1))
        parity.check(case, make(case, 70, 100), 0.5, "triton", "fast")
    assert chosen == (64, 32, 0, 4, 2)
    unused = {str(each.message).split("'")[1] for each in caught if each.category is UserWarning}
    assert unused == {key for keys in table.values() for key in keys if "biased_softplus" in key}
