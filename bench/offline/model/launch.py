"""From one multiprocessor to a whole launch: programs of any lengths, in waves over the chip."""

import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from bench.offline.model import sass
from bench.offline.model.chip import H100, Chip
from bench.offline.model.sm import program_clocks
from bench.offline.model.trace import one_pass, unrolled

_SHORT, _LONG = 4, 12  # trips of the outer loop that are simulated; other lengths lie on the line through these


class Kernel(NamedTuple):
    listing: str  # from `nvdisasm -c -hex`
    warps: int
    registers: int
    shared_bytes: int
    inner_trips: int = 0  # of each loop inside the outer one, if there are any
    tma_bytes: int = 0  # that one wait on an mbarrier stands for


class Cost(NamedTuple):
    """Clocks of one program."""

    fixed: float
    per_trip: float
    tensor_per_trip: float


class Estimate(NamedTuple):
    milliseconds: float
    clocks: float
    tensor_busy: float
    resident: int


@functools.cache
def cost(kernel: Kernel, resident: int, chip: Chip = H100) -> Cost:
    code = sass.parse(kernel.listing)
    lengths = (1, 3) if kernel.inner_trips else (_SHORT, _LONG)
    traces = [unrolled(code, trips, kernel.inner_trips, kernel.tma_bytes) for trips in lengths]
    short, long = (program_clocks(trace, kernel.warps, resident, chip) for trace in traces)
    few, many = (sum(each.tensor_clocks for each in trace) * kernel.warps / 4 for trace in traces)
    more = lengths[1] - lengths[0]
    return Cost(short - (long - short) / more * lengths[0], (long - short) / more, (many - few) / more)


@functools.cache
def without_products(kernel: Kernel, programs: int, chip: Chip = H100) -> float:
    """Milliseconds for programs that each take one tile and multiply nothing, if memory does not hold them up."""
    resident = chip.resident(kernel.warps, kernel.registers, kernel.shared_bytes)
    clocks = program_clocks(one_pass(sass.parse(kernel.listing)), kernel.warps, resident, chip)
    return math.ceil(programs / (resident * chip.multiprocessors)) * clocks / chip.ghz(0) / 1e6 + chip.launch_us / 1e3


def estimate(kernel: Kernel, trips: Sequence[int], chip: Chip = H100) -> Estimate:
    """`trips` has the outer loop's count for each program, in the order of the grid."""
    most = chip.resident(kernel.warps, kernel.registers, kernel.shared_bytes)
    if most < 1:
        raise ValueError("the kernel does not fit on a multiprocessor")
    alone, crowded = cost(kernel, 1, chip), cost(kernel, most, chip)

    def length(count: int, neighbours: int) -> float:
        least, longest = (max(each.fixed + count * each.per_trip, chip.program_gap) for each in (alone, crowded))
        return least + (longest - least) * neighbours / max(most - 1, 1)

    # Each SM has its programs' trips and unfinished shares. Its next event is the end of one of them.
    running: list[list[tuple[int, float]]] = [[] for _ in range(chip.multiprocessors)]
    waiting = list(reversed(trips))
    for programs in running * most:
        if waiting:
            programs.append((waiting.pop(), 1.0))

    def until_next(programs: list[tuple[int, float]]) -> float:
        return min(share * length(count, len(programs) - 1) for count, share in programs)

    events = sorted((until_next(programs), sm) for sm, programs in enumerate(running) if programs)
    now = 0.0
    while events:
        now, sm = heapq.heappop(events)
        passed, neighbours = until_next(running[sm]), len(running[sm]) - 1
        shares = [(count, share - passed / length(count, neighbours)) for count, share in running[sm]]
        shares.remove(min(shares, key=lambda program: program[1]))
        running[sm] = shares + ([(waiting.pop(), 1.0)] if waiting else [])
        if running[sm]:
            heapq.heappush(events, (now + until_next(running[sm]), sm))
    busy = sum(trips) * alone.tensor_per_trip / (now * chip.multiprocessors)
    return Estimate(now / chip.ghz(busy) / 1e6 + chip.launch_us / 1e3, now, busy, most)
