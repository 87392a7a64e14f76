"""The bias-amplifying loss: d_i+ − Σ_j (d_ij − τ⁺·d_i+) / (1 − τ⁺), with d = 2 − 2·cos.

It needs no sweep. d is a squared distance, plus 1 for each row of zeros. So with each row's *spread* as its squared
distance from the centre of the M rows, plus 1 for a row of zeros,

    Σ_j d_ij = M·spread_i + Σ_j spread_j, over all rows j.

Measuring from the centre keeps a nearly collapsed encoder's small distances from cancelling, as in 2 − 2·cos.
"""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.maths import Value


class Weights(NamedTuple):
    """The loss is near·d_i+ − far·Σ_j d_ij, with the sum over the negatives and the positive."""

    near: Value
    far: Value


def weights(rows: Value, tau_plus: Value, averaged: Value) -> Weights:
    """`averaged` is 1 to divide the sum over the negatives by their number, and 0 to leave it."""
    negatives = op.maximum(rows - 2, 0.0)
    divisor = op.maximum(negatives * averaged, 1.0)
    far = op.minimum(negatives, 1.0) / ((1 - tau_plus) * divisor)
    return Weights(near=1 + far * (1 + tau_plus * negatives), far=far)


def loss(near: Value, spread: Value, zero: Value, rows: Value, total_spread: Value, weight: Weights) -> Value:
    """`near` is d_i+, and `zero` is 1 for a row of zeros, whose distance from itself the sum would count as 2."""
    return weight.near * near - weight.far * (rows * spread + total_spread - 2 * zero)
