"""Choose the tiles without a GPU: `python -m bench.tune`.

On sm_90 in "fast", it ranks the candidates that pass the audit by their estimated time. On every target, a launch that
breaks a rule of the audit then moves down its list of candidates until it passes. Rank under the newest Triton, and
run it with --no-ranking under the others. Timing the candidates is `bench.qualify`'s job.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from bench import audit
from bench.estimate import Step
from bench.offline.host import counted_launches
from bench.offline.model.step import ARCH, Parts
from wcl_kernels import tiles
from wcl_kernels.gpu.host.candidates import candidates, likeliest
from wcl_kernels.gpu.host.tiling import Tiling
from wcl_kernels.maths import Pass
from wcl_kernels.problem import Sweep
from wcl_kernels.tiles import TileConfig

LEAST_GAIN = 0.1  # of a sweep's time; the model cannot tell a smaller gap from none
TABLE = Path(tiles.__file__).with_name("tiles.json")


@contextmanager
def recording_keys() -> Iterator[dict[str, list[str]]]:
    """Maps the name of each sweep that is launched to its table keys."""
    found: dict[str, list[str]] = {}
    kernel_name = Tiling.kernel_name

    def record(tiling: Tiling, direction: str, sweep_pass: Pass, sweep: Sweep) -> str:
        name = kernel_name(tiling, direction, sweep_pass, sweep)
        if keys := tiling.tile_keys(direction, sweep_pass, sweep):
            found[name] = keys
        return name

    with tiles.tuned(), mock.patch.object(Tiling, "kernel_name", record):  # a new tuning has no plans yet
        yield found


@contextmanager
def _using(table: Mapping[str, TileConfig]) -> Iterator[dict[str, list[str]]]:
    with mock.patch.object(tiles, "table", return_value=table), recording_keys() as keys:
        yield keys


def _estimate(table: Mapping[str, TileConfig], scenario: audit.Scenario) -> Parts:
    """Of the scenario at a large batch. Unless it takes the triangle, it sweeps as one of several ranks does."""
    t, learnt = audit.TEMPERATURES[scenario.temperature], scenario.temperature == "learnt"
    with _using(table), tiles.tuned(triangle_from=0 if scenario.batch == "large" else 2**30):
        workspace = 0 if scenario.batch == "large" else None
        return Step(scenario.case, scenario.width, t, learnt, workspace=workspace).estimate()


def _users_of_keys(
    table: Mapping[str, TileConfig], scenarios: Sequence[audit.Scenario]
) -> dict[str, list[audit.Scenario]]:
    """For the most specific key of each sweep, the scenarios that launch it."""
    users = defaultdict(list)
    for scenario in scenarios:
        with counted_launches(ARCH), _using(table) as keys:
            audit.run(scenario)
        for specific, *_ in keys.values():
            users[specific].append(scenario)
    return users


def _first_of(source: Mapping[str, TileConfig], keys: list[str]) -> TileConfig:
    return next(source[key] for key in keys if key in source)


def _passes(table: Mapping[str, TileConfig], key: str, scenarios: Sequence[audit.Scenario]) -> bool:
    for scenario in scenarios:
        with _using(table) as keys:
            launches = audit.launches_of(scenario, ARCH)
        if any(audit.faults(each, "fast") for each in launches if keys.get(each.name, [None])[0] == key):
            return False
    return True


def choose(present: TileConfig, times: Mapping[TileConfig, float], sweep_time: float) -> list[TileConfig]:
    """The tiles that are worth a change, the fastest first. `times` are of whole steps, and `sweep_time` a part."""
    return sorted(
        (tile for tile in times if times[present] - times[tile] >= LEAST_GAIN * sweep_time), key=times.__getitem__
    )


def _best_tile(table: dict[str, TileConfig], key: str, users: Sequence[audit.Scenario]) -> TileConfig | None:
    """The fastest candidate that passes the audit, if that is clearly faster than the present tile."""
    workloads = list({user.case: user for user in users if user.batch in ("small", "large")}.values())
    if not workloads:
        return None
    with _using(table) as keys:
        audit.launches_of(workloads[0], ARCH)
    name, present = next((name, _first_of(table, each)) for name, each in keys.items() if each[0] == key)
    options = [tile for tile in likeliest(ARCH, key) if _passes(table | {key: tile}, key, workloads)]
    times = {
        tile: statistics.mean(sum(_estimate(table | {key: tile}, each).values()) for each in workloads)
        for tile in (present, *options)
    }
    sweep_time = statistics.mean(_estimate(table, each)[name] for each in workloads)
    shown = ", ".join(f"{tuple(tile)} {time - times[present] + sweep_time:.2f}" for tile, time in times.items())
    print(f"{key}, estimated in ms, the present tile first: {shown}", flush=True)
    return next((tile for tile in choose(present, times, sweep_time) if _passes(table | {key: tile}, key, users)), None)


def rank(start: Mapping[str, TileConfig], scenarios: Sequence[audit.Scenario]) -> dict[str, TileConfig]:
    table = dict(start)
    for key, users in _users_of_keys(table, scenarios).items():
        if tile := _best_tile(table, key, users):
            print(f"{key} takes {tuple(tile)}", flush=True)
            table[key] = tile
    return table


def fit(arch: int, start: Mapping[str, TileConfig], scenarios: Sequence[audit.Scenario]) -> dict[str, TileConfig]:
    """A class of launches that `start` lacks takes its tile from the first of them; the rest get exceptions."""
    table = {key: candidates(arch, key)[0] for key in tiles.GENERAL_KEYS} | dict(start)
    settled = set(start)
    for scenario in scenarios:
        while True:
            with _using(table) as keys:
                launches = audit.launches_of(scenario, arch)
            # Several kernels can share a name and a tile, such as the backward sweeps of two towers.
            failing = {
                each.name: each for each in launches if each.name in keys and audit.faults(each, scenario.precision)
            }
            if not failing:
                settled |= {each[-1] for each in keys.values()}
                break
            changes = {}
            for name, launch in failing.items():
                found = audit.faults(launch, scenario.precision)
                specific, *_, general = keys[name]
                options, current = candidates(arch, general), _first_of(table, keys[name])
                smaller = [tile for tile in options if tile.rows * tile.columns < current.rows * current.columns]
                later = options[options.index(current) + 1 :] if current in options else smaller
                if audit.fits(launch):  # fewer stages free shared memory, but no registers
                    later = [tile for tile in later if tile[:4] != current[:4]]
                if not later:
                    raise SystemExit(f"no candidate for {specific!r} passes on sm_{arch}: {found}")
                changes[specific if general in settled else general] = later[0]
                print(f"sm_{arch} {specific}: {audit.tile_of(launch)} {found[0][:60]}", flush=True)
            table |= changes
    return table


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    audit.add_axes(parser)
    parser.add_argument("--fresh", action="store_true", help="start from the first candidates, not from the table")
    parser.add_argument("--no-ranking", action="store_true", help="change only the tiles that fail the audit")
    args = parser.parse_args(argv)
    scenarios = audit.scenarios_of(args)
    for arch in args.arch:
        table = {} if args.fresh else tiles.read_table(TABLE.read_text(), TABLE.name).get(f"sm_{arch}", {})
        table = fit(arch, table, scenarios) if args.fresh else table
        if arch == ARCH and not args.no_ranking:
            table = rank(table, [scenario for scenario in scenarios if scenario.precision == "fast"])
        table = fit(arch, table, scenarios)
        tiles.write_table(TABLE, tiles.read_table(TABLE.read_text(), TABLE.name) | {f"sm_{arch}": table})


if __name__ == "__main__":
    main()
