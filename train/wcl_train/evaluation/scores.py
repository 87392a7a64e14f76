"""Scoring a run: linear probes on the frozen encoder, by group."""

from typing import Any

import torch
from torch import Tensor

from wcl_train.data import Data
from wcl_train.data.leaks import unscored_groups
from wcl_train.errors import UserError, warn
from wcl_train.evaluation.probe import balancing_weights, fit_probe
from wcl_train.recipe import Recipe
from wcl_train.support.storage import write_json
from wcl_train.support.text import readable
from wcl_train.training import health
from wcl_train.training.features import extract
from wcl_train.training.models import Network, starting_network
from wcl_train.training.run_folder import FORMAT, RunFolder

PROBES = ("paper", "balanced")
PROBE_KEYS = (
    "test_split",
    "score_trained_images",
    "probe_optimizer",
    "probe_lr",
    "probe_weight_decay",
    "probe_epochs",
    "probe_standardize",
)


def evaluate(
    run: RunFolder, recipe: Recipe, data: Data, device: torch.device, probe: str = "paper", *, before: bool = False
) -> dict[str, Any]:
    """Fit both probes and write `results.json`, whose top level repeats the scores of `probe`.

    With `before`, they are also fitted to the encoder that the run started with.
    """
    if not data.labelled:
        raise UserError(
            f"scores need labels, and {recipe.data} has none. Give --data a table, or a folder that holds "
            "train/CLASS/ and test/CLASS/, or name another layout with --dataset"
        )
    run.check_data_for_analysis(data)
    _check_held_out(run, recipe, data)
    finished = run.is_finished()  # read first: the run may finish while the probes are fitted
    networks, step = run.networks(device)
    scores = probe_scores(networks["main"], recipe, data)
    results = {
        "format": FORMAT,
        "step": step,
        "finished": finished,
        "probe": probe,
        **scores[probe],
        "probes": scores,
        "before_training": _scores_before_training(recipe, data, device) if before and step else None,
        "trained_on": {"left_out": len(data.overlap.left_out), "scored": data.overlap.scored},
        "warnings": list(health.last_troubles(run.path).values()),
        "data": recipe.data,
        "settings": probe_settings(recipe, data),
    }
    run.store_split(data)
    write_json(run.results, results)
    return results


def _check_held_out(run: RunFolder, recipe: Recipe, data: Data) -> None:
    anyway = "--score-trained-images scores them anyway, which can be too high"
    if data.overlap.scored is None and not recipe.score_trained_images:
        raise UserError(
            f"{run.path} has no record of its images, so it may have been trained on the test images. Repeat its "
            f"training command without --no-check-images, which writes the record. {anyway}"
        )
    if not data.test:
        raise UserError(
            f"the encoder was trained on all {len(data.overlap.left_out):,} test images, or on their subjects. "
            f"Give --data with other images, or train again without these. {anyway}"
        )


def probe_scores(network: Network, recipe: Recipe, data: Data) -> dict[str, dict[str, Any]]:
    """The scores of each probe on the network's features, and of a supervised network's own classifier."""
    device = network.mean.device
    train, test = (extract(network, split, recipe) for split in (data.train, data.test))
    if not (train.isfinite().all() and test.isfinite().all()):
        raise UserError("the encoder gives features that are not finite")
    if recipe.probe_standardize:
        spread, mean = torch.std_mean(train, dim=0)
        train, test = (features.sub_(mean).div_(spread + 1e-6) for features in (train, test))

    train, labels = train.to(device), data.train.labels.to(device)
    weights = {"paper": torch.ones(len(labels)), "balanced": balancing_weights(data.train.groups)}
    scores: dict[str, dict[str, Any]] = {}
    for name in PROBES:
        if name == "balanced" and torch.allclose(weights[name], weights["paper"]):
            scores[name] = scores["paper"]  # the groups are of one size already
            continue
        linear = fit_probe(train, labels, weights[name].to(device), len(data.class_names), recipe)
        scores[name] = score(linear(test.to(device)).argmax(1).cpu(), data)
    if recipe.method == "supervised":
        scores["classifier"] = score(extract(network, data.test, recipe, head=True).argmax(1), data)
    return scores


def _scores_before_training(recipe: Recipe, data: Data, device: torch.device) -> dict[str, dict[str, Any]] | None:
    """Pretrained weights may be out of reach by now, which must not cost the user the run's own scores."""
    try:
        scores = probe_scores(starting_network(recipe, "main", len(data.class_names), device), recipe, data)
    except UserError as error:
        warn(f"there are no scores from before training, because {error}")
        return None
    return {name: scores[name] for name in PROBES}


def is_evaluated(run: RunFolder, recipe: Recipe, data: Data) -> bool:
    """Whether `results.json` is for the finished run, this recipe's probe and these test images."""
    if not run.results.exists():
        return False
    results = run.read(run.results, "finished", "settings")
    return results["finished"] and results["settings"] == probe_settings(recipe, data)


def probe_settings(recipe: Recipe, data: Data) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in PROBE_KEYS} | {"test_data": data.fingerprint(test=True)}


def score(predictions: Tensor, data: Data) -> dict[str, Any]:
    """Accuracies on the test split as fractions. Those that need every group are None if one has no test image."""
    correct = (predictions == data.test.labels).double()
    names = [readable(name) for name in data.group_names]
    groups = {
        name: {"accuracy": hits.mean().item(), "count": len(hits)}
        for group, name in enumerate(names)
        if len(hits := correct[data.test.groups == group])
    }
    worst, weighted = None, None
    if not unscored_groups(data):
        worst = min(groups, key=lambda name: groups[name]["accuracy"])
        sizes = zip(names, data.group_sizes(data.train), strict=True)
        weighted = sum(size * groups[name]["accuracy"] for name, size in sizes if size) / len(data.train)
    return {
        "accuracy": correct.mean().item(),
        "train_weighted_accuracy": weighted,
        "worst_group_accuracy": None if worst is None else groups[worst]["accuracy"],
        "worst_group": worst,
        "groups": groups,
    }
