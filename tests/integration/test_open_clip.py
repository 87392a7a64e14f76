"""The drop-ins for open_clip's losses against the originals, and the plain modules that have their names."""

import copy
import inspect
import json
import pickle
import re
import sys
from unittest import mock

import pytest
import torch
from PIL import Image

import wcl_fast
from tests.integration.peers import ONE_WORKER, assert_examples_run, assert_linear_memory, parameters_of, peer
from tests.support import ROOT, assert_near

pytestmark = ONE_WORKER

NAMES = ["ClipLoss", "SigLipLoss"]
EACH = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def theirs(monkeypatch):
    """open_clip's module of losses. What `patch` does is undone afterwards."""
    package = peer("open_clip")
    for module in (package, package.loss, package.factory):
        for name in NAMES:
            monkeypatch.setattr(module, name, getattr(package.loss, name), raising=False)
    return package.loss


@pytest.fixture
def ours(theirs):
    return peer("wcl_fast.integrations.open_clip")


@pytest.mark.parametrize("name", ["ClipLoss", "SigLipLoss"])
def test_a_plain_module_names_the_drop_in_when_it_gets_open_clips_arguments(theirs, name):
    plain, features = getattr(wcl_fast, name), torch.eye(4)
    calls = [
        lambda: plain(0.07),
        lambda: plain()(features, features, 2.0, -1.0, True),
        lambda: plain()(image_features=features, text_features=features, logit_scale=2.0, output_dict=True),
    ]
    calls += [lambda key=key: plain(**{key: 1}) for key in inspect.signature(getattr(theirs, name)).parameters]
    for call in calls:
        with pytest.raises(TypeError, match=f"from wcl_fast.integrations.open_clip import {name}$"):
            call()


