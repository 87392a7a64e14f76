"""The probes, the scores and the kNN monitor."""

import json

import pytest
import torch
import torchvision
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from wcl_train.data import Data, Split, read_data
from wcl_train.evaluation.probe import balancing_weights, fit_probe
from wcl_train.evaluation.scores import score
from wcl_train.evaluation.summary import verdict
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe
from wcl_train.training.features import extract, knn_predict
from wcl_train.training.models import Network


def blobs(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(labels), 4, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(4)[labels], labels


@pytest.mark.parametrize("balanced", [False, True])
def test_the_lbfgs_probe_is_scikit_learns_logistic_regression(balanced):
    features, labels = blobs([200, 50, 10])
    weights = balancing_weights(labels) if balanced else torch.ones(len(labels))
    probe = fit_probe(features, labels, weights, 3, Recipe(probe_optimizer="lbfgs"))
    theirs = LogisticRegression(class_weight="balanced" if balanced else None, tol=1e-8).fit(features, labels)
    assert probe(features).softmax(1).numpy() == pytest.approx(theirs.predict_proba(features), abs=5e-3)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_papers_probes_learn(optimizer):
    features, labels = blobs([100, 100, 100])
    probe = fit_probe(features, labels, torch.ones(300), 3, Recipe(probe_optimizer=optimizer, probe_epochs=30))
    assert (probe(features).argmax(1) == labels).float().mean() > 0.8


def test_the_sgd_probe_has_the_authors_weight_decay():
    features, labels = blobs([100, 100])
    recipe = load_recipe("waterbirds", {"probe_epochs": 3, "probe_lr": 0.5})
    plain = torch.nn.Linear(4, 2)
    torch.nn.init.zeros_(plain.weight), torch.nn.init.zeros_(plain.bias)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5, momentum=0.9, weight_decay=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain(features), labels).backward()
        optimizer.step()
    probe = fit_probe(features, labels, torch.ones(200), 2, recipe)
    torch.testing.assert_close(probe.weight, plain.weight.detach(), rtol=0, atol=1e-6)


def test_knn_votes_like_scikit_learn():
    features, labels = blobs([200, 150, 100])
    theirs = KNeighborsClassifier(200, metric="cosine", weights=lambda d: torch.tensor((1 - d) / 0.2).exp().numpy())
    expected = theirs.fit(features, labels).predict(-features[:100])
    assert knn_predict(features, labels, -features[:100], 3, temperature=0.2).tolist() == expected.tolist()


def test_scores_by_group_leave_out_an_empty_group():
    test = Split([], labels=torch.tensor([0, 0, 0, 1, 1]), groups=torch.tensor([0, 0, 1, 3, 3]))
    train = Split([], labels=torch.tensor([0, 0, 0, 1]), groups=torch.tensor([0, 0, 0, 3]))
    assert score(torch.tensor([0, 1, 0, 1, 1]), Data(["x", "y"], list("abcd"), train, test)) == {
        "accuracy": 0.8,
        "train_weighted_accuracy": 0.75 * 0.5 + 0.25 * 1.0,
        "worst_group_accuracy": 0.5,
        "worst_group": "a",
        "groups": {
            "a": {"accuracy": 0.5, "count": 2},
            "b": {"accuracy": 1.0, "count": 1},
            "d": {"accuracy": 1.0, "count": 2},
        },
    }


