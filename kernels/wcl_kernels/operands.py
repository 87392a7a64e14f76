"""The kernels on either side of the sweeps: normalising the embeddings, and going back through that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wcl_kernels import runtime
from wcl_kernels.blocks import split_halves
from wcl_kernels.tiles import padded_rows, padded_width


@triton.jit
def _unit_rows(x: tl.tensor, rows: tl.tensor, count: int, width: int, SPAN: tl.constexpr) -> tl.tuple:
    """Normalised rows in float32, and the two factors of their lengths. A row of zeros stays zero."""
    dims = tl.arange(0, SPAN)[None, :]
    inside = (rows[:, None] < count) & (dims < width)
    values = tl.load(x + rows[:, None] * width + dims, inside, 0.0).to(tl.float32)
    # Dividing by the largest element first keeps the squares finite. The upper limit keeps its
    # reciprocal a normal number, which a GPU's fast division needs.
    shrink = 1.0 / tl.minimum(tl.maximum(tl.max(tl.abs(values), 1), 1e-30), 1e37)
    values *= shrink[:, None]
    squares = tl.sum(values * values, 1)
    inverse = tl.div_rn((squares != 0).to(tl.float32), tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))
    return values * inverse[:, None], inverse, shrink


@triton.jit
def _store_operand(
    out: tl.tensor, values: tl.tensor, rows: tl.tensor, limit: int, padded: int, step: int, EXACT: tl.constexpr
) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    inside = (rows[:, None] < limit) & (dims < padded)
    place = out + rows[:, None] * step * padded * (2 if EXACT else 1) + dims
    high, low = split_halves(values)
    tl.store(place, high, inside)
    if EXACT:
        tl.store(place + padded, low, inside)


@triton.jit(do_not_specialize=["count", "limit"])
def wcl_normalize(
    x1: tl.tensor,
    x2: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    positive: tl.tensor,
    count: int,
    limit: int,
    width: int,
    padded: int,
    gain: float,
    scale: float,
    STEP: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = _unit_rows(x1, rows, count, width, SPAN)[0]
    _store_operand(out1, first * gain, rows, limit, padded, STEP, EXACT)
    second = first
    if x2 is not None:
        second = _unit_rows(x2, rows, count, width, SPAN)[0]
        _store_operand(out2, second * gain, rows, limit, padded, STEP, EXACT)
    logit = tl.sum(first * second, 1) * scale
    for view in tl.static_range(STEP):
        tl.store(positive + rows * STEP + view, logit, rows < count)


@triton.jit(do_not_specialize=["count", "parts"], do_not_specialize_on_alignment=["positive"])
def wcl_normalize_backward(
    x: tl.tensor,
    partner: tl.tensor,
    pull: tl.tensor,
    unit: tl.tensor,
    positive: tl.tensor,
    scale_tensor: tl.tensor,
    gradient: tl.tensor,
    along: tl.tensor,
    count: int,
    width: int,
    parts: int,
    part_stride: tl.int64,
    row_stride: int,
    inverse_gain: float,
    scale: float,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, SPAN)[None, :]
    inside = (rows[:, None] < count) & (dims < width)
    total = tl.zeros((ROWS, SPAN), tl.float32)
    place = pull + rows[:, None] * row_stride + dims
    for _ in range(parts):
        total += tl.load(place, inside, 0.0)
        place += part_stride
    total *= tl.load(unit) * inverse_gain
    if partner is not None:
        total += _unit_rows(partner, rows, count, width, SPAN)[0] * tl.load(positive + rows, rows < count, 0.0)[:, None]
    direction, inverse, shrink = _unit_rows(x, rows, count, width, SPAN)
    radial = tl.sum(total * direction, 1)
    tl.store(along + rows, radial, rows < count)
    if scale_tensor is not None:
        inverse *= tl.load(scale_tensor)
    total = (total - direction * radial[:, None]) * (inverse * scale)[:, None] * shrink[:, None]
    tl.store(gradient + rows[:, None] * width + dims, total, inside)


def _shape(width: int) -> dict[str, int]:
    span = 1 << (padded_width(width) - 1).bit_length()
    return {"ROWS": max(1, 4096 // span), "SPAN": span, "num_warps": 8}


def normalize(
    x1: Tensor, x2: Tensor | None, alternate: bool, gain: float, scale: float, exact: bool
) -> tuple[list[Tensor], Tensor]:
    """float16 operands of length `gain`, and `scale` times each row's float32 cosine to its row of `x2`.

    The operands are zero-padded in both dimensions. An exact one has its rounding error as a second
    float16 part to its right. With `alternate`, the rows of both inputs alternate in one operand.
    """
    count, width = x1.shape
    step, padded = 2 if alternate else 1, padded_width(width)
    rows = padded_rows(step * count)
    operands = [
        x1.new_empty(rows, padded * (2 if exact else 1), dtype=torch.float16)
        for _ in range(1 if alternate or x2 is None else 2)
    ]
    positive = x1.new_empty(step * count, dtype=torch.float32)
    second = None if x2 is None else operands[0][1:] if alternate else operands[1]
    shape, limit = _shape(width), rows // step
    with runtime.on_device(x1.device):
        wcl_normalize[(-(-limit // shape["ROWS"]),)](
            *(x1.contiguous(), None if x2 is None else x2.contiguous(), operands[0], second, positive),
            *(count, limit, width, padded, gain, scale, step, exact),
            **shape,
        )
    return operands, positive


def normalize_backward(
    x: Tensor, partner: Tensor | None, pull: Tensor, unit: Tensor, gain: float, positive: Tensor, scale: float | Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, given `pull · unit / gain + positive · partner` for its normalised rows, over `scale`.

    `pull` is [parts, rows, padded width], and is summed over its parts. Also returns each row's
    component of that vector along the row itself.
    """
    count, width = x.shape
    gradient, along = x.new_empty(count, width), x.new_empty(count, dtype=torch.float32)
    learnt, number = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    shape = _shape(width)
    if count:
        with runtime.on_device(x.device):
            wcl_normalize_backward[(-(-count // shape["ROWS"]),)](
                *(x.contiguous(), None if partner is None else partner.contiguous(), pull, unit),
                *(positive.contiguous(), learnt, gradient, along),
                *(count, width, pull.shape[0], pull.stride(0), pull.stride(1), 1 / gain, number),
                **shape,
            )
    return gradient, along
