"""Features of a frozen network, and the kNN monitor on them."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_train.data import Data, Split
from wcl_train.data.leaks import for_tuning
from wcl_train.data.pipeline import plain_batches
from wcl_train.recipe import Recipe
from wcl_train.training.learner import autocast
from wcl_train.training.models import Network

NEIGHBOURS = 200
MONITOR_BANK, MONITOR_QUERIES = 50_000, 10_000


@torch.no_grad()
def extract(
    network: Network, split: Split, recipe: Recipe, *, head: bool = False, stop: Callable[[], object] = bool
) -> Tensor:
    """The encoder's float32 features, or the head's outputs, on the CPU. No weight or statistic changes.

    It ends early, after a batch, if `stop` is true.
    """
    device, training = network.mean.device, network.training
    forward = network if head else network.features
    network.eval()
    try:
        with autocast(recipe, device):
            features = []
            for batch in plain_batches(split, recipe, device):
                features.append(forward(batch).float().cpu())
                if stop():
                    break
            return torch.cat(features)
    finally:
        network.train(training)


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, classes: int, temperature: float) -> Tensor:
    """The nearest rows of `bank` by cosine vote for their labels, each with weight exp(cosine / temperature)."""
    bank, predictions = F.normalize(bank), []
    for chunk in F.normalize(queries).split(512):
        cosines, nearest = (chunk @ bank.T).topk(min(NEIGHBOURS, len(bank)))
        votes = chunk.new_zeros(len(chunk), classes).scatter_add(1, labels[nearest], (cosines / temperature).softmax(1))
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def monitor_data(data: Data) -> Data | None:
    """The monitor's bank as `train` and its queries as `test`. No query is a scored image: users tune by watching."""
    tuning = for_tuning(replace(data, train=data.train.sample(MONITOR_BANK + MONITOR_QUERIES)))
    bank, queries = tuning.train.sample(MONITOR_BANK), tuning.test.sample(MONITOR_QUERIES)
    return replace(tuning, train=bank, test=queries) if queries else None


def knn_accuracy(network: Network, data: Data, recipe: Recipe, stop: Callable[[], object] = bool) -> float | None:
    """On what `monitor_data` returns. It gives up as soon as `stop` is true, so that a signal need not wait for it."""
    device, bank, queries = network.mean.device, data.train, data.test
    known, asked = (extract(network, split, recipe, stop=stop).to(device) for split in (bank, queries))
    if stop():
        return None
    predictions = knn_predict(known, bank.labels.to(device), asked, len(data.class_names), recipe.temperature)
    return (predictions.cpu() == queries.labels).double().mean().item()
