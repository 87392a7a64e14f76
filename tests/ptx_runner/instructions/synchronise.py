"""Barriers, fences, waits, and exchanges between the lanes of a warp."""

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import Array, literal


def _whole_warp(op: Op) -> None:
    if literal(op.operands[-1], "u32") != 2**32 - 1:
        raise op.unknown("member mask")


@form(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?", collective=True)
def _barrier(op: Op) -> Step:
    if op.operands[1:] not in ((), (str(op.program.threads),)):
        raise op.unknown("barrier, for part of a block,")
    return lambda block: block.clocks.barrier()


@form(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned|griddepcontrol\.(?:wait|launch_dependents)")
def _nothing(op: Op) -> Step:
    return lambda block: None


@form(r"fence(?:\.sc|\.acq_rel)?\.(?:gpu|sys)|membar\.(?:gl|sys)")
def _fence(op: Op) -> Step:
    return lambda block: block.clocks.fence(set(block.warps[block.active].tolist()))


@form(r"fence\.proxy\.async(?:\.shared::cta)?", collective=True)
def _proxy_fence(op: Op) -> Step:
    return lambda block: block.shared.proxy_fence()


@form(r"(cp\.async|wgmma)\.(commit_group|wait_group|wait_all)(?:\.sync\.aligned)?", collective=True)
def _group(op: Op, unit: str, action: str) -> Step:
    allowed = int(op.operands[0], 0) if action == "wait_group" else 0

    def step(block: Block) -> None:
        groups = block.products if unit == "wgmma" else block.copies
        if action != "wait_group":
            groups.commit()
        if action != "commit_group":
            groups.wait(allowed)

    return step


@form(r"shfl\.sync\.(bfly|idx|up|down)\.b32", collective=True)
def _shuffle(op: Op, mode: str) -> Step:
    _whole_warp(op)
    threads = np.arange(op.program.threads)
    lane = threads % 32

    def shuffle(values: Array, b: Array, control: Array, _: Array) -> Array:
        b, segment = b & 31, control >> 8 & 31
        edge = lane & segment | control & 31 & ~segment
        if mode == "idx":
            other = lane & segment | b & ~segment
        else:
            other = lane ^ b if mode == "bfly" else lane - b if mode == "up" else lane + b
        return values[threads - lane + np.where(other >= edge if mode == "up" else other <= edge, other, lane)]

    return op.lift(shuffle, "u32", "s32", "s32", "u32")


@form(r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)", collective=True)
def _reduce(op: Op, name: str, kind: str) -> Step:
    _whole_warp(op)
    function = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(name, f"bitwise_{name}"))
    return op.lift(lambda a, _: function.reduce(a.reshape(-1, 32), 1, a.dtype).repeat(32), kind, "u32")
