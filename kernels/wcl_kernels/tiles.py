"""Tile shapes for each architecture. They come from a table, so a first call never autotunes."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from wcl_kernels.maths import LOSSES
from wcl_kernels.problem import padded

ROW_PADDING = 256  # operands and stats are padded to this, so that no load in a loop needs a mask
RESIDENT_WIDTHS = (32, 64, 128, 256)
NARROW_WIDTH = 64  # rows up to this leave room for larger tiles, which a key that ends in "narrow" can give them


class TileConfig(NamedTuple):
    rows: int
    columns: int
    depth: int  # 0 keeps whole anchor rows on chip; otherwise the width is streamed in steps of this size
    warps: int
    stages: int


@dataclass(frozen=True, eq=False)
class Tuning:
    """Choices that are not per architecture, and overrides for tests and for the tile sweep."""

    fast_from: tuple[int, int] = (128, 1024)  # anchors below which "fast" is exact: at t ≥ 0.2, and otherwise
    triangle_from: int = 8192  # anchors; below this, a sweep is too short to repay the extra launches
    triangle_bands: int = 8  # beyond this many bands of row blocks, a pass goes back to one launch and less memory
    band: int | None = None  # row blocks per launch of a two-way sweep; None for one per multiprocessor
    row_elements: int = 2048  # of each input, in a block of the kernels that hold whole rows
    splits: int = 32  # most programs that share a row block's columns
    chain: int = 2**16  # most terms in one sum on tensor cores: they truncate, so a longer one drifts
    exact_chain: int = 2**11  # the same for the leading part of an exact product
    strip: tuple[int, int] = (8192, 4096)  # rows of a stored block of dlogits: fast, exact. The first is also its width
    tiles: Mapping[str, TileConfig] = field(default_factory=dict)  # by key, or "*" for every launch, ahead of the table


# One for the whole process. Plans are cached by it, so it is never changed but replaced, and only by what follows.
tuning = Tuning()


@contextlib.contextmanager
def tuned(**changes: Any) -> Iterator[None]:
    """Change `tuning` for the whole process while the context is open."""
    global tuning
    before, tuning = tuning, replace(tuning, **changes)
    try:
        yield
    finally:
        tuning = before


def using(changes: Mapping[str, TileConfig]) -> contextlib.AbstractContextManager[None]:
    """Take these tiles, by key, while the context is open."""
    return tuned(tiles={**tuning.tiles, **changes})


def adopt(**changes: Any) -> None:
    """Change `tuning` from now on."""
    global tuning
    tuning = replace(tuning, **changes)


def padded_rows(rows: int) -> int:
    return padded(rows, ROW_PADDING)


def padded_width(width: int) -> int:
    return next((size for size in (0, *RESIDENT_WIDTHS) if width <= size), padded(width, 64))


def keys(
    direction: str,
    term: str,
    bounded: bool,
    exact: bool,
    width: int,
    encoders: int,
    ruled: bool = False,
    laden: bool = False,
    kept: bool = False,
    targeted: bool = False,
) -> list[str]:
    """Table keys for a launch, most specific first. `direction` is "forward", "two-way" or "backward".

    A `ruled` launch, with a mask, ids or weights, needs more registers, and so has tiles of its own. A `laden` one
    needs more again, because it also loads the stats of a weight function, or sums both ways under both a mask and ids.
    So does one whose cosines are `kept`, and a `targeted` one.
    """
    size = "128" if width <= 128 else "256" if width <= 256 and not exact else "wide"
    general = f"{direction} {'exact' if exact else 'fast'} {size} {('one', 'two')[encoders - 1]}"
    general += " ruled" if ruled else ""
    regime = "bounded" if bounded else "shifted"
    specific = f"{general} {term} {regime}"
    last = "laden" if laden else "kept" if kept else "narrow" if width <= NARROW_WIDTH else ""
    finest = [f"{specific} {last}"] if last else []
    found = [*finest, specific, f"{general} {term}", f"{general} {regime}", general]
    return [f"{specific if last == 'narrow' else found[0]} targeted", *found] if targeted else found


def _can_match(key: str) -> bool:
    passes = [loss.passes[-1:] if key.startswith("backward") else loss.passes for loss in LOSSES.values()]
    names = "|".join(each.name for some in passes for each in some)
    endings = (
        rf"( ruled)?(( ({names}))?( bounded| shifted)?| ({names}) (bounded|shifted) (narrow|laden|kept))( targeted)?"
    )
    return re.fullmatch(r"\S+ \S+ \S+ \S+" + endings, key) is not None


def read_table(text: str, source: str) -> dict[str, dict[str, TileConfig]]:
    """Parse `{"sm_90": {key: [rows, columns, depth, warps, stages]}}`."""
    allowed = ((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (0, 16, 32, 64), (4, 8, 16), range(1, 9))
    try:
        table = {
            arch: {key: TileConfig(*tile) for key, tile in tiles.items()} for arch, tiles in json.loads(text).items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} is not a tile table: {error}") from error
    for arch, tiles in table.items():
        if not (arch.startswith("sm_") and arch[3:].isdigit()):
            raise ValueError(f"{source}: architectures are named like 'sm_90', got {arch!r}")
        for key, tile in tiles.items():
            words = key.split()
            if len(words) < 4 or " ".join(words[:4]) not in GENERAL_KEYS:
                raise ValueError(f"{source}: keys begin like 'forward fast 128 two', got {key!r}")
            if not _can_match(key):
                warnings.warn(f"{source}: no kernel has the key {key!r}, so its tile is never used", stacklevel=2)
            for name, value, options in zip(TileConfig._fields, tile, allowed, strict=True):
                if not isinstance(value, int) or value not in options:
                    raise ValueError(f"{source}: {name} of {key!r} must be one of {list(options)}, got {value!r}")
            if words[2] == "wide" and not tile.depth:
                raise ValueError(f"{source}: depth of {key!r} must be above 0, as wide rows are streamed")
    return table


def write_table(path: Path, table: Mapping[str, Mapping[str, TileConfig]]) -> None:
    def section(arch: str) -> str:
        lines = (f"    {json.dumps(key)}: {json.dumps(tile)}" for key, tile in sorted(table[arch].items()))
        return f'  "{arch}": {{\n' + ",\n".join(lines) + "\n  }"

    draft = path.with_suffix(".tmp")
    draft.write_text("{\n" + ",\n".join(map(section, table)) + "\n}\n")
    draft.replace(path)


GENERAL_KEYS = {
    keys(direction, "", True, exact, width, encoders, ruled)[-1]
    for direction in ("forward", "two-way", "backward")
    for exact in (False, True)
    for width in (128, 256, 512)
    for encoders in (1, 2)
    for ruled in (False, True)
}


@functools.cache
def table(arch: int) -> dict[str, TileConfig]:
    """The packaged tiles for an architecture."""
    packaged = read_table(resources.files("wcl_kernels").joinpath("tiles.json").read_text(), "tiles.json")
    # An unlisted chip gets the tiles that need the least shared memory.
    return packaged.get(f"sm_{arch}") or packaged["sm_100" if arch // 10 == 10 else "sm_86"]


@functools.cache
def users_table(arch: int) -> dict[str, TileConfig]:
    """The tiles in the file that WCL_TILES names."""
    path = os.environ.get("WCL_TILES")
    return read_table(Path(path).read_text("utf-8-sig"), f"WCL_TILES={path}").get(f"sm_{arch}", {}) if path else {}


def choose(arch: int, candidates: list[str]) -> TileConfig:
    sources = (tuning.tiles, table(arch) | users_table(arch))
    return next(source[key] for source in sources for key in (*candidates, "*") if key in source)
