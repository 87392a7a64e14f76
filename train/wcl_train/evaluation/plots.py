"""The figures. They use no window and no global state of matplotlib's."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from wcl_train.evaluation.analysis import WEIGHT_BINS, WeightHistogram
from wcl_train.support.storage import atomic

MOST_PANELS = 12
Samples = Mapping[str, Sequence[float]]  # for each name, one value a seed


def plot_weights(histogram: WeightHistogram, path: Path) -> None:
    anchors, edges = histogram.anchors[:MOST_PANELS], np.linspace(1, 2, WEIGHT_BINS + 1)
    figure, panels = _panels(len(anchors), columns=2 if len(anchors) <= 4 else 3)
    for row, (axes, anchor) in enumerate(zip(panels, anchors, strict=True)):
        for column, name in enumerate(histogram.negatives):
            counts, mean = histogram.counts[row, column].numpy(), histogram.means[row, column].item()
            if counts.any():
                density = counts * WEIGHT_BINS / counts.sum()
                axes.stairs(density, edges, color=f"C{column}", linewidth=1.5, label=f"{name}: {mean:.2f}")
                axes.axvline(mean, ymax=0.72, color=f"C{column}", linestyle="--", linewidth=1)
        axes.set(title=f"Anchor: {anchor}", xlabel="weight of the negative", ylabel="density", xlim=(1, 2))
        if histogram.counts[row].any():
            axes.set_ylim(top=1.45 * axes.get_ylim()[1])  # room for the legend
            axes.legend(title="negatives: mean weight", fontsize=8, title_fontsize=8, ncols=2, loc="upper center")
    _save(figure, path)


def plot_cosines(cosines: Mapping[str, Tensor], path: Path) -> None:
    figure, (axes,) = _panels(1, columns=1, size=(6.4, 3.8))
    for name, values in cosines.items():
        label = f"{name}: mean {values.mean():.3f}"
        axes.hist(
            values.clamp(-1, 1).numpy(), np.linspace(-1, 1, 81).tolist(), density=True, histtype="step", label=label
        )
    axes.set(xlabel="cosine similarity of a negative pair", ylabel="density", xlim=(-1, 1))
    axes.legend()
    _save(figure, path)


def plot_maps(maps: Mapping[str, np.ndarray], groups: Tensor, group_names: Sequence[str], path: Path) -> None:
    figure, panels = _panels(len(maps), columns=2, size=(4.4, 3.8))
    few = len(group_names) <= 10
    for axes, (name, points) in zip(panels, maps.items(), strict=True):
        for group, label in enumerate(group_names):
            colour = f"C{group}" if few else colormaps["turbo"](group / len(group_names))
            x, y = points[(groups == group).numpy()].T
            axes.scatter(x, y, s=5, color=colour, linewidths=0, label=label)
        axes.set(title=f"t-SNE: {name}", xticks=[], yticks=[])
    if few:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, markerscale=3)
    _save(figure, path)


def plot_scores(panels: Mapping[str, Samples], path: Path) -> None:
    """A panel for each score: a dot for each seed and a bar at the mean."""
    figure, grid = _panels(len(panels), columns=2)
    for axes, (title, samples) in zip(grid, panels.items(), strict=True):
        for row, values in enumerate(samples.values()):
            axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.45, markersize=5)
            axes.plot(np.mean(values), row, "|", color="black", markersize=16, markeredgewidth=2)
        axes.set_yticks(range(len(samples)), list(samples))
        axes.set(xlabel=f"{title}, %", ylim=(len(samples) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.3)
    figure.suptitle("A dot for each seed, a bar at the mean", fontsize=10)
    _save(figure, path)


def plot_columns(panels: Mapping[str, Mapping[str, Samples]], baseline: float, path: Path) -> None:
    """A panel for each source and a series for each method, over the augmentations. `baseline` goes in the first."""
    figure, grid = _panels(len(panels), columns=2)
    grid[0].axhline(baseline, color="grey", linestyle=":", label="Untrained")
    for axes, (title, series) in zip(grid, panels.items(), strict=True):
        for name, samples in series.items():
            spread = [float(np.std(values, ddof=1)) if len(values) > 1 else 0 for values in samples.values()]
            axes.errorbar(list(samples), [np.mean(v) for v in samples.values()], spread, fmt="o", capsize=3, label=name)
        axes.set(title=title, xlabel="colour distortion", ylabel="accuracy, %")
        axes.tick_params(axis="x", labelsize=8)
        axes.legend(fontsize=8)
    _save(figure, path)


def _panels(count: int, columns: int, size: tuple[float, float] = (5.0, 3.2)) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=100)
