"""The training loop."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from wcl_fast.profiling import nvtx_range
from wcl_train.data import Data
from wcl_train.data.pipeline import Pipeline
from wcl_train.errors import Stopped, UserError, warn
from wcl_train.recipe import Recipe
from wcl_train.support.signals import deferred_signals
from wcl_train.support.world import World
from wcl_train.training import health
from wcl_train.training.features import knn_accuracy, monitor_data
from wcl_train.training.learner import Learner
from wcl_train.training.methods import check_method
from wcl_train.training.metrics import open_metrics
from wcl_train.training.optim import learning_rates
from wcl_train.training.run_folder import RunFolder


def train(recipe: Recipe, data: Data, out: Path, world: World) -> None:
    """Train into the folder `out`, continuing from its checkpoint if it has one."""
    run, pipeline = RunFolder(out), Pipeline(recipe, data, world)
    per_epoch = pipeline.steps_per_epoch
    total = recipe.epochs * per_epoch
    total = min(total, recipe.max_steps or total)
    monitored = monitor_data(data) if recipe.knn_every and data.labelled else None
    check_method(recipe, data, world)

    with ExitStack() as stack:
        if world.is_writer:
            stack.enter_context(run.claim(recipe, data))
        world.barrier()
        if not run.manifest.exists():
            raise UserError(f"rank {world.rank} cannot see {out}; all nodes must share that folder")
        finished = run.is_finished()
        state = run.load() if run.checkpoint.exists() and not finished else None
        world.barrier()  # every rank has read the folder before rank 0 writes to it
        if finished:
            _say(world, f"{out} is already finished")
            return
        start = state["step"] if state else 0
        if state:
            _say(world, f"Resuming {out} from step {start} of {total}")
        learner = Learner(recipe, len(data.class_names), world, state)
        del state

        log = stack.enter_context(open_metrics(out, start)) if world.is_writer else None
        bar = stack.enter_context(
            tqdm(desc=out.name, total=total, initial=start, unit="step", mininterval=0.5, disable=not world.is_writer)
        )
        batches = pipeline.batches(start, total)
        pending: list[dict[str, Tensor]] = []
        saved_at = window_start = time.monotonic()
        waited = 0.0
        warned: set[str] = set()
        received = stack.enter_context(deferred_signals())
        step = start

        for step in range(start + 1, total + 1):
            asked_at = time.monotonic()
            with nvtx_range("data"):
                batch = next(batches)
            waited += time.monotonic() - asked_at
            rates = learning_rates(recipe, step - 1, per_epoch)
            result = learner.step(batch, rates)
            pending.append(result.losses)
            bar.update()

            stopping = world.largest(received.signal) and step < total
            knn_due = monitored and not stopping and (step % (recipe.knn_every * per_epoch) == 0 or step == total)
            if step % recipe.log_every and step < total and not knn_due and not stopping:
                continue

            # Only from here on does the host wait for the device.
            losses = world.mean(torch.stack([torch.stack(list(each.values())) for each in pending])).cpu()
            if not losses.isfinite().all():
                first = step - len(pending) + 1 + int(losses.isfinite().all(1).byte().argmin())
                raise _diverged(f"the loss is not finite at step {first}", run)
            measured = health.measure(recipe, result.outputs, batch, world)
            if log:
                seconds = time.monotonic() - window_start
                values = dict(zip(pending[0], losses.mean(0).tolist(), strict=True))
                if monitored and knn_due:
                    accuracy = knn_accuracy(learner.networks["main"], monitored, recipe, lambda: received.signal)
                    values |= {} if accuracy is None else {"knn_accuracy": accuracy}
                bar.set_postfix(values, refresh=False)
                speed = {
                    "images_per_second": len(pending) * recipe.batch_size / seconds,
                    "data_share": waited / seconds,
                }
                log(step, {"epoch": step / per_epoch, "lr": rates[0], **values, **measured, **speed})
                for trouble, warning in health.troubles({"step": step, **measured}).items():
                    if trouble not in warned:
                        warn(warning)
                        warned.add(trouble)
                if step < total and not stopping and time.monotonic() - saved_at >= recipe.checkpoint_seconds:
                    _save(run, learner, step)
                    saved_at = time.monotonic()
            pending, window_start, waited = [], time.monotonic(), 0.0
            if stopping:
                break

        if world.is_writer:
            _save(run, learner, step)
            if step == total:
                run.export(learner.networks["main"])
        # No rank may end before the checkpoint is written, or torchrun would end the others.
        if signal := world.largest(received.signal):
            raise Stopped(signal, f"stopped after step {step} of {total}, which is saved. The same command continues.")


def _save(run: RunFolder, learner: Learner, step: int) -> None:
    if not learner.is_finite():
        raise _diverged(f"the weights are not finite after step {step}", run)
    run.save(step, learner.state())


def _diverged(what: str, run: RunFolder) -> UserError:
    kept = f"The last good checkpoint is {run.checkpoint}" if run.checkpoint.exists() else "No checkpoint was written"
    return UserError(f"{what}. {kept}. A lower --lr or --biased-lr, or --amp off, may help, in a new --out")


def _say(world: World, message: str) -> None:
    if world.is_writer:
        print(message, flush=True)
