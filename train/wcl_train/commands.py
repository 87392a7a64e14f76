"""What each subcommand of `wcl` does."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from wcl_train.data import load_data
from wcl_train.data.pipeline import Pipeline
from wcl_train.errors import UserError
from wcl_train.evaluation import scores
from wcl_train.evaluation.analysis import weight_histogram
from wcl_train.evaluation.plots import plot_weights
from wcl_train.experiments import EXPERIMENTS, run_experiment
from wcl_train.experiments.reports import weight_table
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe, with_absolute_paths
from wcl_train.support.world import join_world
from wcl_train.training import trainer
from wcl_train.training.run_folder import RunFolder


def demo(out: Path, overrides: dict[str, Any]) -> None:
    recipe, run = load_recipe("digits", overrides), RunFolder(out)
    with join_world(recipe.device) as world:
        data = load_data(recipe, world)
        trainer.train(recipe, data, out, world)
        if world.is_writer:
            print(scores.describe(scores.evaluate(run, recipe, data, world.device)))
            histogram = weight_histogram(run.networks(data, world.device)[0], recipe, data)
            print(f"\nMean weight of the negatives in each group:\n{weight_table([histogram]).markdown()}")
            plot_weights(histogram, out / "weights.png")
            print(f"Saved the weight distributions to {out / 'weights.png'}")


def train(recipe: str, out: Path | None, overrides: dict[str, Any]) -> None:
    settings = load_recipe(recipe, overrides)
    out = out or Path("runs", f"{Path(recipe).stem}-{settings.method}-seed{settings.seed}")
    RunFolder(out).check(settings)  # before the images are checked, which can take minutes
    with join_world(settings.device) as world:
        trainer.train(settings, load_data(settings, world), out, world)
        if world.is_writer:
            print(f"The encoder is in {RunFolder(out).encoder}. To score it: wcl evaluate {out}")


def evaluate(run: Path, probe: str, overrides: dict[str, Any]) -> None:
    folder = RunFolder(run)
    machine = {"device": "auto", "workers": -1}  # this may not be the machine that trained
    recipe = Recipe.from_values(asdict(folder.recipe()) | machine | with_absolute_paths(overrides, Path()))
    with join_world(recipe.device) as world:
        data = load_data(recipe, world)
        if world.is_writer:
            results = scores.evaluate(folder, recipe, data, world.device, probe)
            print(scores.describe(results))
            print(f"Wrote {folder.results}")


def experiment(name: str, recipe: str | None, seeds: int, out: Path | None, overrides: dict[str, Any]) -> None:
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}")
    recipe = recipe or EXPERIMENTS[name].recipe
    base = load_recipe(recipe, overrides)
    cells = EXPERIMENTS[name].cells(base)
    if varied := [key for key in overrides if sum(key in cell.changes for cell in cells) > 1 and key != "epochs"]:
        raise UserError(f"the {name} experiment sets {varied[0]} itself; leave out --{varied[0].replace('_', '-')}")
    out = out or Path("runs", f"{Path(recipe).stem}-experiments")
    with join_world(base.device) as world:
        run_experiment(name, base, range(base.seed, base.seed + seeds), out, world)


def throughput(recipe: str, steps: int, overrides: dict[str, Any]) -> None:
    if steps < 1:
        raise UserError(f"--steps must be at least 1, not {steps}")
    settings = load_recipe(recipe, overrides)
    with join_world(settings.device) as world:
        pipeline = Pipeline(settings, load_data(settings, world), world)
        for count in (1, steps):  # the first round warms the device up
            start = time.perf_counter()
            torch.stack([batch.views.max() for batch in pipeline.batches(0, count)]).cpu()
        world.barrier()
        rate = steps * settings.batch_size / (time.perf_counter() - start)
        if world.is_writer:
            print(f"{rate:,.0f} images per second on {world.device.type}, with {pipeline.views} view(s) of each")
