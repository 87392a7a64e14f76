"""The experiments' figures."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from wcl_train.support.figures import group_colours, legend, panels_file, wrapped

Samples = Mapping[str, Sequence[float]]  # for each name, one value a seed
MOST_IN_LEGEND = 10


def plot_scores(panels: Mapping[str, Samples], path: Path, *, paired: bool = False) -> None:
    """A panel for each score: a dot for each seed and a bar at the mean. `paired` scores are differences."""
    with panels_file(path, len(panels), columns=2, size=(5.4, 3.0)) as (figure, grid):
        for axes, (title, samples) in zip(grid, panels.items(), strict=True):
            for row, values in enumerate(samples.values()):
                axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.45, markersize=5)
                error = _spread(values) / math.sqrt(len(values)) if paired else None
                axes.errorbar(np.mean(values), row, xerr=error, fmt="|", color="black", markersize=14, mew=2)
            if paired:
                axes.axvline(0, color="grey", linewidth=1)
            axes.set_yticks(range(len(samples)), list(samples))
            axes.set(xlabel=f"{title}, {'points' if paired else '%'}", ylim=(len(samples) - 0.5, -0.5))
            axes.grid(axis="x", alpha=0.3)
        figure.suptitle("A dot for each seed, a bar at the mean" + paired * ", and ± one standard error", fontsize=10)


def plot_columns(panels: Mapping[str, Mapping[str, Samples]], baseline: float, path: Path) -> None:
    """A panel for each source and a series for each method, over the augmentations. `baseline` goes in the first."""
    with panels_file(path, len(panels), columns=2) as (_, grid):
        grid[0].axhline(baseline, color="grey", linestyle=":", label="Untrained")
        for axes, (title, series) in zip(grid, panels.items(), strict=True):
            for name, samples in series.items():
                means, spreads = [np.mean(v) for v in samples.values()], [_spread(v) for v in samples.values()]
                axes.errorbar(list(samples), means, spreads, fmt="o", capsize=3, label=name)
            axes.set(title=title, xlabel="colour distortion", ylabel="accuracy, %")
            axes.tick_params(axis="x", labelsize=8)
            axes.legend(fontsize=8)


def plot_cosines(panels: Mapping[str, Mapping[str, Tensor]], path: Path) -> None:
    """A panel for each way to take the cosines, and a curve for each method."""
    edges = np.linspace(-1, 1, 81).tolist()
    with panels_file(path, len(panels), columns=2, size=(5.4, 3.6)) as (_, grid):
        for axes, (title, cosines) in zip(grid, panels.items(), strict=True):
            for name, values in cosines.items():
                label = f"{name}: mean {values.mean():.3f}"
                axes.hist(values.clamp(-1, 1).numpy(), edges, density=True, histtype="step", label=label)
            axes.set(title=title, xlabel="cosine similarity of a negative pair", ylabel="density", xlim=(-1, 1))
            axes.legend(fontsize=8)


def plot_maps(maps: Mapping[str, np.ndarray], groups: Tensor, group_names: Sequence[str], path: Path) -> None:
    with panels_file(path, len(maps), columns=2, size=(4.4, 3.8)) as (figure, panels):
        for axes, (name, points) in zip(panels, maps.items(), strict=True):
            for group, colour in enumerate(group_colours(group_names)):
                x, y = points[(groups == group).numpy()].T
                axes.scatter(x, y, s=5, color=colour, linewidths=0)
            axes.set(title=f"t-SNE: {name}", xticks=[], yticks=[])
        if len(group_names) <= MOST_IN_LEGEND:
            labels = [wrapped(name, 20) for name in group_names]
            legend(figure, list(panels[0].collections), labels, loc="outside lower center", ncols=4, markerscale=3)


def _spread(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