def test_the_worst_group_and_the_weighted_average_are_unknown_if_a_training_group_has_no_test_image():
    train, test = (Split([], torch.tensor([0, 1]), torch.tensor(groups)) for groups in ([0, 2], [0, 3]))
    scores = score(torch.tensor([0, 1]), Data(["x", "y"], list("abcd"), train, test))
    assert (scores["accuracy"], scores["train_weighted_accuracy"], scores["worst_group_accuracy"]) == (1, None, None)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_probe_that_diverges_is_an_error_and_keeps_the_old_scores(optimizer, wcl, tmp_path):
    wcl("train", "digits", "--epochs", 0, "--out", tmp_path)
    wcl("evaluate", tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    error = wcl(
        "evaluate", tmp_path, "--probe-optimizer", optimizer, "--probe-lr", 1e4, "--probe-epochs", 2, fails=True
    )
    assert "probe diverged" in error and "--probe-lr" in error
    assert (tmp_path / "results.json").read_bytes() == before


def test_extraction_leaves_batch_norm_frozen():
    recipe = load_recipe("digits", {"model": "convnet"})
    network, split = Network(recipe, 2), read_data(recipe).test
    before = {name: value.clone() for name, value in network.state_dict().items()}
    features = extract(network, split, recipe)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(extract(network, split.take(torch.tensor([5])), recipe), features[5:6])
    assert network.training


def test_the_probe_flag_picks_the_top_level_and_both_are_kept(wcl, tmp_path):
    wcl("train", "digits", "--epochs", 0, "--out", tmp_path)
    for probe in ("paper", "balanced"):
        wcl("evaluate", tmp_path, "--probe", probe)
        results = json.loads((tmp_path / "results.json").read_text())
        assert results["groups"] == results["probes"][probe]["groups"]
    assert results["probes"]["balanced"]["worst_group_accuracy"] > results["probes"]["paper"]["worst_group_accuracy"]


def test_the_scores_from_before_training_are_those_of_a_run_of_no_steps(wcl, tmp_path):
    results, printed = {}, {}
    for steps in (0, 1):
        wcl("train", "digits", "--epochs", steps, "--seed", 3, "--out", run := tmp_path / str(steps))
        printed[steps] = wcl("evaluate", run)
        results[steps] = json.loads((run / "results.json").read_text())
    assert results[1]["before_training"] == results[0]["probes"] != results[1]["probes"]
    assert printed[0].splitlines()[0].replace("Paper probe", "  before training") == printed[1].splitlines()[1]
    assert "before training" not in printed[0] + wcl("evaluate", run, "--no-before")


def test_a_run_that_learnt_nothing_is_told_so(wcl, tmp_path):
    wcl("train", "digits", "--max-steps", 1, "--lr", 1e-30, "--out", tmp_path)
    assert "Training did not help: the balanced probe's" in wcl("evaluate", tmp_path, "--probe", "balanced")


@pytest.mark.parametrize(
    ("average", "worst", "expected"),
    [
        (0.8, 0.4, ""),
        (0.8, 0.2, "Training did not help the worst-group accuracy: the paper probe's worst-group accuracy went from"),
        (0.6, 0.4, "Training did not help the average accuracy: the paper probe's average accuracy went from 70.0% to"),
    ],
)
def test_the_verdict_names_the_score_that_did_not_rise(average, worst, expected):
    before, after = ({"paper": {"accuracy": a, "worst_group_accuracy": w}} for a, w in ((0.7, 0.3), (average, worst)))
    text = verdict({"probe": "paper", "before_training": before, "probes": after})
    assert text.startswith(expected) and bool(text) == bool(expected)


def test_a_perfect_score_from_the_start_is_not_blamed_on_training():
    perfect = {"paper": {"accuracy": 1.0, "worst_group_accuracy": 1.0}}
    assert "cannot show a gain" in verdict({"probe": "paper", "before_training": perfect, "probes": perfect})


def test_a_run_whose_pretrained_weights_are_gone_is_still_scored(wcl, folder, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), start := tmp_path / "start.pt")
    flags = ["--data", folder, "--pretrained", "--weights", start, "--image-size", 8, "--batch-size", 4]
    wcl("train", "simclr-small", "--model", "resnet18", *flags, "--max-steps", 1, "--out", run := tmp_path / "run")
    assert "before training" in wcl("evaluate", run)
    start.unlink()
    out = wcl("evaluate", run)
    assert "average accuracy" in out and "before training" not in out
    assert "no scores from before training" in wcl.warnings[0] and "start.pt is missing" in wcl.warnings[0]
    (run / "checkpoint.pt").unlink()  # pytest keeps its folders


def test_evaluation_follows_moved_data_but_refuses_other_data(wcl, folder, tmp_path):
    run = tmp_path / "run"
    wcl("train", "simclr-small", "--data", folder, "--batch-size", 4, "--epochs", 0, "--out", run)
    moved = folder.rename(tmp_path / "moved")
    assert f"{folder} is not a folder" in wcl("evaluate", run, fails=True)
    assert "average accuracy" in wcl("evaluate", run, "--data", moved)
    (moved / "train/cat/0.png").unlink()
    assert "trained on other data" in wcl("evaluate", run, "--data", moved, fails=True)
    assert "is not a run" in wcl("evaluate", moved, fails=True)
