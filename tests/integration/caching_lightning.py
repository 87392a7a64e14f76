"""A Lightning task that takes the same steps with and without gradient caching."""

import lightning
import torch
from torch import nn

import wcl_fast
from tests.integration.caching_models import ScaleOutside, in_chunks, make_views


class Task(lightning.LightningModule):
    """`style` is "uncached", "cached_loss" or "cached_backward"."""

    def __init__(self, style, *, automatic=True, spare_layer=False):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.automatic_optimization, self.towers = style, automatic, ScaleOutside().float()
        self.spare = nn.Linear(1, 1) if spare_layer else None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def objective(self, image, text):
        return wcl_fast.clip_loss(image, text, self.towers.log_scale.exp(), gather_distributed=True)

    def training_step(self, batch, index):
        passes = list(zip((self.towers.image, self.towers.embed_text), batch, strict=True))
        if self.style == "uncached":
            loss = self.objective(*(in_chunks(encoder, inputs) for encoder, inputs in passes))
        else:
            loss = getattr(wcl_fast, self.style)(self.objective, passes, micro_batch=4)
        if self.automatic_optimization:
            return loss
        if self.style != "cached_backward":
            self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        return None


def movement(task, rows=slice(None), **options):
    """How far four batches of 11 rows, or these rows of them, move each parameter."""
    before = {name: parameter.detach().clone() for name, parameter in task.named_parameters()}
    images, texts = (view.float().split(11) for view in make_views(44))
    batches = [(image[rows], text[rows]) for image, text in zip(images, texts, strict=True)]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, use_distributed_sampler=False, **quiet, **options)
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
    moved = {name: parameter.detach() - before[name] for name, parameter in task.named_parameters()}
    assert moved["towers.log_scale"].abs() > 1e-3
    return moved
