"""Running a launch: one block after another, and all the threads of a block in step."""

import itertools
from collections.abc import Mapping

import numpy as np

import tests.ptx_runner.instructions  # noqa: F401  (registers the forms)
from tests.ptx_runner.block import Block, Settings
from tests.ptx_runner.decode import Instruction, Program
from tests.ptx_runner.formats import Array
from tests.ptx_runner.memory import Global, Shared
from tests.ptx_runner.races import Clocks


def run_grid(
    program: Program, arguments: Mapping[str, int], shared: int, memory: Global, clocks: Clocks, settings: Settings
) -> None:
    launch, threads = clocks.reporter.launch, program.threads
    registers = list(program.initial)

    def assign(name: str, value: int | Array) -> None:
        registers[program.slots[name]] = np.full(threads, value, np.uint32 if name[0] == "%" else np.uint64)

    ids = np.arange(threads)
    fixed: dict[str, int | Array] = {"%tid.x": ids, "%laneid": ids % 32, "%warpid": ids // 32, "%ntid.x": threads}
    fixed |= {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1}
    fixed |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", launch.grid, strict=True)}
    for name, value in {**fixed, **arguments}.items():
        assign(name, value)

    places = list(enumerate(itertools.product(*map(range, reversed(launch.grid)))))
    with np.errstate(all="ignore"):
        for number, (z, y, x) in reversed(places) if settings.backwards else places:
            for axis, index in zip("xyz", (x, y, z), strict=True):
                assign(f"%ctaid.{axis}", index)
            clocks.reporter.block = (x, y, z)
            clocks.begin_block(number)
            own = Shared(shared, program.narrowest["shared"], clocks)
            launch.instructions += _run_block(program.code, Block(list(registers), threads, memory, own, settings))


def _run_block(code: list[Instruction], block: Block) -> int:
    reporter, everyone = block.reporter, np.ones(len(block.threads), bool)
    site, count, end = 0, 0, len(code)
    while site < end:
        instruction, reporter.site = code[site], site
        if instruction.step is not None and instruction.guard is None:
            instruction.step(block)
            site, count = site + 1, count + 1
            continue
        paths = {site: everyone}
        while True:
            count += 1
            if count > block.settings.limit:
                reporter.refuse(f"a block of over {block.settings.limit} instructions (is it waiting for a later one?)")
            _advance(code, block, paths)
            if len(paths) == 1:
                (site,) = paths
                break
    return count


def _advance(code: list[Instruction], block: Block, paths: dict[int, Array]) -> None:
    """Run one instruction for the threads that are furthest behind. Those at a collective wait for the rest."""
    free = [site for site in paths if len(paths) == 1 or (site < len(code) and not code[site].collective)]
    site = block.reporter.site = min(free or paths)
    if not free:
        block.reporter.refuse("a collective instruction that only some threads of a block reach")
    instruction, threads = code[site], paths.pop(site)
    active = threads
    if instruction.guard is not None:
        slot, negated = instruction.guard
        active = threads & (block.registers[slot] != negated)
    if instruction.step is None:
        onward = [(instruction.destination, active), (site + 1, threads & ~active)]
    else:
        _run_masked(instruction, block, active)
        onward = [(site + 1, threads)]
    for site, moved in onward:
        if moved.any():
            paths[site] = paths[site] | moved if site in paths else moved


def _run_masked(instruction: Instruction, block: Block, active: Array) -> None:
    assert instruction.step is not None
    if active.all():
        instruction.step(block)
    elif active.any():
        if instruction.collective:
            block.reporter.refuse("a collective instruction with a predicate that differs between threads")
        registers = block.registers
        before = [registers[slot] for slot, _ in instruction.targets]
        block.active = active
        instruction.step(block)
        block.active = slice(None)
        for (slot, dtype), old in zip(instruction.targets, before, strict=True):
            registers[slot] = np.where(active, registers[slot].view(dtype), old.view(dtype))
