"""Every recipe and method through the `wcl` command."""

import json
import math
import re
from contextlib import nullcontext

import pytest
import torch
import torchvision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wcl_fast
from tests.support import python
from tests.training.support import TINY
from wcl_train.data import augment, read_data
from wcl_train.data.pipeline import Batch
from wcl_train.errors import UserError
from wcl_train.recipe import METHODS, TWO_ENCODERS, Recipe
from wcl_train.recipe_files import load_recipe, packaged_recipes
from wcl_train.support.world import World
from wcl_train.training import learner
from wcl_train.training.features import extract
from wcl_train.training.learner import Learner
from wcl_train.training.methods import compute_losses
from wcl_train.training.metrics import read_metrics
from wcl_train.training.pretrained import load_pretrained
from wcl_train.training.run_folder import RunFolder

CPU = torch.device("cpu")
# recipe: its data fixture, the number of test groups there, and what shrinks it beyond the common flags
RECIPES = {
    "celeba": ("celeba", 4, "--no-pretrained --model convnet"),
    "cifar10": ("cifar10", 2, "--image-size 8 --model resnet18"),
    "cifar100": ("cifar100", 2, "--model convnet --no-small-stem"),
    "cifar10-backgrounds": ("cifar_folders", 4, "--model convnet --no-pretrained --frozen-stages 0"),
    "demo": (None, 4, "--image-size 8"),
    "digits": (None, 4, "--image-size 8"),
    "fashion-mnist": ("fashion_mnist", 10, ""),
    "folder": ("folder", 2, "--image-size 72 --model convnet"),
    "imagenet100": ("imagenet", 3, "--no-pretrained --class-count 3 --model convnet"),
    "imagenet100-notebook": ("imagenet", 3, "--no-pretrained --class-count 3 --model convnet"),
    "shortcut-cifar10": ("cifar_folders", 4, ""),
    "shortcut-digits": (None, 4, "--image-size 8"),
    "simclr-imagenet": ("imagenet", 3, ""),
    "simclr-small": ("folder", 2, ""),
    "stl10": ("stl10", 2, "--model convnet --no-small-stem"),
    "table": ("table", 9, "--model convnet"),
    "waterbirds": ("waterbirds", 4, "--no-pretrained"),
}


def losses(run, key="loss"):
    return [record[key] for record in read_metrics(run)]


@pytest.mark.parametrize("name", packaged_recipes())
def test_every_recipe_trains_and_evaluates(name, wcl, request, tmp_path):
    fixture, groups, shrink = RECIPES[name]
    data = ["--data", request.getfixturevalue(fixture)] if fixture else []
    flags = f"--image-size 16 --batch-size 4 --max-steps 2 --log-every 1 --no-download {shrink}".split()
    wcl("train", name, *data, *flags, "--out", run := tmp_path / "run")
    assert [math.isfinite(loss) for loss in losses(run)] == [True, True]
    wcl("evaluate", run, "--probe-epochs", 2, "--probe-lr", 1e-5)  # two steps leave the features of any size
    results = json.loads((run / "results.json").read_text())
    assert len(results["groups"]) == groups
    assert results["worst_group_accuracy"] == min(group["accuracy"] for group in results["groups"].values())
    (run / "checkpoint.pt").unlink()  # pytest keeps its folders, and a ResNet's checkpoint is large


@pytest.mark.parametrize("method", METHODS)
def test_every_method_lowers_its_loss(method, wcl, tmp_path):
    wcl("train", "digits", "--method", method, "--epochs", 3, "--log-every", 9, "--out", tmp_path)
    assert losses(tmp_path)[2] < losses(tmp_path)[0]
    if method in TWO_ENCODERS:
        assert losses(tmp_path, "biased_loss")[2] < losses(tmp_path, "biased_loss")[0]


