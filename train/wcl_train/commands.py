"""What each subcommand of `wcl` does."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from wcl_train.data import Data, load_data, load_whole_data
from wcl_train.data.pipeline import Pipeline
from wcl_train.data.summary import report_data
from wcl_train.demo import run_demo
from wcl_train.errors import UserError, warn
from wcl_train.evaluation import embed as embedding
from wcl_train.evaluation import scores
from wcl_train.evaluation.plots import write_weight_report
from wcl_train.evaluation.summary import describe
from wcl_train.evaluation.weights import analyse_weights
from wcl_train.experiments import find_experiment, run_experiment
from wcl_train.experiments.results import run_of
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe, with_absolute_paths
from wcl_train.support.world import World, join_world, pick_device
from wcl_train.training import health, trainer
from wcl_train.training.models import Network
from wcl_train.training.run_folder import RunFolder


def demo(out: Path, overrides: dict[str, Any]) -> None:
    recipe = load_recipe("demo", RunFolder(out).kept_keys() | overrides)
    with join_world(recipe.device) as world:
        run_demo(recipe, out, world)


def train(recipe: str, out: Path | None, overrides: dict[str, Any]) -> None:
    settings = load_recipe(recipe, overrides)
    out = out or Path("runs", f"{Path(recipe).stem}-{settings.method}-seed{settings.seed}")
    run = RunFolder(out)
    settings = load_recipe(recipe, run.kept_keys() | overrides)
    run.check(settings)  # before the images are checked, which can take minutes
    with join_world(settings.device) as world:
        data = load_data(settings, world, run.history(settings))
        if world.is_writer:
            report_data(settings, data)
        trainer.train(settings, data, out, world)
        if world.is_writer:
            labels = "" if data.labelled else " --data LABELLED_DATA"
            print(f"The encoder is in {run.encoder}. To score it: wcl evaluate {out}{labels}")


def evaluate(run: Path, probe: str, before: bool, overrides: dict[str, Any]) -> None:
    folder = RunFolder(run)
    recipe = _recipe_here(folder, overrides)
    with join_world(recipe.device) as world:
        history = folder.history(recipe, scoring=True, own_data=_is_own_data(folder, overrides))
        data = load_data(recipe, world, history)
        if world.is_writer:
            report_data(recipe, data)
            print(describe(scores.evaluate(folder, recipe, data, world.device, probe, before=before)))
            print(f"Wrote {folder.results}")


def weights(run: Path, batches: int, overrides: dict[str, Any]) -> None:
    folder = RunFolder(run)
    recipe = _recipe_here(folder, overrides)
    if recipe.method != "wcl":
        raise UserError(f"{run} was trained with {recipe.method}; only a wcl run has weights to analyse")
    if batches < 1:
        raise UserError(f"--batches must be at least 1, not {batches}")
    world = World(pick_device(recipe.device))
    data = _data_to_analyse(folder, recipe, world, overrides)
    for warning in health.last_troubles(run).values():
        warn(warning)
    write_weight_report(*analyse_weights(_networks(folder, world.device), recipe, data, batches), run)
    print(f"Wrote weights.csv, weights.png and negatives.png in {run}")


def embed(run: Path, out: Path, split: str | None, overrides: dict[str, Any]) -> None:
    folder = RunFolder(run)
    embedding.check_output(out)
    everything = "data" in overrides and "dataset" not in overrides and split is None
    recipe = _recipe_here(folder, ({"classes": ""} if everything else {}) | overrides)
    world = World(pick_device(recipe.device))
    network = _networks(folder, world.device)["main"]
    if everything:
        arrays = embedding.embed_everything(network, recipe, world)
    else:
        data = _data_to_analyse(folder, recipe, world, overrides)
        arrays = embedding.embed_split(network, recipe, data, split or ("test" if data.labelled else "train"))
    embedding.write_arrays(out, arrays)
    count, width = arrays["features"].shape
    print(f"Wrote {out}: {', '.join(arrays)} for {count:,} images, with {width} features each")


def experiment(
    name: str, recipe: str | None, seeds: int | None, settings: Path | None, out: Path | None, overrides: dict[str, Any]
) -> None:
    chosen = find_experiment(name, settings)
    seeds = chosen.seeds if seeds is None else seeds
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}")
    recipe = recipe or chosen.recipe
    if chosen.first_seed is not None:
        overrides = {"seed": chosen.first_seed} | overrides
    base = load_recipe(recipe, overrides)
    cells = chosen.cells(base)
    refusable = [key for key in overrides if key not in ("epochs", "agreement")]  # only controls set these two
    if varied := [key for key in refusable if sum(key in cell.keys(base.seed) for cell in cells) > 1]:
        raise UserError(f"the {name} experiment sets {varied[0]} itself; leave out --{varied[0].replace('_', '-')}")
    out = out or Path("runs", f"{Path(recipe).stem}-experiments")
    chosen_seeds = range(base.seed, base.seed + seeds)
    runs = (run_of(cell, base, seed, out) for seed in chosen_seeds for cell in cells)
    if earlier := next((run for run in runs if run.is_earlier_release()), None):  # runs that are compared must be alike
        base = load_recipe(recipe, earlier.kept_keys() | overrides)
        print(f"An earlier release began {earlier.path}, so all runs of this experiment stack their views as it did.")
    with join_world(base.device) as world:
        run_experiment(name, chosen, base, chosen_seeds, out, world)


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


def _recipe_here(run: RunFolder, overrides: dict[str, Any]) -> Recipe:
    """The run's recipe for this machine, which may not be the one that trained, and for the `--data` given."""
    trained = run.recipe()
    values = asdict(trained) | {"device": "auto", "workers": -1}
    overrides = with_absolute_paths(overrides, Path())
    if not _is_own_data(run, overrides):
        values["detect_split"] = True
    if trained.dataset == "folder" and Path(overrides.get("data", "")).is_file():
        values["dataset"] = "table"
    return Recipe.from_values(values | overrides)


def _is_own_data(run: RunFolder, overrides: dict[str, Any]) -> bool:
    """Whether the command is about the data that the run trained on. Only a run without labels takes any other."""
    return run.had_labels() or not overrides.keys() & {"data", "dataset"}


def _data_to_analyse(run: RunFolder, recipe: Recipe, world: World, overrides: dict[str, Any]) -> Data:
    data = load_whole_data(recipe, world, run.history(recipe, own_data=_is_own_data(run, overrides)))
    run.check_data_for_analysis(data)
    return data


def _networks(run: RunFolder, device: torch.device) -> dict[str, Network]:
    finished = run.is_finished()
    networks, step = run.networks(device)
    if not finished:
        warn(f"{run.path} is not finished; this is its checkpoint of step {step}")
    return networks
