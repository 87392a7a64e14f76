"""`wcl_fast.tune`, and the trial of a tile that it shares with the qualification."""

import contextlib
import dataclasses
import math
import os
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wcl_fast.selfcheck import timing
from wcl_fast.selfcheck.calls import LossCall
from wcl_fast.selfcheck.comparing import compare
from wcl_fast.selfcheck.recording import record
from wcl_fast.selfcheck.report import Report, markdown, surroundings
from wcl_kernels import tiles
from wcl_kernels.gpu.host.candidates import candidates
from wcl_kernels.gpu.host.launch import Launch, watched
from wcl_kernels.tiles import TileConfig

ROUNDS = 9  # a fixed number, so that ranks stay in step
WORTHWHILE = 0.98  # a candidate must beat the present tile by more than timing noise


class Trial(NamedTuple):
    key: str
    tile: TileConfig
    seconds: float | None  # of a whole step; None if it could not run
    outcome: str


@dataclasses.dataclass(frozen=True, repr=False)
class Tuned:
    """What `tune` tried, and the tiles that it changed."""

    summary: str
    arch: int | None = None  # None if nothing could be timed
    tiles: Mapping[str, TileConfig] = dataclasses.field(default_factory=dict)
    trials: Sequence[Trial] = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a table for WCL_TILES, with all that this process has tuned. A file keeps its other entries."""
        if self.arch is None:
            raise RuntimeError(f"there is no table to save. {self.summary}")
        file, arch = Path(path), f"sm_{self.arch}"
        table = tiles.read_table(file.read_text("utf-8-sig"), str(file)) if file.exists() else {}
        in_use = {**tiles.users_table(self.arch), **tiles.tuning.tiles}
        tiles.write_table(file, table | {arch: table.get(arch, {}) | in_use})

    def __repr__(self) -> str:
        rows = [
            [each.key, list(each.tile), "" if each.seconds is None else f"{each.seconds * 1e3:.3f}", each.outcome]
            for each in self.trials
        ]
        return f"{markdown(['Sweep', 'Tile', 'Step, ms', 'Outcome'], rows)}\n\n{self.summary}" if rows else self.summary


def tune(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tuned:
    """Time the candidate tiles for `loss(*args, **kwargs)` on this GPU, and use the fastest from now on.

    A tile is taken only if it is clearly faster twice, and the call passes `check` with it. Each candidate is compiled
    first, so this can take minutes. Without kernels on a GPU, it warns and changes nothing.

    Args:
        loss, *args, **kwargs: As for `check`.

    Returns:
        A report to print. Its `tiles` are those that changed, and `save(path)` writes a table for WCL_TILES.

    Example:
        >>> z1, z2 = torch.randn(2, 256, 128, requires_grad=True)
        >>> wcl_fast.tune(wcl_fast.nt_xent_loss, z1, z2)
        Nothing was tuned: tiles are timed on a CUDA GPU, and the embeddings are on cpu.
    """
    calls = record(loss, args, kwargs).calls
    timed = [call for call in calls if not _obstacle(call)]
    if not timed:
        warnings.warn(summary := f"Nothing was tuned: {_obstacle(calls[0])}.", stacklevel=2)
        return Tuned(summary)
    from wcl_kernels.gpu.host import runtime

    device = timed[0].first.device
    with torch.inference_mode(False), torch.enable_grad(), runtime.on_device(device):
        contest = _Contest([call for call in timed if call.first.device == device], runtime.architecture())
        for keys in sweep_keys(contest.step):
            contest.settle(keys)
    if contest.winners:
        tiles.tuning = dataclasses.replace(tiles.tuning, tiles={**tiles.tuning.tiles, **contest.winners})
    summary = f"Tiles changed: {len(contest.winners)}." if contest.trials else "This loss has no tiles to tune."
    summary = "\n\n".join([surroundings([device]), *map(str, contest.failures[:1]), summary])
    return Tuned(summary, contest.arch, contest.winners, contest.trials)


def _obstacle(call: LossCall) -> str:
    if not call.first.is_cuda:
        return f"tiles are timed on a CUDA GPU, and the embeddings are on {call.first.device}"
    if call.backend != "triton":
        return f"only the triton back end has tiles, and this call takes the {call.backend} one"
    from triton import knobs

    return "TRITON_INTERPRET is set, and the interpreter's times mean nothing" if knobs.runtime.interpret else ""


def sweep_keys(step: timing.Step) -> list[tuple[str, ...]]:
    """Run a step. For each sweep that it launches, returns the table's keys with the most specific first."""
    launches: list[Launch] = []
    with watched(launches):
        step()
    return list(dict.fromkeys(launch.tile_keys for launch in launches if launch.tile_keys))


def using(changes: Mapping[str, TileConfig]) -> contextlib.AbstractContextManager[None]:
    return tiles.tuned(tiles={**tiles.tuning.tiles, **changes})


def median_seconds(step: timing.Step, device: torch.device, rounds: int = ROUNDS) -> float:
    """Of a step that has already run with these tiles, and so compiles nothing."""
    return statistics.median(timing.time_once(step, device) for _ in range(rounds))


def is_worthwhile(seconds: float, present_seconds: float) -> bool:
    return seconds < WORTHWHILE * present_seconds


class _Contest:
    """Settles one sweep after another, each with the winners so far."""

    def __init__(self, calls: list[LossCall], arch: int) -> None:
        self.calls, self.arch = calls, arch
        self.winners: dict[str, TileConfig] = {}
        self.trials: list[Trial] = []
        self.failures: list[Report] = []

    def step(self) -> None:
        for call in self.calls:
            call.step()

    def _largest(self, value: float) -> float:
        return max(call.largest(value) for call in self.calls)

    def _time(self, key: str, tile: TileConfig, sweeps: list[tuple[str, ...]]) -> Trial:
        from triton.runtime.errors import OutOfResources, PTXASError

        with using(self.winners | {key: tile}):
            try:
                if sweep_keys(self.step) != sweeps:
                    return Trial(key, tile, None, "needs other sweeps")
            except (OutOfResources, PTXASError):
                return Trial(key, tile, None, "does not fit")
            return Trial(key, tile, self._largest(median_seconds(self.step, self.calls[0].first.device)), "")

    def _passes(self, key: str, tile: TileConfig) -> bool:
        with using(self.winners | {key: tile}):
            report = Report(tuple(map(compare, self.calls)))
        self.failures += [] if report.ok else [report]
        return not self._largest(not report.ok)

    def settle(self, keys: Sequence[str]) -> None:
        key = keys[0]
        with using(self.winners):
            present, sweeps = tiles.choose(self.arch, list(keys)), sweep_keys(self.step)
        trials = {tile: self._time(key, tile, sweeps) for tile in dict.fromkeys([present, *candidates(self.arch, key)])}

        def beats_present(times: Mapping[TileConfig, Trial], tile: TileConfig) -> bool:
            return is_worthwhile(times[tile].seconds or math.inf, times[present].seconds or 0.0)

        outcomes = {present: "kept"}
        for tile in sorted(
            (each for each in trials if beats_present(trials, each)), key=lambda each: trials[each].seconds or 0
        ):
            if not beats_present({each: self._time(key, each, sweeps) for each in (tile, present)}, tile):
                outcomes[tile] = "not faster a second time"
            elif not self._passes(key, tile):
                outcomes[tile] = "FAILED the check"
            else:
                self.winners[key] = tile
                outcomes |= {tile: "chosen", present: "replaced"}
                break
        self.trials += [each._replace(outcome=outcomes.get(tile, each.outcome)) for tile, each in trials.items()]