def test_each_method_passes_its_keys_to_its_loss():
    z, b = torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0))
    keys = {"temperature": 0.3, "tau_plus": 0.05, "beta": 2.0, "negative_weight": 1.2, "margin": 0.7}
    keys |= {"mining": "semi_hard", "difficulty": "distance", "bias_negatives": "mean"}
    views, softmax = z.chunk(2), {"temperature": 0.3, "tau_plus": 0.05}
    expected = {
        "simclr": [wcl_fast.nt_xent_loss(*views, temperature=0.3)],
        "dcl": [wcl_fast.debiased_loss(*views, **softmax)],
        "constant-weight": [wcl_fast.debiased_loss(*views, **softmax, negative_weight=1.2)],
        "hcl": [wcl_fast.hard_negative_loss(*views, **softmax, beta=2.0)],
        "nt-logistic": [wcl_fast.nt_logistic_loss(*views, temperature=0.3, mining="semi_hard")],
        "margin-triplet": [wcl_fast.margin_triplet_loss(*views, margin=0.7, mining="semi_hard")],
        "wcl": [
            wcl_fast.wcl_loss(*views, *b.chunk(2), **softmax, difficulty="distance"),
            wcl_fast.bias_amplifying_loss(*b.chunk(2), tau_plus=0.05, negatives="mean"),
        ],
    }
    for method, values in expected.items():
        outputs = [z, b] if method == "wcl" else [z]
        assert list(compute_losses(Recipe(method=method, **keys), outputs, None, ranks=1).values()) == values


@pytest.mark.parametrize("temperature", [0.5, 0.07])
def test_the_oracle_counts_the_other_class_on_the_anchors_background_twice(temperature):
    z = torch.randn(12, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels, attributes = [0, 0, 0, 1, 1, 2], [0, 0, 1, 0, 1, 1]
    e = (torch.nn.functional.cosine_similarity(z[:, None], z, dim=-1).double() / temperature).exp()
    expected = 0
    for i in range(12):
        negatives = [j for j in range(12) if j % 6 != i % 6]
        twice = [j for j in negatives if labels[j % 6] != labels[i % 6] and attributes[j % 6] == attributes[i % 6]]
        positive = e[i, (i + 6) % 12]
        total = (e[i, negatives + twice].sum() - 0.1 * 10 * positive) / 0.9
        expected += (1 + total.clamp(min=10 * math.exp(-1 / temperature)) / positive).log() / 12
    recipe, batch = (
        Recipe(method="oracle-weight", temperature=temperature),
        Batch(z, *torch.tensor([labels, attributes])),
    )
    loss = compute_losses(recipe, [z], batch, ranks=1)["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in (loss, expected)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["oracle-weight", "attribute-oracle"])
def test_an_oracle_needs_an_attribute(method, wcl, folder, tmp_path):
    error = wcl("train", "folder", "--data", folder, *TINY, "--method", method, "--out", tmp_path / "run", fails=True)
    assert f"the {method} method needs an attribute" in error


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [("--micro-batch 50", 1e-5), ("--amp bf16", 1e-2), ("--amp fp16 --micro-batch 50", 1e-2)],
)
def test_micro_batches_and_mixed_precision_follow_the_plain_run(flags, tolerance, wcl, tmp_path):
    for name, extra in (("plain", []), ("other", flags.split())):
        wcl("train", "digits", "--method", "dcl", "--max-steps", 8, "--log-every", 1, *extra, "--out", tmp_path / name)
    assert losses(tmp_path / "other") == pytest.approx(losses(tmp_path / "plain"), rel=tolerance)


def test_metrics_reach_json_lines_and_tensorboard(wcl, tmp_path):
    wcl("train", "digits", "--epochs", 2, "--log-every", 5, "--knn-every", 1, "--out", tmp_path)
    records = read_metrics(tmp_path)
    assert [record["step"] for record in records] == [5, 9, 10, 15, 18]
    assert [record["step"] for record in records if record.get("knn_accuracy", 0) > 0.4] == [9, 18]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses(tmp_path))


