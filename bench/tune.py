"""Fit the tile table to the compiler's evidence: `python -m bench.tune`. It needs no GPU.

Each launch that breaks a rule of the audit moves down its list of candidates until it passes. Run it
under every supported Triton after changing a kernel. Timing the candidates is `bench.qualify`'s job.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from bench import audit
from bench.cases import CASES
from bench.offline.compiler import CHIPS
from wcl_kernels import tiles
from wcl_kernels.maths import Pass
from wcl_kernels.problem import Sweep
from wcl_kernels.shapes import Shapes
from wcl_kernels.tiles import Tile

TABLE = Path(tiles.__file__).with_name("tiles.json")
_STREAMED = "128x128x64/8/3 128x64x64/8/3 64x64x64/8/3 64x64x32/4/3 64x32x32/4/3"
_STREAMED_EXACT = "128x64x64/8/3 128x64x32/8/3 64x64x32/8/3 64x32x32/4/3"

# Rows x columns [x depth] / warps / stages, the likeliest to be fastest first. Tall tiles reread fewer
# candidates, and wide ones spread a trip's fixed cost over more pairs. A two-way sweep wants
# several rows in each thread, so that its column sums take fewer shuffles.
# sm_90 and sm_100 multiply straight from shared memory. The others keep the anchors in registers.
_FROM_SHARED = {
    "forward fast 128": "128x128/8/2 256x64/16/3 256x64/8/3 128x64/8/3 128x32/4/3 128x32/8/3",
    "two-way fast 128": "256x64/8/2 128x64/4/2 128x64/8/3 128x32/8/3",
    "backward fast 128": "128x128/8/2 128x64/8/3 64x64/4/2 128x32/8/3 128x16/8/3",
    "fast 256 one": "128x64/8/3 128x64/8/2 128x32/8/3 128x16/8/3",
    "fast 256 two": "128x32/8/3 128x32/8/2 128x16/8/3",
    "forward fast wide one": "128x256x64/8/4 128x128x64/8/4 128x128x64/4/3",
    "fast wide": "128x128x64/8/4",
    "exact 128 one": "128x64/8/2 128x32/8/2 128x16/8/2",
    "exact 128 two": "128x32/8/2 128x16/8/2",
}
_IN_TENSOR_MEMORY = {  # sm_100 reads whole tiles back into registers, and has 512 columns for the accumulators
    "fast 128": "128x64/8/3 128x32/8/3",
    "fast 256": "128x32/8/2",
    "fast wide one": "128x128x64/8/4 128x64x64/8/4",
    "fast wide two": "128x64x64/8/4",
    "forward exact 128": "128x32/8/2",
}
_FROM_REGISTERS = {
    "backward fast 128": "128x64/8/2 128x32/8/2 64x32/4/2 128x16/8/2",
    "fast 128": "128x64/8/2 128x32/8/2 64x32/8/2",
    "exact 128 one": "64x32/4/2",
}


def _parse(text: str) -> Tile:
    shape, warps, stages = text.split("/")
    rows, columns, *depth = map(int, shape.split("x"))
    return Tile(rows, columns, depth[0] if depth else 0, int(warps), int(stages))


def candidates(arch: int, key: str) -> list[Tile]:
    """The tiles to try for a table key, in order. Streaming the width always fits, so it comes last."""
    words = set(key.split()[:4])
    lists = {9: _FROM_SHARED, 10: _IN_TENSOR_MEMORY}.get(arch // 10, _FROM_REGISTERS)
    streamed = _STREAMED_EXACT if "exact" in words else _STREAMED
    if arch // 10 == 10 and "exact" not in words:
        streamed = "128x64x64/8/3 128x32x64/8/3 128x16x64/8/3"
    first = next((text for pattern, text in lists.items() if set(pattern.split()) <= words), "")
    return [_parse(text) for text in f"{first} {streamed}".split()]


@contextmanager
def recording_keys() -> Iterator[dict[str, list[str]]]:
    """Maps the name of each sweep that is launched to its table keys."""
    found: dict[str, list[str]] = {}
    kernel_name = Shapes.kernel_name

    def record(shapes: Shapes, direction: str, sweep_pass: Pass, sweep: Sweep) -> str:
        name = kernel_name(shapes, direction, sweep_pass, sweep)
        found[name] = shapes.tile_keys(direction, sweep_pass, sweep)
        return name

    with tiles.tuned(), mock.patch.object(Shapes, "kernel_name", record):  # a new tuning has no plans yet
        yield found


def write_table(path: Path, table: Mapping[str, Mapping[str, Tile]]) -> None:
    def section(arch: str) -> str:
        lines = (f"    {json.dumps(key)}: {json.dumps(tile)}" for key, tile in sorted(table[arch].items()))
        return f'  "{arch}": {{\n' + ",\n".join(lines) + "\n  }"

    draft = path.with_suffix(".tmp")
    draft.write_text("{\n" + ",\n".join(map(section, table)) + "\n}\n")
    draft.replace(path)


def fit(arch: int, start: Mapping[str, Tile], scenarios: Sequence[audit.Scenario]) -> dict[str, Tile]:
    """A class of launches that `start` lacks takes its tile from the first of them; the rest get exceptions."""
    table = {key: candidates(arch, key)[0] for key in tiles.GENERAL_KEYS} | dict(start)
    settled = set(start)
    for scenario in scenarios:
        while True:
            with mock.patch.object(tiles, "table", return_value=table), recording_keys() as keys:
                launches = audit.launches_of(scenario, arch, counts=False)
            # Several kernels can share a name and a tile, such as the backward sweeps of two towers.
            failing = {k.name: k for _, k in launches if k.shape and audit.faults(k, scenario.precision)}
            if not failing:
                settled |= {each[-1] for each in keys.values()}
                break
            changes = {}
            for name, kernel in failing.items():
                found = audit.faults(kernel, scenario.precision)
                specific, *_, general = keys[name]
                options, current = candidates(arch, general), next(table[key] for key in keys[name] if key in table)
                smaller = [tile for tile in options if tile.rows * tile.columns < current.rows * current.columns]
                later = options[options.index(current) + 1 :] if current in options else smaller
                if kernel.fits:  # fewer stages free shared memory, but no registers
                    later = [tile for tile in later if tile[:4] != current[:4]]
                if not later:
                    raise SystemExit(f"no candidate for {specific!r} passes on sm_{arch}: {found}")
                changes[specific if general in settled else general] = later[0]
                print(f"sm_{arch} {specific}: {kernel.shape} {found[0][:60]}", flush=True)
            table |= changes
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("--arch", nargs="+", type=int, choices=list(CHIPS), default=list(CHIPS))
    parser.add_argument("--precision", nargs="+", choices=("fast", "exact"), default=("fast", "exact"))
    parser.add_argument("--fresh", action="store_true", help="start from the first candidates, not from the table")
    args = parser.parse_args()
    product = itertools.product(CASES, audit.WIDTHS, args.precision, audit.TEMPERATURES, audit.BATCHES)
    scenarios = [audit.Scenario(*each) for each in product]
    for arch in args.arch:
        start = {} if args.fresh else tiles.read_table(TABLE.read_text(), TABLE.name).get(f"sm_{arch}", {})
        fitted = fit(arch, start, scenarios)
        write_table(TABLE, tiles.read_table(TABLE.read_text(), TABLE.name) | {f"sm_{arch}": fitted})


if __name__ == "__main__":
    main()
