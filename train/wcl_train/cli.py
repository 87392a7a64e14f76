"""The arguments of the `wcl` command."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from wcl_train import commands
from wcl_train.evaluation.scores import PROBE_KEYS, PROBES
from wcl_train.evaluation.weights import BATCHES
from wcl_train.experiments import EXPERIMENTS
from wcl_train.recipe import KEYS
from wcl_train.recipe_files import packaged_recipes

# What may be set when a trained run is used: where its data is, how to read it, and how to run the encoder.
DATA_KEYS = ("data", "dataset", "classes", "download", "check_images", "black_level", "white_level")
SPLIT_KEYS = ("test_share", "val_share", "split_seed", "split_by", "detect_split")
RUN_KEYS = (*DATA_KEYS, *SPLIT_KEYS, "device", "workers", "amp", "micro_batch")
_ABOUT_KEYS = (
    "Each overrides the recipe's value. The default in brackets holds where the recipe gives none. "
    "A key marked * may change when a run resumes, if the training images stay the same."
)


def run(argv: Sequence[str] | None) -> None:
    arguments = vars(build_parser().parse_args(argv))
    overrides = {name: arguments.pop(name) for name in KEYS if name in arguments}
    arguments.pop("command")(overrides=overrides, **arguments)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wcl", description="Train and evaluate contrastive encoders.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    recipe_help = f"a TOML file, or one of {', '.join(packaged_recipes())}"

    def add(name: str, summary: str, keys: Iterable[str]) -> argparse.ArgumentParser:
        # No abbreviations: a later key must not change what an existing command means.
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=getattr(commands, name))
        _add_keys(command, keys)
        return command

    demo = add("demo", "measure the fused loss beside the dense formula, then train with it", set(KEYS) - {"method"})
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo")

    train = add("train", "train an encoder, or continue a run that was stopped", KEYS)
    train.add_argument("recipe", metavar="RECIPE", help=recipe_help)
    train.add_argument("--out", type=Path, metavar="DIR", help="default: runs/RECIPE-METHOD-seedSEED")

    evaluate = add("evaluate", "score a run with linear probes on its frozen encoder", RUN_KEYS + PROBE_KEYS)
    evaluate.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    evaluate.add_argument("--probe", choices=PROBES, default="paper", help="probe at the top level of results.json")
    before_help = "also score the encoder as it was before training, which doubles the time; default: on"
    evaluate.add_argument("--before", action=argparse.BooleanOptionalAction, default=True, help=before_help)

    weights = add("weights", "show which negatives a WCL run weighs most", RUN_KEYS)
    weights.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    weights.add_argument("--batches", type=int, default=BATCHES, metavar="N", help=f"to weigh; default: {BATCHES}")

    embed = add("embed", "save the encoder's features of the test split, or of every image in --data", RUN_KEYS)
    embed.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    embed.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="the file to write")
    split_help = "this split of the run's own data, for which --data gives its new place"
    embed.add_argument("--split", choices=("train", "val", "test"), help=split_help)

    experiment = add("experiment", "run a grid over seeds and write its table and plots", set(KEYS) - {"method"})
    titles = "; ".join(f"{name}: {each.title}" for name, each in EXPERIMENTS.items())
    experiment.add_argument("name", choices=EXPERIMENTS, metavar="NAME", help=titles)
    experiment.add_argument("--recipe", help=f"{recipe_help}; default: the experiment's own")
    seeds_help = "seeds, counted from --seed; default: 3, and for shortcut 20 from seed 1000"
    experiment.add_argument("--seeds", type=int, metavar="N", help=seeds_help)
    settings_help = "for shortcut: the file of a shortcut-search; default: the settings stored for the data set"
    experiment.add_argument("--settings", type=Path, metavar="FILE", help=settings_help)
    experiment.add_argument("--out", type=Path, metavar="DIR", help="default: runs/RECIPE-experiments")

    throughput = add("throughput", "measure the input pipeline's images per second, without a model", KEYS)
    throughput.add_argument("recipe", metavar="RECIPE", help=recipe_help)
    throughput.add_argument("--steps", type=int, default=100, metavar="N", help="batches to time; default: 100")
    return parser


def _add_keys(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("recipe keys", _ABOUT_KEYS)
    for name, key in KEYS.items():
        if name not in names:
            continue
        kind, allowed = type(key.default), key.metadata["allowed"]
        options: dict[str, Any]
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(allowed, tuple):
            options = {"choices": allowed}
        else:
            options = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        text = f"{key.metadata['doc']} [{key.default!r}]{' *' if key.metadata['free'] else ''}"
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)
