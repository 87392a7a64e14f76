"""LARS and the schedules."""

import pytest
import torch

from wcl_train.recipe_files import load_recipe
from wcl_train.training.optim import LARS, build_optimizer, learning_rates


def test_lars_scales_and_decays_weights_but_not_biases():
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2).double()
    optimizer = LARS(layer.parameters(), lr=2.0, momentum=0.9, weight_decay=0.1)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    weight_velocity = bias_velocity = 0
    for _ in range(3):
        layer.weight.grad, layer.bias.grad = torch.randn_like(weight), torch.randn_like(bias)
        push = layer.weight.grad + 0.1 * weight
        weight_velocity = 0.9 * weight_velocity + 1e-3 * weight.norm() / push.norm() * push
        bias_velocity = 0.9 * bias_velocity + layer.bias.grad
        weight, bias = weight - 2 * weight_velocity, bias - 2 * bias_velocity
        optimizer.step()
    torch.testing.assert_close([layer.weight.detach(), layer.bias.detach()], [weight, bias])


def test_the_published_schedules():
    simclr, wcl = load_recipe("simclr-imagenet"), load_recipe("imagenet100")
    rates = [learning_rates(simclr, step, steps_per_epoch=10)[0] for step in (0, 49, 99, 550, 1000)]
    assert rates == pytest.approx([0.048, 2.4, 4.8, 2.4, 0])
    assert learning_rates(wcl, 3499, steps_per_epoch=10) == pytest.approx((0.03, 0.01))
    assert learning_rates(wcl, 3500, steps_per_epoch=10) == pytest.approx((0.003, 0.001))


@pytest.mark.parametrize(("method", "plain"), [("dcl", True), ("wcl", False), ("constant-weight", False)])
def test_the_authors_optimiser_is_for_dcl_alone(method, plain):
    recipe = load_recipe("imagenet100", {"method": method, "dcl_optimizer": "authors"})
    (group,) = build_optimizer(recipe, {"main": torch.nn.Linear(2, 2)}, torch.device("cpu")).param_groups
    rates = [learning_rates(recipe, step, steps_per_epoch=10)[0] for step in (0, 3500)]
    expected = [0, 1e-6, 0.001, 0.001] if plain else [0.9, 1e-4, 0.03, 0.003]
    assert [group["momentum"], group["weight_decay"], *rates] == pytest.approx(expected)
