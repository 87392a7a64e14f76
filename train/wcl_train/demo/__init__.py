"""`wcl demo`: what the fused loss saves, and then a short training run with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import wcl_fast
from wcl_fast._call.backends import resolve_backend
from wcl_fast.selfcheck import baselines, timing
from wcl_fast.selfcheck.cases import CASES, moved
from wcl_fast.selfcheck.judge import LOSS
from wcl_train.data import Data, load_data
from wcl_train.data.pipeline import Pipeline
from wcl_train.data.summary import report_data
from wcl_train.demo.plots import Cost, Costs, plot_costs, plot_samples
from wcl_train.errors import UserError
from wcl_train.evaluation import scores
from wcl_train.evaluation.plots import write_weight_report
from wcl_train.evaluation.summary import verdict
from wcl_train.evaluation.weights import BATCH_SIZE, analyse_weights
from wcl_train.recipe import Recipe
from wcl_train.support.tables import Entry, Table
from wcl_train.support.world import World
from wcl_train.training.methods import check_method
from wcl_train.training.models import Network, starting_network
from wcl_train.training.run_folder import RunFolder
from wcl_train.training.trainer import train

WIDTH, CHECKED_BATCH = 128, 256
TIMED_SECONDS = 0.5  # passes are repeated for this long
# At the largest, the dense formula holds 0.75 GiB on a CPU and 12 GiB on a GPU.
BATCHES = {"cpu": (512, 1024, 2048, 4096), "cuda": (1024, 2048, 4096, 8192, 16384)}
BACKENDS = {"triton": "fused Triton kernels", "torch": "PyTorch, a tile at a time", "reference": "dense, for checking"}
PICTURES = {
    "loss.png": "time and memory as B grows",
    "samples.png": "the images of each group",
    "weights.png": "the distributions of WCL's weights",
    "negatives.png": "anchors beside their heaviest and lightest negatives",
}
DIGITS = (
    "The task is to tell the handwritten digits 0-4 from 5-9. In 95% of the training images the background,\n"
    "green or blue, gives the answer away. In the test images it does not."
)
VARIANTS = {
    "similarity": "the library's default.\nIt favours negatives that the biased encoder finds unlike the anchor",
    "distance": "not the library's default.\nIt favours negatives that the biased encoder finds like the anchor",
}
MEANING = """\
"Views matched" is what the loss trains: how often a test image's view is nearest to its other view, in one batch.
The rest are test accuracies of a linear classifier on the encoder's features. Its worst group is poor when it leans
on the bias, and the balanced classifier is told the groups. These vary by several points with --seed, so one run
ranks no methods: `wcl experiment shortcut` compares them over seeds."""


def run_demo(recipe: Recipe, out: Path, world: World) -> None:
    run = RunFolder(out)
    run.check(recipe)
    data = load_data(recipe, world, run.history(recipe, scoring=True))
    check_method(recipe, data, world)
    if not data.labelled:
        raise UserError(f"the demo needs labels to score its run, and {recipe.data} has none; use wcl train")
    costs: Costs = {}
    if world.is_writer:
        report_data(recipe, data)
        costs = _show_loss(recipe, world.device)
        print(f"\n2. Training with it, on {len(data.train):,} images\n", flush=True)
        if recipe.dataset == "digits":
            print(DIGITS, end="\n\n", flush=True)
        print(f"WCL runs in its {recipe.difficulty} variant, which is {VARIANTS[recipe.difficulty]}.\n", flush=True)
    train(recipe, data, out, world)
    if not world.is_writer:
        return
    networks, _ = run.networks(world.device)
    _show_scores(run, networks["main"], recipe, data, world.device)
    write_weight_report(*analyse_weights(networks, recipe, data), out)
    plot_samples(data, recipe, out / "samples.png")
    if costs:
        plot_costs(costs, f"WCL, forward and backward, on {_device_name(world.device)}", out / "loss.png")
    print("3. Pictures\n")
    for name, content in PICTURES.items():
        if costs or name != "loss.png":
            print(f"{out / name}: {content}")


def _show_loss(recipe: Recipe, device: torch.device) -> Costs:
    options: dict[str, Any] = {"backend": recipe.backend, "precision": recipe.precision}
    fused, backend = partial(wcl_fast.wcl_loss, **options), resolve_backend(recipe.backend, device, False)
    print(f"1. The loss: wcl_fast.wcl_loss, on B pairs of {WIDTH}-wide float32 embeddings\n")
    print(f"Back end: {backend} ({BACKENDS[backend]}), precision {recipe.precision}, on {_device_name(device)}")
    report = wcl_fast.check(fused, **_embeddings(CHECKED_BATCH, device))
    if not report.ok:
        raise UserError(f"wcl_loss is wrong on this device, so nothing is trained.\n\n{report}")
    errors = {each.quantity: each.error for each in report.calls[0].comparisons}
    gradient = max(error for quantity, error in errors.items() if quantity.startswith("gradient"))
    figures = f"{errors[LOSS]:.1e} in the loss, {gradient:.1e} in its gradient"
    print(f"Relative error against float64 at B = {CHECKED_BATCH}: {figures}", flush=True)
    if backend == "triton" and device.type != "cuda":
        print("Time and memory are not measured: without a GPU, Triton only simulates its kernels.")
        return {}

    losses: dict[str, Callable[..., Tensor]] = {"wcl_loss": fused, "dense formula": baselines.wcl_loss}
    costs = {name: {n: _cost(loss, n, device) for n in BATCHES[device.type]} for name, loss in losses.items()}
    print(f"\nForward and backward, beside the dense formula in plain PyTorch:\n\n{_cost_table(costs).plain()}")
    return costs


def _embeddings(batch: int, device: torch.device) -> dict[str, Tensor]:
    return moved(CASES["wcl"].make(batch, WIDTH), device)


def _cost(loss: Callable[..., Tensor], batch: int, device: torch.device) -> Cost | None:
    """Of a forward and backward pass, beyond its inputs. None if the GPU runs out of memory."""
    inputs = _embeddings(batch, device)
    trained = [x for x in inputs.values() if x.requires_grad]
    try:
        cost = timing.cost(lambda: torch.autograd.grad(loss(**inputs), trained), device, TIMED_SECONDS)
    except torch.OutOfMemoryError:
        return None
    return Cost(1000 * cost.seconds, (cost.peak_bytes or 0) / timing.MIB)


def _cost_table(costs: Costs) -> Table:
    header = ["B", *(f"{name}, {unit}" for unit in ("ms", "peak MiB") for name in costs)]
    rows: list[list[Entry]] = []
    for batch in next(iter(costs.values())):
        row = [by_batch[batch] for by_batch in costs.values()]
        times = [f"{cost.milliseconds:,.{2 if cost.milliseconds < 10 else 0}f}" if cost else None for cost in row]
        peaks = [f"{cost.mebibytes:,.1f}" if cost else "out of memory" for cost in row]
        rows.append([f"{batch:,}", *times, *peaks])
    return Table(header, rows)


def _show_scores(run: RunFolder, trained: Network, recipe: Recipe, data: Data, device: torch.device) -> None:
    def row(name: str, network: Network, probes: dict[str, Any]) -> list[Entry]:
        accuracies = [probes[probe][key] for probe in scores.PROBES for key in ("accuracy", "worst_group_accuracy")]
        shares = (_views_matched(network, recipe, data, device), *accuracies)
        return [name, *(None if share is None else f"{share:.1%}" for share in shares)]

    results = scores.evaluate(run, recipe, data, device, before=True)
    rows = [row(f"WCL, {results['step']:,} steps", trained, results["probes"])]
    if before := results["before_training"]:
        start = starting_network(recipe, "main", len(data.class_names), device).eval()
        rows.insert(0, row("Pretrained start" if recipe.pretrained else "Untrained", start, before))
    header = ["Encoder", "Views matched", "Average", "Worst group", "Average, balanced", "Worst group, balanced"]
    print("\n" + "\n\n".join(filter(None, [Table(header, rows).plain(), verdict(results), MEANING])))


@torch.no_grad()
def _views_matched(network: Network, recipe: Recipe, data: Data, device: torch.device) -> float:
    """The top-1 contrastive accuracy on one augmented batch of test images."""
    size = min(recipe.batch_size, BATCH_SIZE, len(data.test))
    held_out = replace(data, train=data.test, unlabelled=None)
    (batch,) = Pipeline(replace(recipe, batch_size=size), held_out, World(device)).batches(0, 1)
    ranks = wcl_fast.positive_rank(*network(batch.views).chunk(2), views=True)
    return (ranks == 0).float().mean().item()


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"the CPU with {threads} thread{'s' * (threads > 1)}"
