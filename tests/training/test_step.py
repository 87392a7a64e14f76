"""The WCL recipes take the authors' step, with a forward pass for each view."""

import pytest

from tests.support.two_ranks import failures_of
from tests.training.protocol import update_error
from wcl_train.recipe_files import load_recipe, packaged_recipes


@pytest.mark.parametrize("micro_batch", [0, 8])
def test_a_step_is_the_plain_loops(micro_batch):
    assert update_error(micro_batch=micro_batch) < 1e-8


def test_so_it_is_on_two_ranks(tmp_path):
    assert failures_of("tests.training.protocol", tmp_path) == {"whole": "", "micro-batches": ""}


def test_stacked_views_give_another_step():
    assert update_error(stack_views=True) > 0.1


def test_only_simclrs_recipes_stack_their_views():
    assert [name for name in packaged_recipes() if load_recipe(name).stack_views] == ["simclr-imagenet", "simclr-small"]
