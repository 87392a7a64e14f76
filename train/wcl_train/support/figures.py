"""What all figures share. They use no window, and draw users' names as plain text."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import colormaps, font_manager, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wcl_train.support.storage import atomic
from wcl_train.support.text import readable

SHADES = {"green": ("#00591c", "#5ecb5a"), "blue": ("#0a2a9e", "#5ab4ff")}
# No green and no blue, which would contradict a name that mentions the other.
GROUP_COLOURS = ("black", "#e69f00", "#9467bd", "#d62728", "#f7a8d8", "#999999")
# For the scripts that matplotlib's own font lacks, whichever of these are installed.
WIDER_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei", "Nirmala UI")


@contextmanager
def figure_file(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that size in inches, which is saved as a PNG file when the block ends."""
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in WIDER_FONTS if name in installed)]
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.family": fonts}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with atomic(path) as file:
            figure.savefig(file, format="png", dpi=100)


@contextmanager
def panels_file(
    path: Path, count: int, columns: int, size: tuple[float, float] = (5.0, 3.2)
) -> Iterator[tuple[Figure, list[Axes]]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    width, height = size
    with figure_file(path, width * columns, height * rows) as figure:
        yield figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(parent: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    """matplotlib would leave out a label that starts with an underscore, so the texts are set afterwards."""
    box = parent.legend(handles, ["name"] * len(labels), **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)


def wrapped(name: str, width: int) -> str:
    return textwrap.fill(readable(name), width, max_lines=3, placeholder="…")


def group_colours(names: Sequence[str]) -> list[Any]:
    """A colour for each group. Groups that are all named after their background get shades of it."""
    backgrounds = [name.rpartition(" on ")[2] for name in names]
    if all(backgrounds.count(background) <= len(SHADES.get(background, ())) for background in backgrounds):
        unused = {background: iter(shades) for background, shades in SHADES.items()}
        return [next(unused[background]) for background in backgrounds]
    if len(names) <= len(GROUP_COLOURS):
        return list(GROUP_COLOURS[: len(names)])
    return [colormaps["turbo"]((place + 0.5) / len(names)) for place in range(len(names))]
