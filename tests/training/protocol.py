"""One step of the trainer beside a plain loop of the WCL authors' protocol, in float64. As a program, on two ranks."""

import sys
from copy import deepcopy
from functools import partial

import torch
import torchvision
from torch import nn

import wcl_fast
from tests.support.two_ranks import run_ranks
from wcl_train.data.pipeline import Batch
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World
from wcl_train.training.learner import Learner

PAIRS, SIDE = 16, 16
RATES = {"main": 0.03, "biased": 0.01}
NORMALISE = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def plain_step(networks, view1, view2, passes):
    """`passes` are the rows of a view that go through an encoder together. For the authors, that is all of them."""

    def embed(network, view):
        return torch.cat([network(NORMALISE(view[rows].double() / 255)) for rows in passes])

    z1, z2, b1, b2 = (embed(network, view) for network in networks.values() for view in (view1, view2))
    losses = {
        "main": wcl_fast.wcl_loss(z1, z2, b1.detach(), b2.detach(), temperature=0.5, tau_plus=0.1, backend="reference"),
        "biased": wcl_fast.bias_amplifying_loss(b1, b2, tau_plus=0.1, backend="reference"),
    }
    for name, network in networks.items():
        optimizer = torch.optim.SGD(network.parameters(), RATES[name], momentum=0.9, weight_decay=1e-4)
        losses[name].backward()
        optimizer.step()


def values(network):
    return torch.cat([value.flatten() for value in network.state_dict().values()])


def update_error(rank=0, ranks=1, **keys):
    """The relative error of the worse network's update: of its weights and, in one process, its statistics too."""
    small = {"model": "convnet", "pretrained": False, "image_size": SIDE, "batch_size": PAIRS}
    recipe = load_recipe("waterbirds", small | keys)
    torch.set_default_dtype(torch.float64)
    try:
        learner = Learner(recipe, 2, World(torch.device("cpu"), rank, ranks))
    finally:
        torch.set_default_dtype(torch.float32)
    plain = {name: deepcopy(nn.Sequential(each.encoder, each.head)) for name, each in learner.networks.items()}
    flat = values if ranks == 1 else lambda network: torch.cat([p.detach().flatten() for p in network.parameters()])
    start = {name: flat(network) for name, network in plain.items()}

    view1, view2 = torch.randint(256, (2, PAIRS, 3, SIDE, SIDE), generator=torch.Generator().manual_seed(0)).byte()
    shares = [torch.arange(PAIRS)[each::ranks] for each in range(ranks)]
    learner.step(Batch(torch.cat([view1[shares[rank]], view2[shares[rank]]]), None, None), tuple(RATES.values()))
    plain_step(plain, view1, view2, [rows for share in shares for rows in share.split(recipe.micro_batch or PAIRS)])
    return max(
        ((flat(learner.networks[name]) - flat(network)).norm() / (flat(network) - start[name]).norm()).item()
        for name, network in plain.items()
    )


def on_two_ranks(**keys):
    error = update_error(torch.distributed.get_rank(), 2, **keys)
    assert error < 1e-8, error


if __name__ == "__main__":
    run_ranks({"whole": on_two_ranks, "micro-batches": partial(on_two_ranks, micro_batch=4)}, sys.argv[1])
