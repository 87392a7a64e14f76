"""Choose the tiles without a GPU: `python -m bench.tune`.

On sm_90 in "fast", it ranks the candidates that pass the audit by their estimated time. On every target, a launch that
breaks a rule of the audit then moves down its list of candidates until it passes. Rank under the newest Triton, and
run it with --no-ranking under the others. Timing the candidates is `bench.qualify`'s job.
"""

import argparse
import functools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import audit
from bench.estimate import Step
from bench.offline.compiler import Launch
from bench.offline.host import counted_launches
from bench.offline.model.step import ARCH, Parts
from wcl_fast.selfcheck import tuner
from wcl_kernels import tiles
from wcl_kernels.gpu.host.candidates import candidates, likeliest
from wcl_kernels.instruments import watched
from wcl_kernels.tiles import TileConfig

LEAST_GAIN = 0.1  # of a sweep's time; the model cannot tell a smaller gap from none
TABLE = Path(tiles.__file__).with_name("tiles.json")

Keys = tuple[str, ...]  # of a sweep in the table, the most specific first


def _sweeps(scenario: audit.Scenario, arch: int) -> list[tuple[Keys, Launch]]:
    with watched() as planned:
        compiled = audit.launches_of(scenario, arch)
    return [(each.tile_keys, launch) for each, launch in zip(planned, compiled, strict=True) if each.tile_keys]


def _passes_audit(key: str, scenarios: Sequence[audit.Scenario]) -> bool:
    sweeps = (launch for each in scenarios for keys, launch in _sweeps(each, ARCH) if keys[0] == key)
    return not any(audit.faults(launch, "fast") for launch in sweeps)


def _estimate(scenario: audit.Scenario) -> Parts:
    """Of the scenario at a large batch. Unless it takes the triangle, it sweeps as one of several ranks does."""
    t, learnt = audit.TEMPERATURES[scenario.temperature], scenario.temperature == "learnt"
    with tiles.tuned(triangle_from=0 if scenario.batch == "large" else 2**30):
        workspace = 0 if scenario.batch == "large" else None
        return Step(scenario.case, scenario.width, t, learnt, workspace=workspace).estimate()


class ModelClock:
    """The timing model's, for one sweep. It times the `workloads`, and audits all `users` of the sweep."""

    def __init__(self, key: str, workloads: Sequence[audit.Scenario], users: Sequence[audit.Scenario]) -> None:
        self.key, self.workloads, self.users = key, workloads, users
        name = next(launch.name for keys, launch in _sweeps(workloads[0], ARCH) if keys[0] == key)
        self.sweep_seconds = statistics.mean(_estimate(each)[name] for each in workloads) / 1e3

    def step(self) -> None:
        audit.launches_of(self.workloads[0], ARCH)

    def seconds(self) -> float:
        return statistics.mean(sum(_estimate(each).values()) for each in self.workloads) / 1e3

    def least_gain(self, seconds: float) -> float:
        return LEAST_GAIN * self.sweep_seconds

    def passes(self) -> bool:
        return _passes_audit(self.key, self.users)


def _contest(keys: Keys, users: Sequence[audit.Scenario]) -> list[tuner.Trial]:
    """Among the likeliest tiles. The model has no time for one that breaks a rule of the audit."""
    key, workloads = keys[0], list({user.case: user for user in users if user.batch in ("small", "large")}.values())

    def is_sound(tile: TileConfig) -> bool:
        with tiles.using({key: tile}):
            return _passes_audit(key, workloads)

    if not workloads:
        return []
    return tuner.contest(ModelClock(key, workloads, users), ARCH, keys, filter(is_sound, likeliest(ARCH, key)))


def rank(start: Mapping[str, TileConfig], scenarios: Sequence[audit.Scenario]) -> dict[str, TileConfig]:
    table, users = dict(start), defaultdict(list)
    for scenario in scenarios:
        with counted_launches(ARCH), tiles.using(table):
            for keys in tuner.sweep_keys(functools.partial(audit.run, scenario)):
                users[keys].append(scenario)
    for keys in users:
        with tiles.using(table):
            trials = _contest(keys, users[keys])
        if trials:
            print(tuner.Tuned("These times are estimates.\n", ARCH, trials=trials), flush=True)
        table |= tuner.winners(trials)
    return table


def fit(arch: int, start: Mapping[str, TileConfig], scenarios: Sequence[audit.Scenario]) -> dict[str, TileConfig]:
    """A class of launches that `start` lacks takes its tile from the first of them; the rest get exceptions."""
    table = {key: candidates(arch, key)[0] for key in tiles.GENERAL_KEYS} | dict(start)
    settled = set(start)
    for scenario in scenarios:
        while True:
            with tiles.using(table):
                sweeps = _sweeps(scenario, arch)
            # Several kernels can share their keys and a tile, such as the backward sweeps of two towers.
            failing = {keys: launch for keys, launch in sweeps if audit.faults(launch, scenario.precision)}
            if not failing:
                settled |= {keys[-1] for keys, _ in sweeps}
                break
            changes = {}
            for keys, launch in failing.items():
                found = audit.faults(launch, scenario.precision)
                specific, *_, general = keys
                options, current = candidates(arch, general), next(table[key] for key in keys if key in table)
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
