"""open_clip's drop-ins and `ContrastiveTrainer` on two ranks. `test_clip_distributed` runs this file."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.integration.clip_models import assert_took_one_step, own_outputs, pairs, tiny_model, trainer_of, weights_of
from tests.integration.peers import peer
from tests.support import assert_near
from tests.support.two_ranks import run_ranks


def open_clip_step(module, name, **options):
    """This rank's losses and gradients of the features, and the scalars' gradients summed over the ranks, as in DDP."""
    torch.manual_seed(dist.get_rank())
    leaves = [x.requires_grad_() for x in (*0.4 * torch.randn(2, 4, 6), torch.tensor(5.0), torch.tensor(-2.0))]
    image, text, scale, bias = leaves
    loss = getattr(module, name)(**{"rank": dist.get_rank(), "world_size": 2} | options)
    teacher = [*0.4 * torch.randn(2, 4, 9), torch.tensor(7.0)] if name == "DistillClipLoss" else []
    losses = torch.stack([*loss(image, text, scale, *teacher, logit_bias=bias, output_dict=True).values()])
    losses.sum().backward()
    of_scalars = torch.stack([scale.grad, bias.grad])
    dist.all_reduce(of_scalars)
    return losses, torch.cat([image.grad, text.grad]), of_scalars


def open_clip(name, **options):
    """Where open_clip's own flags give a part of the gradient, ours is that of `gather_with_grad`."""
    ours, theirs = peer("wcl_fast.integrations.open_clip"), peer("open_clip.loss")
    whole = options if name == "SigLipLoss" else options | {"gather_with_grad": True}
    found = open_clip_step(ours, name, **options)
    assert_near(found, open_clip_step(theirs, name, **whole))
    assert_near(found[:1], open_clip_step(theirs, name, **options)[:1])


def open_clip_with_a_forgotten_rank():
    open_clip("ClipLoss", rank=0, gather_with_grad=True)  # the original does not read it here
    with pytest.raises(ValueError, match="on rank 1: rank and world_size must be the process group's, 1 and 2, got 0"):
        open_clip_step(peer("wcl_fast.integrations.open_clip"), "ClipLoss", rank=0)


def on_two_ranks(*arguments, **settings):
    """Each rank takes four rows at a time."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants them, but the group exists
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    model, data, *rest = arguments
    trainer = trainer_of(model, data, Path(sys.argv[1], "runs"), *rest, ddp_backend="gloo", **sizes | settings)
    assert trainer.accelerator.num_processes == 2
    return trainer


def one_step(name, micro_batch, rows, **loading):
    """The last of the accumulated batches is short. Accelerate fills it with copies unless `even_batches` is off."""
    model, data = tiny_model(name), pairs(name, rows)
    batches = [data[start : start + 8] for start in range(0, rows, 8)]
    settings = {"gradient_accumulation_steps": len(batches), "accelerator_config": loading}
    trainer = on_two_ranks(model, data, micro_batch, **settings)
    evaluated = sum(len(batch) * own_outputs(model, batch).loss.item() for batch in batches) / rows
    assert trainer.evaluate()["eval_loss"] == pytest.approx(evaluated, 1e-5)
    trainer = on_two_ranks(model := tiny_model(name), data, micro_batch, logging_steps=1, **settings)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(assert_took_one_step(model, name, batches), 1e-4)


def saves_and_resumes(name, micro_batch):
    data, settings = pairs(name, 21), {"optim": "adamw_torch", "learning_rate": 0.01, "num_train_epochs": 2}
    settings |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    whole, resumed = (on_two_ranks(tiny_model(name), data, micro_batch, **settings) for _ in range(2))
    whole.train()
    dist.barrier()
    saved = type(whole.model).from_pretrained(Path(whole.args.output_dir, "checkpoint-6"))
    resumed.train(str(Path(whole.args.output_dir, "checkpoint-2")))
    assert not torch.allclose(weights_of(saved), weights_of(tiny_model(name)))
    assert_near([weights_of(resumed.model), weights_of(saved)], [weights_of(whole.model)] * 2, 1e-6)
    losses = [[log["eval_loss"] for log in each.state.log_history if "eval_loss" in log] for each in (whole, resumed)]
    assert len(losses[0]) == 3 and losses[0] == pytest.approx(losses[1])


def another_model_on_one_rank():
    model = tiny_model("CLIPModel")
    with pytest.raises(TypeError, match=r"model must be one of CLIPModel, .* got CLIPVision"):
        on_two_ranks(model.vision_model if dist.get_rank() else model, [])


SCENARIOS = {
    **{
        f"{name}, local_loss={local}, gather_with_grad={grad}": partial(
            open_clip, name, local_loss=local, gather_with_grad=grad
        )
        for name in ("ClipLoss", "DistillClipLoss")
        for local in (False, True)
        for grad in (False, True)
    },
    **{f"SigLipLoss, {way}": partial(open_clip, "SigLipLoss", dist_impl=way) for way in ("gather", "reduce")},
    "open_clip, a forgotten rank": open_clip_with_a_forgotten_rank,
    **{
        f"{name}, uneven ranks, micro_batch={micro}": partial(one_step, name, micro, 7, even_batches=False)
        for name in ("CLIPModel", "SiglipModel")
        for micro in (None, 3)
    },
    "a filled batch": partial(one_step, "CLIPModel", None, 13),
    "a rank with only copies": partial(one_step, "SiglipModel", 3, 11),
    "a filled batch from rank 0": partial(one_step, "CLIPModel", 3, 13, dispatch_batches=True),
    "CLIP resumes": partial(saves_and_resumes, "CLIPModel", 3),
    "SigLIP resumes": partial(saves_and_resumes, "SiglipModel", None),
    "another model on one rank": another_model_on_one_rank,
}


if __name__ == "__main__":
    for slow_import in ("open_clip", "transformers"):
        peer(f"wcl_fast.integrations.{slow_import}")
    run_ranks(SCENARIOS, sys.argv[1])
