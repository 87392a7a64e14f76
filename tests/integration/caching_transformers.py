"""Small transformers that must train under gradient caching without a false alarm.

The suite takes a few steps of some. `python -m tests.integration.caching_transformers FOLDER` takes 50 steps of each,
eager, compiled and under FSDP, which takes several minutes.
"""

import os
import sys
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from torch import nn
from transformers import BertConfig, BertModel, CLIPConfig, CLIPModel, ViTConfig, ViTModel

import wcl_fast
from tests.integration.caching_fsdp import shard
from tests.support.two_ranks import LOOPBACK, run_ranks

ROWS, MICRO_BATCH = 14, 4  # uneven, so that the compiler changes its kernels within the first step
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 8, "patch_size": 4}
TEXT = TOWER | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2}


class ClipWithScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.clip = CLIPModel(CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8))
        self.clip.logit_scale = nn.Parameter(self.clip.logit_scale.detach()[None])  # fully_shard needs a dimension

    def forward(self, **batch):
        return self.clip(**batch), self.clip.logit_scale.exp()


def images():
    return torch.randn(ROWS, 3, 8, 8)


def tokens():
    return torch.randint(3, 50, (ROWS, 6))


def two_dropout_masks(model, batch):
    def objective(first, second):
        views = first.last_hidden_state[:, 0], second.last_hidden_state[:, 0]
        return wcl_fast.nt_xent_loss(*views, gather_distributed=True)

    return wcl_fast.cached_loss(objective, [(model, batch)] * 2, micro_batch=MICRO_BATCH)


def images_against_texts(model, batch):
    def objective(out, scale):
        return wcl_fast.clip_loss(out.image_embeds, out.text_embeds, scale, gather_distributed=True)

    return wcl_fast.cached_loss(objective, [(model, batch)], micro_batch=MICRO_BATCH)


TASKS = {
    "ViT": (lambda: ViTModel(ViTConfig(**VISION, hidden_dropout_prob=0.1)), images, two_dropout_masks),
    "BERT": (lambda: BertModel(BertConfig(**TEXT)), tokens, two_dropout_masks),
    "CLIP": (ClipWithScale, lambda: {"pixel_values": images(), "input_ids": tokens()}, images_against_texts),
}


def eager(model):
    return model


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model)


def sharded(model):
    shard(*(layer for layers in model.modules() if isinstance(layers, nn.ModuleList) for layer in layers), model)
    return model


def train(task, dtype, steps, wrap=eager):
    """The loss must fall. Each rank repeats a batch of its own."""
    make_model, make_batch, loss_of = TASKS[task]
    torch.manual_seed(0)
    model = wrap(make_model().train())
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    batch, optimizer, losses = make_batch(), torch.optim.AdamW(model.parameters(), 2e-3), []
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype == torch.float16)
    for _ in range(steps):
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{task}, {dtype}, {wrap.__name__}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    runs = {str(run): partial(train, *run, steps=50) for run in product(TASKS, (torch.bfloat16, torch.float16))}
    run_ranks({name: partial(run, wrap=sharded) for name, run in runs.items()}, sys.argv[1])
    for run in runs.values():
        run()
        run(wrap=compiled)
