"""The report on WCL's weights: a table and two pictures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wcl_train.evaluation.weights import BINS, MOST_ANCHOR_GROUPS, Example, WeightHistogram, weight_table
from wcl_train.support.figures import figure_file, group_colours, legend, panels_file, wrapped


def write_weight_report(histogram: WeightHistogram, examples: Sequence[Example], folder: Path) -> None:
    """Print the mean weights, and write weights.csv, weights.png and negatives.png."""
    table = weight_table([histogram])
    table.write_csv(folder / "weights.csv")
    plot_weights(histogram, folder / "weights.png")
    plot_examples(examples, folder / "negatives.png")
    print(f"\nWCL's mean weight, from 1 to 2, of a negative (columns) for an anchor (rows):\n\n{table.plain()}\n")


def plot_weights(histogram: WeightHistogram, path: Path) -> None:
    anchors, edges = histogram.anchors[:MOST_ANCHOR_GROUPS], np.linspace(1, 2, BINS + 1)
    colours = group_colours(histogram.negatives)
    with panels_file(path, len(anchors), columns=2 if len(anchors) <= 4 else 3) as (figure, panels):
        for row, (axes, anchor) in enumerate(zip(panels, anchors, strict=True)):
            curves, labels = [], []
            for column, (name, colour) in enumerate(zip(histogram.negatives, colours, strict=True)):
                counts, mean = histogram.counts[row, column].numpy(), histogram.means[row, column].item()
                if counts.any():
                    curves.append(axes.stairs(counts * BINS / counts.sum(), edges, color=colour, linewidth=1.5))
                    labels.append(f"{wrapped(name, 26)}: {mean:.2f}")
                    axes.axvline(mean, ymax=0.66, color=colour, linestyle="--", linewidth=1)
            axes.set(title=f"Anchor: {wrapped(anchor, 40)}", xlim=(1, 2))
            axes.set(xlabel="weight of the negative", ylabel="density")
            if curves:
                axes.set_ylim(top=1.55 * axes.get_ylim()[1])  # room for the legend
                style = {"fontsize": 7.5, "title_fontsize": 8, "ncols": 2, "loc": "upper center"}
                legend(axes, curves, labels, title="negatives: mean weight", **style)
        if len(anchors) < len(histogram.anchors):
            figure.suptitle(f"The first {len(anchors)} of {len(histogram.anchors)} groups; weights.csv has them all")


def plot_examples(examples: Sequence[Example], path: Path) -> None:
    """A row for each anchor, then its heaviest negatives, then its lightest. Lengths are in inches."""
    blocks = {
        "Anchor": [[example.anchor] for example in examples],
        "Heaviest negatives": [example.heaviest for example in examples],
        "Lightest negatives": [example.lightest for example in examples],
    }
    side, column_width, row_height, gap = 1.1, 1.3, 1.7, 0.3
    width = sum(column_width * len(rows[0]) + gap for rows in blocks.values()) - gap
    height = row_height * len(examples)
    with figure_file(path, width + 0.2, height + 0.7) as figure:
        axes, start = figure.add_subplot(), (column_width - side) / 2
        for title, rows in blocks.items():
            axes.text(start, -0.08, title, fontsize=10, fontweight="bold")
            for row, views in enumerate(rows):
                for column, view in enumerate(views):
                    left, top = start + column * column_width, row * row_height
                    axes.imshow(view.image.permute(1, 2, 0).numpy(), extent=(left, left + side, top + side, top))
                    weight = "" if view.weight is None else f"weight {view.weight:.2f}\n"
                    caption = weight + wrapped(view.group, 20)
                    axes.text(left + side / 2, top + side + 0.04, caption, ha="center", va="top", fontsize=7.5)
            start += column_width * len(rows[0]) + gap
        axes.set(xlim=(0, width), ylim=(height, -0.3))
        axes.set_title("Augmented training images, as the encoders saw them", fontsize=9)
        axes.set_axis_off()
