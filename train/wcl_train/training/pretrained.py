"""Trained weights from torchvision, the Hugging Face Hub or a file."""

from collections.abc import Mapping
from pathlib import Path

import torchvision
from torch import Tensor, nn

from wcl_train.errors import UserError
from wcl_train.recipe import Recipe
from wcl_train.support.storage import read_tensors


def load_pretrained(encoder: nn.Module, recipe: Recipe, classifier: tuple[str, ...] = ("fc.",)) -> None:
    """Load everything but the layers whose names start with `classifier`, which keep their fresh weights."""
    weights, own = _fetch(recipe), encoder.state_dict()
    if not isinstance(weights, Mapping):
        raise UserError(f"{recipe.weights} does not hold a state dict")
    loaded = {name: value for name, value in weights.items() if not name.startswith(classifier)}
    needed = [name for name in own if not name.startswith(classifier) and not name.endswith("num_batches_tracked")]
    wrong = [name for name in needed if name not in loaded or loaded[name].shape != own[name].shape]
    if wrong := wrong + [name for name in loaded if name not in own]:
        raise UserError(f"the weights {recipe.weights} do not fit this {recipe.model}, starting at {wrong[0]}")
    encoder.load_state_dict(own | loaded)


def _fetch(recipe: Recipe) -> Mapping[str, Tensor]:
    source = recipe.weights
    try:
        if source == "torchvision":
            return torchvision.models.get_model_weights(recipe.model).IMAGENET1K_V1.get_state_dict(weights_only=True)
        if source.startswith("hf:"):
            from huggingface_hub import hf_hub_download

            source = hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
        return _read_safetensors(source) if source.endswith(".safetensors") else read_tensors(Path(source))
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise UserError(
            f"the weights {recipe.weights} could not be fetched ({error}); "
            "--weights takes hf:OWNER/MODEL, such as hf:timm/resnet18.a1_in1k, or a file"
        ) from None


def _read_safetensors(path: str) -> Mapping[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None
