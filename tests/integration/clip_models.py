"""Tiny CLIP and SigLIP models of transformers, their data, and what one process makes of them without our code."""

import torch

from tests.integration.peers import peer
from tests.support import assert_near

MODELS = ["CLIPModel", "SiglipModel", "Siglip2Model", "VisionTextDualEncoderModel"]
RATE = 0.05


def tiny_model(name):
    transformers = peer("transformers")
    torch.manual_seed(0)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": 20, "max_position_embeddings": 5, "pad_token_id": 0}
    text |= {"bos_token_id": 1, "eos_token_id": 19}
    vision = tower | {"patch_size": 2} | ({"num_patches": 4} if name == "Siglip2Model" else {"image_size": 4})
    kind = getattr(transformers, name)
    if name != "VisionTextDualEncoderModel":
        return kind(kind.config_class(text_config=text, vision_config=vision))
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5}
    towers = transformers.ViTConfig(**vision | plain), transformers.BertConfig(**text | plain)
    return kind(kind.config_class.from_vision_text_configs(*towers, projection_dim=8))


def pairs(name, count):
    generator = torch.Generator().manual_seed(1)

    def pair():
        tokens = torch.cat([torch.randint(2, 19, (4,), generator=generator), torch.tensor([19])])
        pixels = torch.randn(3, 4, 4, generator=generator)
        if name != "Siglip2Model":
            return {"input_ids": tokens, "pixel_values": pixels}
        patches = {"pixel_attention_mask": torch.ones(4, dtype=torch.long), "spatial_shapes": torch.tensor([2, 2])}
        return {"input_ids": tokens, "pixel_values": pixels.view(4, 12), **patches}

    return [pair() for _ in range(count)]


def trainer_of(model, data, folder, micro_batch=None, keywords=None, **settings):
    """It takes the samples in order, and steps by plain SGD."""
    defaults = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    defaults |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "save_strategy": "no"}
    defaults |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = peer("transformers").TrainingArguments(str(folder), **defaults | settings)
    kind = peer("wcl_fast.integrations.transformers").ContrastiveTrainer
    return kind(model, arguments, train_dataset=data, eval_dataset=data, micro_batch=micro_batch, **keywords or {})


def own_outputs(model, data):
    """With the model's own dense loss."""
    return model(**torch.utils.data.default_collate(data), return_loss=True)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_took_one_step(model, name, batches, tolerance=2e-4):
    """On the mean of the batches' own losses. The scale and the bias would be lost among the other weights."""
    start = tiny_model(name)
    loss = sum(own_outputs(start, batch).loss for batch in batches) / len(batches)
    gradients = torch.autograd.grad(loss, list(start.parameters()), materialize_grads=True)
    steps = [(before - after) / RATE for before, after in zip(start.parameters(), model.parameters(), strict=True)]
    for sizes in (range(1, 2), range(2, 10**6)):
        found, expected = (torch.cat([x.flatten() for x in xs if x.numel() in sizes]) for xs in (steps, gradients))
        assert_near([found], [expected], tolerance)
    return loss.item()