@pytest.mark.parametrize(
    ("module", "function", "scalars"),
    [(wcl_fast.ClipLoss, wcl_fast.clip_loss, [2.0]), (wcl_fast.SigLipLoss, wcl_fast.siglip_loss, [2.0, -1.0])],
)
def test_a_plain_modules_options_and_per_batch_keywords_reach_the_function(module, function, scalars):
    inputs, options = (*torch.randn(2, 5, 8), *scalars), {"normalize": False, "same_id": "positive"}
    per_batch = {"mask": torch.arange(5) != 4, "ids": torch.arange(5) // 2, "candidate_weight": torch.arange(1.0, 6)}
    assert module(**options)(*inputs, **per_batch) == function(*inputs, **options, **per_batch)


@EACH
def test_a_drop_in_is_built_called_and_stored_like_the_original(ours, theirs, name):
    drop_in, original = getattr(ours, name), getattr(theirs, name)
    assert issubclass(drop_in, original) and parameters_of(drop_in.forward) == parameters_of(original.forward)
    assert parameters_of(drop_in) == parameters_of(original)
    loss = drop_in(cache_labels=True)
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert type(twin) is drop_in and vars(twin) == vars(original(cache_labels=True))


def test_the_examples_run(ours):
    assert_examples_run(ours)


@EACH
def test_memory_is_linear(ours, name, monkeypatch):
    loss = getattr(ours, name)()
    loss.backend, loss.workspace = "torch", 0
    assert_linear_memory(lambda image, text: loss(image, text, 2.0, -1.0), 2, monkeypatch)


def test_clips_bias_gets_a_zero_gradient_and_passes_on_a_nan(ours):
    criterion, features, bias = ours.ClipLoss(), torch.eye(4), torch.tensor([-3.0], requires_grad=True)
    loss = criterion(features, features, 2.0, bias)
    assert loss == criterion(features, features, 2.0) and torch.autograd.grad(loss, bias)[0] == 0
    assert criterion(features, features, 2.0, torch.tensor(torch.nan)).isnan()


@EACH
def test_a_world_size_that_is_not_running_is_an_error(ours, name):
    with pytest.raises(ValueError, match="rank and world_size must be the process group's, 0 and 1, got 0 and 4"):
        getattr(ours, name)(world_size=4)(torch.eye(4), torch.eye(4), 2.0, -1.0)


def test_patch_reaches_the_factory_and_the_tasks(ours):
    package, tasks, model = peer("open_clip"), peer("open_clip.task"), torch.nn.Identity()
    for _ in range(2):
        ours.patch()
        expected = [getattr(ours, name) for name in NAMES]
        assert [type(package.create_loss(kind)) for kind in ("clip", "siglip")] == expected
        assert [type(task.loss) for task in (tasks.CLIPTask(model), tasks.SigLIPTask(model))] == expected
        assert package.ClipLoss is ours.ClipLoss


@pytest.fixture(scope="module")
def script_arguments(tmp_path_factory):
    """For a tiny model on 24 random images with captions."""
    folder, generator = tmp_path_factory.mktemp("open_clip"), torch.Generator().manual_seed(0)
    tower = {"layers": 1, "width": 8}
    vision, text = {"image_size": 8, "patch_size": 4, "head_width": 4}, {"context_length": 8, "heads": 2}
    config = {"embed_dim": 8, "vision_cfg": tower | vision, "text_cfg": tower | text}
    (folder / "tiny.json").write_text(json.dumps(config))
    peer("open_clip").add_model_config(folder / "tiny.json")
    for row, pixels in enumerate(torch.randint(256, (24, 8, 8, 3), dtype=torch.uint8, generator=generator)):
        Image.fromarray(pixels.numpy()).save(folder / f"{row}.png")
    (folder / "pairs.csv").write_text(
        "filepath\ttitle\n" + "".join(f"{folder}/{n}.png\tphoto {n}\n" for n in range(24))
    )
    flags = "--model tiny --dataset-type csv --batch-size 8 --epochs 1 --workers 0 --precision fp32 --warmup 1"
    # With a large eps, Adam's step is in proportion to the gradient, so a wrong factor would show.
    return [*flags.split(), "--lr=0.1", "--eps=10", "--wd=0", "--device=cpu", f"--train-data={folder}/pairs.csv"]


@pytest.fixture
def script(monkeypatch):
    """open_clip's own. It imports webdataset, which a table of images never uses, and it changes the logging."""
    for name in ("braceexpand", "webdataset", "webdataset.filters", "webdataset.tariterators"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock(PipelineStage=object))
    module = peer("open_clip_train.main")
    monkeypatch.setattr(module, "setup_logging", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or it would allow TF32 in all later tests
    return module


@pytest.mark.parametrize(("function", "flags"), [("clip_loss", []), ("siglip_loss", ["--siglip"])])
def test_the_documented_launcher_trains_with_our_loss_to_the_originals_weights(
    ours, script, script_arguments, function, flags, tmp_path, monkeypatch
):
    def arguments(name, *more):
        return [*script_arguments, *flags, f"--logs={tmp_path}", f"--name={name}", *more]

    def weights(name):
        saved = torch.load(tmp_path / name / "checkpoints/epoch_1.pt", weights_only=False)["state_dict"]
        return torch.cat([x.flatten() for x in saved.values()])

    monkeypatch.setattr(ours, function, spy := mock.Mock(wraps=getattr(ours, function)))
    script.main(arguments("start", "--lr=0"))
    script.main(arguments("original"))
    assert spy.call_count == 0

    monkeypatch.setattr(sys, "argv", ["train.py", *arguments("patched")])
    (launcher,) = re.findall(r"```python\n(import sys.*?)```", (ROOT / "docs/clip.md").read_text("utf-8"), re.DOTALL)
    exec(launcher, {"__name__": "__main__"})
    assert spy.call_count == 3
    start = weights("start")
    assert (weights("original") - start).norm() > 0.01
    assert_near([weights("patched") - start], [weights("original") - start], 1e-3)
