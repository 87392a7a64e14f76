"""A linear classifier on fixed features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.seeding import generator

BATCH = 256
DIVERGED = 2  # times the loss that a probe starts with, which is that of guessing


def balancing_weights(groups: Tensor) -> Tensor:
    """A weight for each sample, with mean 1, that gives every group the same total."""
    weights = 1 / groups.bincount()[groups]
    return weights / weights.mean()


def fit_probe(features: Tensor, labels: Tensor, weights: Tensor, classes: int, recipe: Recipe) -> nn.Linear:
    """Minimise the weighted cross-entropy on the device that holds the three tensors."""
    probe = nn.Linear(features.shape[1], classes, device=features.device)
    nn.init.zeros_(probe.weight)
    nn.init.zeros_(probe.bias)

    def loss(rows: Tensor | slice) -> Tensor:
        return (weights[rows] * F.cross_entropy(probe(features[rows]), labels[rows], reduction="none")).mean()

    if recipe.probe_optimizer == "lbfgs":
        solver = torch.optim.LBFGS(probe.parameters(), max_iter=recipe.probe_epochs, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            solver.zero_grad()
            # The penalty of scikit-learn's LogisticRegression at its default C = 1.
            value = loss(slice(None)) + probe.weight.square().sum() / (2 * len(labels))
            value.backward()
            return value.detach()

        solver.step(closure)
    else:
        optimizer: torch.optim.Optimizer
        decay = recipe.probe_weight_decay
        if recipe.probe_optimizer == "adam":
            optimizer = torch.optim.Adam(probe.parameters(), recipe.probe_lr, weight_decay=decay)
        else:
            optimizer = torch.optim.SGD(probe.parameters(), recipe.probe_lr, momentum=0.9, weight_decay=decay)
        random = generator(recipe.seed, "probe")
        for _ in range(recipe.probe_epochs):
            for rows in torch.randperm(len(labels), generator=random).to(features.device).split(BATCH):
                optimizer.zero_grad()
                loss(rows).backward()
                optimizer.step()
    probe.requires_grad_(False)
    start, end = math.log(classes), loss(slice(None)).item()
    if not end <= DIVERGED * start:
        raise UserError(
            f"the linear probe diverged: its training loss went from {start:.3g} to {end:.3g}. "
            "The encoder is unharmed. Score it with a lower --probe-lr, --probe-standardize or --probe-optimizer lbfgs"
        )
    return probe
