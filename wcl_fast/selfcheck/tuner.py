"""`wcl_fast.tune`, and the contest of tiles that it shares with the qualification and `bench.tune`."""

import dataclasses
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from wcl_fast.selfcheck import timing
from wcl_fast.selfcheck.judge import compare
from wcl_fast.selfcheck.loss_call import LossCall
from wcl_fast.selfcheck.recording import record
from wcl_fast.selfcheck.report import Report, markdown, surroundings
from wcl_kernels import tiles
from wcl_kernels.gpu.host.candidates import candidates
from wcl_kernels.instruments import watched
from wcl_kernels.tiles import TileConfig

ROUNDS = 9  # a fixed number, so that ranks stay in step
NOISE = 0.02  # of a step's time on a GPU
CHOSEN, FAILED = "chosen", "FAILED the check"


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

    It takes the same arguments as `check`.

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
    clock = GpuClock([call for call in timed if call.first.device == device])
    trials: list[Trial] = []
    with torch.inference_mode(False), torch.enable_grad(), runtime.on_device(device):
        arch = runtime.architecture()
        for keys in sweep_keys(clock.step):
            with tiles.using(winners(trials)):
                trials += contest(clock, arch, keys, candidates(arch, keys[0]))
    if changed := winners(trials):
        tiles.adopt(tiles={**tiles.tuning.tiles, **changed})
    summary = f"Tiles changed: {len(changed)}." if trials else "This loss has no tiles to tune."
    return Tuned("\n\n".join([surroundings([device]), *map(str, clock.failures[:1]), summary]), arch, changed, trials)


def _obstacle(call: LossCall) -> str:
    if not call.first.is_cuda:
        return f"tiles are timed on a CUDA GPU, and the embeddings are on {call.first.device}"
    if call.backend != "triton":
        return f"only the triton back end has tiles, and this call takes the {call.backend} one"
    from triton import knobs

    return "TRITON_INTERPRET is set, and the interpreter's times mean nothing" if knobs.runtime.interpret else ""


def sweep_keys(step: timing.Step) -> list[tuple[str, ...]]:
    """Run a step. For each sweep that it launches, returns the table's keys with the most specific first."""
    with watched() as launches:
        step()
    return list(dict.fromkeys(launch.tile_keys for launch in launches if launch.tile_keys))


class Clock(Protocol):
    """Times a step with the tiles that are in use. There are two: the GPU's, and the timing model's in `bench.tune`."""

    def step(self) -> None:
        """Launch the step's kernels."""

    def seconds(self) -> float:
        """Of a whole step that has already run with these tiles, and so compiles nothing."""

    def least_gain(self, seconds: float) -> float:
        """The smallest saving that this clock can tell from none, in a step that takes so long."""

    def passes(self) -> bool:
        """Whether these tiles are fit to be used."""


class GpuClock:
    """With no `rounds`, nothing is timed and no tile wins, so a contest only compiles its kernels."""

    def __init__(self, calls: list[LossCall], rounds: int = ROUNDS) -> None:
        self.calls, self.rounds = calls, rounds
        self.failures: list[Report] = []

    def _largest(self, value: float) -> float:
        return max(call.largest(value) for call in self.calls)

    def step(self) -> None:
        for call in self.calls:
            call.step()

    def seconds(self) -> float:
        times = [timing.time_once(self.step, self.calls[0].first.device) for _ in range(self.rounds)]
        return self._largest(statistics.median(times or [0.0]))

    def least_gain(self, seconds: float) -> float:
        return NOISE * seconds

    def passes(self) -> bool:
        report = Report(tuple(map(compare, self.calls)))
        self.failures += [] if report.ok else [report]
        return not self._largest(not report.ok)


def contest(clock: Clock, arch: int, keys: Sequence[str], options: Iterable[TileConfig]) -> list[Trial]:
    """For the sweep with these keys, choose the fastest option that clearly beats its tile twice, and passes."""
    from triton.runtime.errors import OutOfResources, PTXASError

    key, present, sweeps = keys[0], tiles.choose(arch, list(keys)), sweep_keys(clock.step)

    def trial(tile: TileConfig) -> Trial:
        with tiles.using({key: tile}):
            try:
                if sweep_keys(clock.step) != sweeps:
                    return Trial(key, tile, None, "needs other sweeps")
            except (OutOfResources, PTXASError):
                return Trial(key, tile, None, "does not fit")
            return Trial(key, tile, clock.seconds(), "")

    def beats(one: Trial, other: Trial) -> bool:
        if one.seconds is None or other.seconds is None:
            return False
        return other.seconds - one.seconds > clock.least_gain(other.seconds)

    def outcome(tile: TileConfig) -> str:
        if not beats(trial(tile), trial(present)):
            return "not faster a second time"
        with tiles.using({key: tile}):
            return CHOSEN if clock.passes() else FAILED

    trials, outcomes = [trial(tile) for tile in dict.fromkeys([present, *options])], {present: "kept"}
    for faster in sorted((each for each in trials if beats(each, trials[0])), key=lambda each: each.seconds or 0):
        outcomes[faster.tile] = outcome(faster.tile)
        if outcomes[faster.tile] == CHOSEN:
            outcomes[present] = "replaced"
            break
    return [each._replace(outcome=outcomes.get(each.tile, each.outcome)) for each in trials]


def winners(trials: Iterable[Trial]) -> dict[str, TileConfig]:
    return {each.key: each.tile for each in trials if each.outcome == CHOSEN}
