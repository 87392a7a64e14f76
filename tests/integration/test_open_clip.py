"""`ClipLoss` and `SigLipLoss` are built like open_clip's, and refuse its hooks. `test_peers` compares their values."""

import inspect
import re
import sys
import types

import pytest
import torch

import wcl_fast
from tests.integration.peers import ONE_WORKER, peer
from tests.support import ROOT

pytestmark = ONE_WORKER

BOTH = pytest.mark.parametrize("name", ["ClipLoss", "SigLipLoss"])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ClipLoss", ()),
        ("ClipLoss", (True, False, True, 2, 3)),
        ("SigLipLoss", ()),
        ("SigLipLoss", (True, 2, 3, "shift", 64)),
    ],
)
def test_positional_arguments_become_the_same_attributes(name, arguments):
    ours, theirs = getattr(wcl_fast, name), getattr(peer("open_clip.loss"), name)
    expected = list(inspect.signature(theirs).parameters)
    assert list(inspect.signature(ours).parameters)[: len(expected)] == expected
    attributes = {key: value for key, value in vars(theirs(*arguments)).items() if not key.startswith("_")}
    assert attributes.items() <= vars(ours(*arguments)).items()
    assert ours(*arguments).gather_distributed == bool(arguments)


@BOTH
def test_every_method_of_open_clips_is_refused_as_an_override(name):
    ours, theirs = getattr(wcl_fast, name), getattr(peer("open_clip.loss"), name)
    hooks = {key for key, value in vars(theirs).items() if callable(value)} - {"__init__", "forward"}
    assert {"get_logits", "get_ground_truth"} <= hooks
    for hook in hooks:
        override = {hook: getattr(theirs, hook)}
        for subclass in (type("Mine", (ours,), override), type("Mine", (type("Mixin", (), override), ours), {})):
            with pytest.raises(TypeError, match=f"Mine overrides {hook}, which wcl_fast never calls.*`ids`"):
                subclass()
        with pytest.raises(TypeError, match=f"{name} is given its own {hook}"):
            setattr(ours(), hook, override[hook])


@BOTH
def test_calling_a_hook_names_the_alternative(name):
    with pytest.raises(NotImplementedError, match=r"get_logits.*keep open_clip's class"):
        getattr(wcl_fast, name)().get_logits(torch.eye(2), torch.eye(2), 1.0)
    with pytest.raises(NotImplementedError, match='same_id="positive"'):
        getattr(wcl_fast, name)().get_ground_truth("cpu", 2)


def test_the_documented_launcher_makes_open_clips_tasks_build_our_losses(monkeypatch):
    """Its training script needs packages for data that are not installed, so this stands in for the script."""
    tasks, losses, built = peer("open_clip.task"), peer("open_clip.loss"), []

    def main(arguments):
        built.extend(type(task(torch.nn.Identity()).loss) for task in (tasks.CLIPTask, tasks.SigLIPTask))

    monkeypatch.setitem(sys.modules, "open_clip_train.main", types.SimpleNamespace(main=main))
    for name in ("ClipLoss", "SigLipLoss"):
        monkeypatch.setattr(losses, name, getattr(losses, name))  # to be put back afterwards
    (launcher,) = re.findall(
        r"```python\n(import sys.*?)```", (ROOT / "docs/migration.md").read_text("utf-8"), re.DOTALL
    )
    exec(launcher, {"__name__": "__main__"})
    assert built == [wcl_fast.ClipLoss, wcl_fast.SigLipLoss]


def test_a_subclass_may_extend_forward():
    class Halved(wcl_fast.ClipLoss):
        def forward(self, image, text, scale):
            return super().forward(image, text, scale) / 2

    assert Halved()(torch.eye(4), torch.eye(4), 2.0) == wcl_fast.clip_loss(torch.eye(4), torch.eye(4), 2.0) / 2


@pytest.mark.parametrize(
    ("module", "function", "scalars"),
    [(wcl_fast.ClipLoss, wcl_fast.clip_loss, [2.0]), (wcl_fast.SigLipLoss, wcl_fast.siglip_loss, [2.0, -1.0])],
)
def test_options_and_per_batch_keywords_reach_the_function(module, function, scalars):
    inputs, options = (*torch.randn(2, 5, 8), *scalars), {"normalize": False, "same_id": "positive"}
    per_batch = {"mask": torch.arange(5) != 4, "ids": torch.arange(5) // 2, "candidate_weight": torch.arange(1.0, 6)}
    assert module(**options)(*inputs, **per_batch) == function(*inputs, **options, **per_batch)


def test_clips_bias_gets_a_zero_gradient_and_passes_on_a_nan():
    criterion, features, bias = wcl_fast.ClipLoss(), torch.eye(4), torch.tensor([-3.0], requires_grad=True)
    loss = criterion(features, features, 2.0, bias)
    assert loss == criterion(features, features, 2.0) and torch.autograd.grad(loss, bias)[0] == 0
    assert criterion(features, features, 2.0, torch.tensor(torch.nan)).isnan()
    with pytest.raises(ValueError, match="logit_bias must be a number or a tensor with one element"):
        criterion(features, features, 2.0, torch.arange(4.0))  # which would not cancel


@BOTH
def test_bad_options_are_refused(name):
    module = getattr(wcl_fast, name)
    with pytest.raises(ValueError, match="use_horovod must be False"):
        module(use_horovod=True)
    with pytest.raises(ValueError, match="same_id must be one of"):
        module(same_id="share")
    with pytest.raises(ValueError, match="world_size=2 needs gather_distributed=True"):
        module(world_size=2, gather_distributed=False)
    criterion = module()
    criterion.world_size = 2
    with pytest.raises(ValueError, match="world_size=2 needs gather_distributed=True"):
        criterion(torch.eye(4), torch.eye(4), 2.0)
