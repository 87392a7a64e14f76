"""Which accesses are ordered, and which of the others conflict.

Every warp of a launch is an actor with a vector clock. Barriers join the clocks of a block, and
release/acquire pairs carry them between blocks. So a race is found whatever order the runner happened
to use. The tensor cores of a block, which read shared memory on their own time, are one more actor.
"""

from collections.abc import Iterable

import numpy as np

from tests.ptx_runner.formats import Array
from tests.ptx_runner.report import Reporter

# A stamp has the number of an access in its high half, and the actor in its low half. Zero is "never".
_ACTOR = 2**32 - 1
_ALWAYS = 2**63 - 1


class Clocks:
    def __init__(self, blocks: int, warps: int, reporter: Reporter) -> None:
        self.reporter, self.tensor_cores = reporter, warps
        self._per_block, self._sites = warps + 1, [0]
        self._known = np.zeros((warps + 1, blocks * (warps + 1)), np.int64)  # [own actor, any actor]: a stamp
        self._released: dict[int, Array] = {}  # by address

    @property
    def _now(self) -> int:
        return (len(self._sites) << 32) - 1

    def begin_block(self, number: int) -> None:
        self._first, self._began, self._acquired = number * self._per_block, self._now, False
        self._fenced: dict[int, Array] = {}  # by warp: its clock at its last fence
        self._observed: dict[int, Array] = {}  # by warp: what its next fence will acquire
        self._known[:] = 0
        self._follow_program_order()

    def _follow_program_order(self) -> None:
        warps = np.arange(self.tensor_cores)
        self._known[warps, self._first + warps] = _ALWAYS

    def barrier(self) -> None:
        if self._acquired:
            self._known[:], self._acquired = self._known.max(0), False
        self._known[:, self._first : self._first + self._per_block] = self._now
        self._follow_program_order()

    def fence(self, warps: Iterable[int]) -> None:
        for warp in warps:
            if warp in self._observed:
                self._acquire(warp, self._observed.pop(warp))
            self._fenced[warp] = np.minimum(self._known[warp], self._now)

    def _acquire(self, warp: int, clock: Array) -> None:
        np.maximum(self._known[warp], clock, out=self._known[warp])
        self._acquired = True

    def observe(self, addresses: Array, warps: Array, acquire: bool) -> None:
        """The reading half of an atomic."""
        pairs = zip(warps.tolist(), map(self._released.get, addresses.tolist()), strict=True)
        for (warp, _), clock in {(warp, id(clock)): clock for warp, clock in pairs if clock is not None}.items():
            if acquire:
                self._acquire(warp, clock)
            else:
                self._observed[warp] = np.maximum(self._observed.get(warp, 0), clock)

    def publish(self, addresses: Array, warps: Array, release: bool) -> None:
        """The writing half of an atomic."""
        joined: dict[tuple[int, int], tuple[Array | None, Array]] = {}  # keeps `old` alive, as its id is in the key
        for address, warp in zip(addresses.tolist(), warps.tolist(), strict=True):
            if release or warp in self._fenced:
                old = self._released.get(address)
                if (warp, id(old)) not in joined:
                    clock = np.minimum(self._known[warp], self._now) if release else self._fenced[warp]
                    joined[warp, id(old)] = old, clock if old is None else np.maximum(old, clock)
                self._released[address] = joined[warp, id(old)][1]

    def stamp(self, warps: Array) -> Array:
        self._sites.append(self.reporter.site)
        return warps + (((len(self._sites) - 1) << 32) + self._first)

    def unordered(self, stamps: Array, warps: Array) -> Array:
        """Whether each stamped access may still be to come, for all that the matching warp knows."""
        return self._known.take(warps * self._known.shape[1] + (stamps & _ACTOR)) < stamps

    def foreign(self, stamps: Array) -> Array:
        return stamps <= self._began

    def site(self, stamp: int) -> int:
        return self._sites[stamp >> 32]

    def name(self, warp: int) -> str:
        return "wgmma" if warp == self.tensor_cores else f"warp {warp}"

    def author(self, stamp: int) -> str:
        block, warp = divmod(stamp & _ACTOR, self._per_block)
        return self.name(warp) + (f" of block number {block}" if stamp <= self._began else "")


