"""`op` for Triton. None of it needs inline assembly or a call into libdevice, which the interpreter cannot run."""

import triton
import triton.language as tl

from wcl_kernels import maths

LOG2E = tl.constexpr(maths.LOG2E)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x)


flushed_exp2 = exp2  # the hardware does that


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The last factor undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """As in PyTorch, a negative base needs a whole exponent."""
    size = tl.where(b == 0, 1.0, tl.exp2(b * tl.log2(tl.abs(a))))
    sign = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(0.5 * b) == 0.5 * b, 1.0, -1.0))
    return tl.where(a < 0, sign * size, size)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = exp(-tl.abs(x))  # shared with softplus
    root = tl.rsqrt(1 + small)
    return tl.where(x < 0, small, 1.0) * root * root


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The polynomial interpolates log(1 + y)/y on [0, 1] at Chebyshev points, to a relative 5e-8.

    Unlike a hardware logarithm, it keeps the digits of a tiny result.
    """
    y = exp(-tl.abs(x))
    ratio = ((y * 0.00512610212 - 0.0290740646) * y + 0.0775160866) * y - 0.136022476
    ratio = (((ratio * y + 0.190768807) * y - 0.24835399) * y + 0.333181217) * y - 0.49999445
    ratio = ratio * y + 0.999999966
    return tl.maximum(x, 0.0) + y * ratio


@triton.jit
def maximum(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.maximum(x, least, tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(x, most, tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, least: float, most: float) -> tl.tensor:
    return minimum(maximum(x, least), most)


@triton.jit
def number(condition: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.where(condition, 1.0, 0.0)


@triton.jit
def step(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, 0.0)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return a * b + c


@triton.jit
def divide_views(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two neighbouring columns share one special-function instruction, as that unit limits WCL.

    They are the two views of one sample, so a pair that is left out never spoils one that counts.
    """
    even, odd = tl.split(tl.reshape(b, (b.shape[0], b.shape[1] // 2, 2)))
    root = tl.rsqrt(even * odd)
    shared = root * root
    return a * tl.reshape(tl.join(odd * shared, even * shared), b.shape)