@pytest.mark.parametrize(
    "keys", [{}, {"optimizer": "lars", "micro_batch": 4}, {"method": "reversed-weight", "noise": 0.1}]
)
def test_a_step_reads_no_value_from_the_device(keys, monkeypatch):
    """Meta tensors have no values, so reading one raises. Gradient caching's check of its replay does read one."""
    monkeypatch.setattr("wcl_fast.caching.drift.Drift.excess", lambda *_: 0.0)
    recipe = Recipe(model="convnet", image_size=8, color_strength=1, grey=0.2, blur=0.5, backend="reference", **keys)
    monkeypatch.setitem(augment.CHUNK_PIXELS, "meta", 1 << 20)
    monkeypatch.setattr(learner, "autocast", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *_, **__: torch.GradScaler("cpu", enabled=False))
    images = torch.empty(8, 3, 8, 8, dtype=torch.uint8, device="meta")
    step = Learner(recipe, 2, World(images.device)).step
    result = step(Batch(augment.augment(images, recipe, cropped=False), None, None), (0.1, 0.1))
    assert [loss.device.type for loss in result.losses.values()] == ["meta", "meta"]


def test_pretrained_weights_go_in_and_the_encoder_comes_out_for_plain_torchvision(wcl, waterbirds, tmp_path):
    start = torchvision.models.resnet18().state_dict()
    torch.save(start, tmp_path / "start.pt")
    flags = ["--data", waterbirds, "--weights", tmp_path / "start.pt", "--image-size", 16, "--batch-size", 4]
    wcl("train", "waterbirds", *flags, "--method", "dcl", "--max-steps", 1, "--lr", 1e-6, "--out", tmp_path / "run")
    model = torchvision.models.resnet18(num_classes=512).eval()
    model.load_state_dict(torch.load(tmp_path / "run/encoder.pt"))
    assert 0 < (model.conv1.weight - start["conv1.weight"]).abs().max() < 1e-3

    run, digits = RunFolder(tmp_path / "run"), read_data(load_recipe("digits")).test.sample(4)
    network = run.networks(CPU)[0]["main"]
    plain = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(digits.images / 255)
    torch.testing.assert_close(extract(network, digits, load_recipe("digits")), model(plain), rtol=1e-4, atol=1e-4)

    error = wcl("train", "waterbirds", *flags, "--small-stem", "--out", tmp_path / "other", fails=True)
    assert "do not fit this resnet18, starting at conv1.weight" in error


def test_weights_from_the_hub(monkeypatch, tmp_path):
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")
    files = {("owner/model", "model.safetensors"): str(tmp_path / "model.safetensors")}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *name: files[name])
    theirs, ours = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    recipe = load_recipe("waterbirds", {"weights": "hf:owner/model"})
    safetensors.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    load_pretrained(ours, recipe)
    assert torch.equal(ours.weight, theirs.weight)
    (tmp_path / "model.safetensors").write_text("<html></html>")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load_pretrained(ours, recipe)


def test_without_the_extra_wcl_says_what_to_install():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "tqdm", "matplotlib", "PIL", "sklearn"]))
from wcl_train.__main__ import main
sys.stderr = sys.stdout
assert main(["demo"]) == 1
"""
    assert re.search(r"not installed \(\w.*\).\n.*pip install 'wcl-fast\[train\]'", python("-c", script))


def test_a_step_opens_its_nvtx_ranges(wcl, monkeypatch, tmp_path):
    names = []
    for module in ("trainer", "learner"):
        monkeypatch.setattr(f"wcl_train.training.{module}.nvtx_range", lambda name: nullcontext(names.append(name)))
    wcl("train", "digits", "--max-steps", 1, "--out", tmp_path)
    assert names == ["data", "encoders", "loss", "backward", "optimizer"]


def test_throughput_reports_a_rate(wcl):
    rate, _, rest = wcl("throughput", "digits", "--steps", 2).partition(" ")
    assert int(rate.replace(",", "")) > 0
    assert rest.startswith("images per second on cpu")


def test_a_batch_larger_than_the_data_is_named(wcl, tmp_path):
    error = wcl("train", "digits", "--batch-size", 2000, "--out", tmp_path, fails=True)
    assert "batch_size is 2000, but there are only 1258 training images" in error