class _History:
    """For each cell, the last access of one kind, and another that was not ordered before it."""

    def __init__(self, verb: str, cells: int, clocks: Clocks) -> None:
        self.verb, self.clocks, self.used = verb, clocks, False
        self.last, self.other = np.zeros(cells, np.int64), np.zeros(cells, np.int64)

    def record(self, cells: Array, warps: Array) -> None:
        self.used = True
        before, stamps = self.last.take(cells), self.clocks.stamp(warps)
        self._keep(cells, before, warps, self.clocks.unordered(before, warps))
        self.last[cells] = stamps
        self._keep(cells, stamps, warps, self.last.take(cells) != stamps)

    def _keep(self, cells: Array, stamps: Array, warps: Array, chosen: Array) -> None:
        if chosen.any():
            held = self.other.take(cells)
            chosen &= ~(self.clocks.foreign(held) & self.clocks.unordered(held, warps))  # no barrier will settle these
            self.other[cells[chosen]] = stamps[chosen]


class Shadow:
    """The accesses to one allocation. `cells` and `warps` are flat arrays of the same length."""

    def __init__(self, name: str, cells: int, cell_bytes: int, clocks: Clocks) -> None:
        self._name, self._cell_bytes, self._clocks = name, cell_bytes, clocks
        verbs = ("read", "written", "atomically updated")
        self._reads, self._writes, self._updates = (_History(verb, cells, clocks) for verb in verbs)

    def read(self, cells: Array, warps: Array, atomic: bool = False) -> None:
        self._check(self._reads, self._writes, cells, warps)
        if not atomic:
            self._check(self._reads, self._updates, cells, warps)
            self._reads.record(cells, warps)

    def update(self, cells: Array, warps: Array) -> None:
        for history in (self._reads, self._writes):
            self._check(self._updates, history, cells, warps)
        self._updates.record(cells, warps)

    def prepare_write(self, cells: Array, warps: Array, changed: Array | None = None) -> None:
        for history in (self._reads, self._writes, self._updates):
            self._check(self._writes, history, cells, warps, changed)

    def write(self, cells: Array, warps: Array, changed: Array, lost: Array) -> None:
        """`changed` marks new values, and `lost` those that another thread of this instruction overwrote."""
        self.prepare_write(cells, warps, changed)
        self._writes.record(cells, warps)
        winners = self._writes.last.take(cells)
        clashes = self._clocks.unordered(winners, warps) | lost
        self._report(self._writes, self._writes, cells, warps, winners, clashes, lost)

    def never_written(self, cells: Array) -> bool:
        return bool(self._clocks.foreign(self._writes.last.take(cells)).any())

    def _check(self, now: _History, past: _History, cells: Array, warps: Array, harmful: Array | None = None) -> None:
        if past.used:
            # An unordered earlier write either stored the same value as the last, or has been reported.
            for slot in (past.last,) if past is self._writes and now is self._reads else (past.last, past.other):
                stamps = slot.take(cells)
                self._report(now, past, cells, warps, stamps, self._clocks.unordered(stamps, warps), harmful)

    def _report(
        self,
        now: _History,
        past: _History,
        cells: Array,
        warps: Array,
        stamps: Array,
        clashes: Array,
        harmful: Array | None,
    ) -> None:
        if not clashes.any():
            return
        benign = harmful is not None and not (clashes & harmful).any()
        at = int((clashes if harmful is None or benign else clashes & harmful).argmax())
        clocks, stamp = self._clocks, int(stamps[at])
        message = (
            f"byte {cells[at] * self._cell_bytes} of {self._name} is {now.verb} by {clocks.name(warps[at])}"
            f"{' with the value it had' if benign else ''}, and was {past.verb} by {clocks.author(stamp)}"
        )
        kind = "race between blocks" if clocks.foreign(stamps[at]) else "race between warps"
        clocks.reporter.add(kind, message, clocks.site(stamp), benign)
