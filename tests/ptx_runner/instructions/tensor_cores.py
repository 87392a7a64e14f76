"""mma.sync and wgmma: their fragments, their operands in shared memory, and their arithmetic.

In a fragment, lane 4g + q of a warp has rows g and g + 8, and the q-th 32 bits of each 16 bytes of a row.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.ptx_runner.block import Block
from tests.ptx_runner.decode import Op, Step, form
from tests.ptx_runner.formats import DTYPES, Array, bits, widen
from tests.ptx_runner.parse import elements
from tests.ptx_runner.report import Reporter


def _values(raw: Array, kind: str) -> Array:
    if kind == "tf32":
        return (raw.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return widen(raw.view(DTYPES[kind]), kind).astype(np.float32)


def _power(x: Array) -> Array:
    """The largest power of two that is no more than |x|, or 0."""
    return (x.view(np.uint32) & 0x7F800000).view(np.float32)


def multiply_add(a: Array, b: Array, c: Array, kind: str, arch: int) -> Array:
    """c + Σ_k a[k] · b[k], where a[k] and b[k] broadcast to c, as measurements of tensor cores describe it.

    Products are exact. A run of them and the accumulator are aligned to their largest exponent, cut to a
    fixed number of bits, and added. The sum is rounded towards zero.
    """
    fraction, run = (25, 256 // bits(kind)) if arch >= 90 else (24, 128 // bits(kind))
    least = np.float32(2.0**-14 if kind == "f16" else 2.0**-126)
    powers = [np.maximum(_power(x), least) * (x != 0) for x in (a, b)]
    for k in range(0, len(a), run):
        part = slice(k, k + run)
        terms = powers[0][part] * powers[1][part]
        top = np.maximum(terms.max(0), _power(c))
        scale = np.float32(2.0**fraction) / np.maximum(top, np.float32(2.0**-100))
        np.multiply(a[part], b[part], out=terms)
        terms *= scale
        total = (terms.astype(np.int32).sum(0, np.int32) + np.trunc(c * scale).astype(np.float64)) / scale
        total = (total.view(np.int64) & -(2**29)).view(np.float64).astype(np.float32)
        c = total if np.isfinite(top).all() else np.where(np.isfinite(top), total, c + (a[part] * b[part]).sum(0))
    return c


def _stacked(registers: list[Any], slots: Sequence[int]) -> Array:
    return np.array([registers[slot].view(np.uint32) for slot in slots])


def _left(raw: Array, kind: str) -> Array:
    """Registers of A as [k, warp, row]."""
    warps = raw.shape[1] // 32
    return (
        _values(raw, kind).reshape(len(raw) // 2, 2, warps, 8, 4, -1).transpose(0, 4, 5, 2, 1, 3).reshape(-1, warps, 16)
    )


def _from_accumulators(raw: Array) -> Array:
    """Registers of C as [warp, row, column]."""
    warps = raw.shape[1] // 32
    return raw.view(np.float32).reshape(-1, 2, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, 16, -1)


def _to_accumulators(c: Array, warps: int) -> Array:
    return c.reshape(warps, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * warps)


@form(r"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col\.f32\.(f16|bf16|tf32)\.\1\.f32", collective=True)
def _mma(op: Op, kind: str) -> Step:
    targets, warps = [op.target(text) for text in elements(op.operands[0])], op.program.threads // 32
    left, right, addend = ([op.source(text, "b32") for text in elements(operand)] for operand in op.operands[1:])

    def step(block: Block) -> None:
        r = block.registers
        a, c = _left(_stacked(r, left), kind), _from_accumulators(_stacked(r, addend))
        b = _values(_stacked(r, right), kind).reshape(len(right), warps, 8, 4, -1).transpose(0, 3, 4, 1, 2)
        d = multiply_add(a[..., None], b.reshape(-1, warps, 1, 8), c, kind, block.settings.arch)
        for slot, values in zip(targets, _to_accumulators(d, warps), strict=True):
            r[slot] = values

    return step


@functools.lru_cache(maxsize=4096)
def _pieces(descriptor: int, extent: int, transposed: bool) -> Array:
    """Addresses of an operand's 16-byte pieces: in the order [extent, k], or [k, extent] if transposed."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]  # bytes in a row of the swizzle pattern
    if transposed:
        k, piece = np.arange(16)[:, None], np.arange(extent // 8)
        across, down = (stride, leading) if span == 16 else (leading, stride)
        offsets = k % 8 * span + k // 8 * down + piece * 16 % span + piece * 16 // span * across
    else:
        row, piece = np.arange(extent)[:, None], np.arange(2)
        offsets = row % 8 * span + row // 8 * stride + piece * (leading if span == 16 else 16)
    addresses = start + offsets.ravel()
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


class _Product:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.site, self.done = reporter, reporter.site, False
        self.cells: list[Array] = []


class _Pending:
    """An accumulator of a wgmma. Until the wait, it may only be moved, or accumulated into by another."""

    __slots__ = ("product", "values")

    def __init__(self, values: Array, product: _Product) -> None:
        self.values, self.product = values, product

    def view(self, dtype: Any) -> Array:
        if self.product.done:
            return self.values.view(dtype)
        self.product.reporter.add("wgmma in flight", "an accumulator is read before the wait", self.product.site)
        return np.full_like(self.values, np.nan).view(dtype)


def _from_shared(block: Block, slot: int, extent: int, transposed: bool, kind: str, product: _Product) -> Array:
    """An operand as [k, warpgroup, extent]."""
    descriptors = block.registers[slot].view(np.uint64).reshape(-1, 128)
    if (descriptors != descriptors[:, :1]).any():
        block.reporter.stop("bad descriptor", "the threads of a warpgroup give different descriptors")
    chosen, matrices = descriptors[:, 0].tolist(), {}
    for descriptor in set(chosen):
        if descriptor >> 49 & 7:
            block.reporter.refuse("a descriptor with a base offset")
        raw, cells = block.shared.start_product(_pieces(descriptor, extent, transposed))
        product.cells.append(cells)
        values = _values(raw, kind)
        matrices[descriptor] = values.reshape(-1, extent) if transposed else values.reshape(extent, -1).T
    return np.ascontiguousarray(np.stack([matrices[descriptor] for descriptor in chosen], 1))


@form(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:8|16)\.f32\.(f16|bf16|tf32)\.\2", collective=True)
def _wgmma(op: Op, size: str, kind: str) -> Step:
    accumulators, first, second, adding, *flags = op.operands
    targets, warps, columns = [op.target(text) for text in elements(accumulators)], op.program.threads // 32, int(size)
    in_registers = first.startswith("{")
    left = [op.source(text, "b32" if in_registers else "b64") for text in elements(first)]
    right, keep, sign = op.source(second, "b64"), op.source(adding, "pred"), int(flags[0]) * int(flags[1])
    transposed_left, transposed_right = (flag == "1" for flag in ["0", "0", *flags[2:]][-2:])

    def step(block: Block) -> None:
        r, product = block.registers, _Product(block.reporter)
        if in_registers:
            a = _left(_stacked(r, left), kind).reshape(-1, warps // 4, 64)
        else:
            a = _from_shared(block, left[0], 64, transposed_left, kind, product)
        b = _from_shared(block, right, columns, transposed_right, kind, product)
        held = np.array([getattr(r[slot], "values", r[slot]).view(np.uint32) for slot in targets])
        c = _from_accumulators(held * r[keep]).reshape(-1, 64, columns)
        arch = block.settings.arch
        d = [multiply_add(sign * a[:, n, :, None], b[:, n, None], c[n], kind, arch) for n in range(len(c))]
        for slot, values in zip(targets, _to_accumulators(np.array(d), warps), strict=True):
            r[slot] = _Pending(values, product)
        operands = [(slot, r[slot]) for slot in left] if in_registers else []

        def finish() -> None:
            product.done = True
            for cells in product.cells:
                block.shared.finish_product(cells)
            if any(r[slot] is not value for slot, value in operands):
                block.reporter.add("wgmma in flight", "a register of A was written before this wait", product.site)
            if not all(isinstance(r[slot], _Pending) for slot in targets):
                block.reporter.add("wgmma in flight", "an accumulator was written before this wait", product.site)

        block.products.open.append(finish)

    return step
