"""timm's encoders, and frozen stages."""

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.training.support import TINY
from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.world import World
from wcl_train.training import learner
from wcl_train.training.models import Network


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet"])
def test_a_timm_encoder_trains_and_loads_in_plain_timm(name, wcl, folder, tmp_path):
    run, size = tmp_path / "run", {"img_size": 32} if "vit" in name else {}
    wcl("train", "folder", "--data", folder, *TINY, "--model", f"timm:{name}", "--image-size", 32, "--out", run)
    model = timm.create_model(name, num_classes=0, **size).eval()
    model.load_state_dict(torch.load(run / "encoder.pt"))

    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
    (tmp_path / "new").mkdir()
    Image.fromarray(pixels.numpy()).save(tmp_path / "new/image.png")
    wcl("embed", run, "--data", tmp_path / "new", "--out", tmp_path / "features.npz")
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = model(((pixels / 255 - mean) / std).permute(2, 0, 1)[None]).detach()
    assert np.load(tmp_path / "features.npz")["features"] == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "timm:resnet17"}, "timm has no model 'resnet17'"),
        ({"model": "timm:resnet18.no_such_tag"}, "could not be built"),
        ({"model": "timm:test_convnext", "image_size": 4}, "could not be built for 4 px"),
        ({"model": "timm:pit_ti_224", "image_size": 32, "pretrained": True, "frozen_stages": 1}, "none can be frozen"),
        ({"model": "timm:test_resnet", "pretrained": True, "frozen_stages": 6}, "is 6, but timm:test_resnet has 5"),
    ],
)
def test_an_encoder_that_cannot_be_had_is_named(keys, message):
    with pytest.raises(UserError, match=message):
        Network(Recipe(**keys), 2)


def test_timm_fetches_its_own_pretrained_weights():
    """From the Hugging Face Hub, as for a user."""
    recipe = Recipe(model="timm:resnet18.a1_in1k", pretrained=True, image_size=32, feature_dim=7)
    ours = Network(recipe, 2, pretrained=True).encoder
    theirs = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert torch.equal(ours.layer4[1].conv2.weight, theirs["layer4.1.conv2.weight"])
    assert ours.fc.out_features == 7


@pytest.mark.parametrize("model", ["resnet18", "timm:test_resnet"])
def test_frozen_stages_keep_their_weights_and_statistics(model, wcl, folder, tmp_path):
    start = timm.create_model(model.removeprefix("timm:")).state_dict()
    save_file(start, tmp_path / "start.safetensors")
    flags = ["--model", model, "--pretrained", "--weights", tmp_path / "start.safetensors", "--frozen-stages", 3]
    # The kNN monitor switches the network's mode between the two epochs.
    flags += ["--method", "simclr", "--optimizer", "sgd", "--batch-size", 8, "--epochs", 2, "--knn-every", 1]
    wcl("train", "folder", "--data", folder, *TINY, *flags, "--out", tmp_path / "run")
    end = torch.load(tmp_path / "run/encoder.pt")
    assert {name.split(".")[0] for name in end if not torch.equal(end[name], start[name])} == {"layer3", "layer4"}
    (tmp_path / "run/checkpoint.pt").unlink()  # pytest keeps its folders, and a ResNet's checkpoint is large


def test_synchronised_batch_norm_keeps_timms_activations_and_the_frozen_stages():
    recipe = Recipe(model="timm:test_efficientnet", image_size=32, pretrained=True, frozen_stages=1)
    network, images = Network(recipe, 2), torch.randint(256, (2, 3, 32, 32))
    expected = network.eval()(images)
    converted = learner._synchronised(network, recipe, World(torch.device("cuda"), size=2))
    norms = [module for module in converted.encoder.modules() if isinstance(module, torch.nn.SyncBatchNorm)]
    assert [norm.training for norm in norms[:2]] == [False, True]
    assert torch.equal(converted.eval()(images), expected)
