"""Device functions that move named tuples to and from memory, and that let the last block finish a sum."""

from typing import NamedTuple

import triton
import triton.language as tl

from wcl_kernels.maths import Value


class Scalars(NamedTuple):
    """The numbers of a call, as `prepare` leaves them on the device. The loss's options follow them."""

    scale: Value  # NaN if it was not positive
    bias: Value
    first_factor: Value  # from an operand to the row that it stands for, on the first side
    other_factor: Value  # and on the others
    guide_factor: Value


# Two more numbers come before them.
TICKET = tl.constexpr(0)  # an int32: see `is_last_block`
FACTOR = tl.constexpr(1)  # what `finish` multiplies the stats' derivatives by
SCALARS = tl.constexpr(2)
OPTIONS = tl.constexpr(2 + len(Scalars._fields))


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """A scalar comparison, ready to broadcast. The interpreter would otherwise spread it as integers."""
    return tl.where(condition, True, False)


@triton.jit
def load_fields(place: tl.tensor, stride: int, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for n in tl.static_range(COUNT):
        values = values + (tl.load(place + n * stride),)
    return values


@triton.jit
def store_fields(place: tl.tensor, stride: int, record: tl.tuple, inside: tl.tensor) -> None:
    for n in tl.static_range(len(record)):
        tl.store(place + n * stride, record[n], inside)


@triton.jit
def load_scalars(scalars: tl.tensor) -> Scalars:
    return Scalars(*load_fields(scalars + SCALARS, 1, len(Scalars._fields)))


@triton.jit
def load_options(scalars: tl.tensor, VARIANT: tl.constexpr) -> tl.tuple:
    return VARIANT.options(*load_fields(scalars + OPTIONS, 1, len(VARIANT.options._fields)))


@triton.jit
def expanded(record: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """Vectors, shaped to broadcast along AXIS of a tile."""
    values = ()
    for n in tl.static_range(len(record)):
        values = values + (tl.expand_dims(record[n], AXIS),)
    return values


@triton.jit
def is_last_block(ticket: tl.tensor) -> tl.tensor:
    """True in one block of a launch, once all have called this. It then sees what the others stored before.

    The ticket starts at 0, and is 0 again afterwards. Only the choice of the block varies from run to run, and
    never the order of a sum.
    """
    counter = ticket.to(tl.pointer_type(tl.int32), bitcast=True)
    tl.debug_barrier()  # Triton puts none before an atomic, whose release would then cover only one warp
    last = tl.atomic_add(counter, 1) == tl.num_programs(0) * tl.num_programs(1) - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def over_blocks(partials: tl.tensor, LARGEST: tl.constexpr, earlier: tl.tensor = None) -> tl.tensor:
    """The sum, or the LARGEST, of what the blocks of this launch and so many `earlier` ones stored in `partials`."""
    blocks = tl.num_programs(0) * tl.num_programs(1)
    if earlier is not None:
        blocks += earlier
    lanes = tl.arange(0, 256)
    found = tl.zeros((256,), tl.float32)
    for start in range(0, blocks, 256):
        values = tl.load(partials + start + lanes, start + lanes < blocks, 0.0, cache_modifier=".cg")
        found = tl.maximum(found, values) if LARGEST else found + values
    return tl.max(found) if LARGEST else tl.sum(found)
