"""The softmax family: loss_i = log(1 + G_i / p_i), where p_i is the positive's e.

NT-Xent, InfoNCE and CLIP have G_i = Σ_j e_ij. DCL has G_i = debias(negative_weight · Σ_j e_ij), where

    debias(S) = max((S − τ⁺·N·p_i) / (1 − τ⁺), N·exp(−1/t)).

`logsumexp` makes the same sum, and returns its logarithm.
"""

import math
from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.maths import SUMS_BOUNDED_TO, Anchor, Outcome, Pair, PairLoss, Pass, Record, RowMax, Value

LINEAR_FROM = 60.0  # beyond this log(S/p), 1 and τ⁺·N vanish beside S/p even in float64
LARGEST_RATIO = math.exp(LINEAR_FROM)


class Total(NamedTuple):
    total: Value


class DebiasedOptions(NamedTuple):
    tau_plus: Value
    negative_weight: Value


class Debiased(NamedTuple):
    """log(1 + debias(S)/p), and its derivatives."""

    loss: Value
    by_log_sum: Value
    by_positive: Value
    by_scale: Value


def exp(pair: Pair) -> Total:
    return Total(pair.e)


def rescale_total(sums: Total, shift: RowMax, options: Record) -> Total:
    return Total(sums.total * op.exp2(shift.main))


def nonzero(total: Value) -> Value:
    """A divisor in place of a sum, which is 0 for an anchor with no negatives."""
    return op.maximum(total, 1e-30)


def cross_entropy(sums: Total, anchor: Anchor) -> Outcome:
    log_ratio = op.log(sums.total) + anchor.row_max - anchor.positive
    share = op.sigmoid(log_ratio)  # of the softmax that goes to the negatives
    return Outcome(loss=op.softplus(log_ratio), slopes=Total(share / nonzero(sums.total)), by_positive=-share)


def log_sum(sums: Total, anchor: Anchor) -> Outcome:
    slope = op.number(sums.total != 0, sums.total) / nonzero(sums.total)
    return Outcome(loss=op.log(sums.total) + anchor.row_max, slopes=Total(slope), by_positive=0.0)


def debias(total: Value, anchor: Anchor) -> Debiased:
    """`total` is S, in units of exp(the anchor's row_max). Everything below is divided by p."""
    tau_plus = anchor.options.tau_plus
    lead = anchor.row_max - anchor.positive
    # The subtraction below magnifies rounding, so S/p does not go through a logarithm. Two factors cannot overflow.
    root = op.exp(op.minimum(0.5 * lead, 80.0))
    plain = op.minimum(total * root * root, LARGEST_RATIO) / (1 - tau_plus)
    corrected = plain - anchor.candidates * (tau_plus / (1 - tau_plus))
    floor = anchor.candidates * op.exp(-anchor.scale - anchor.positive)
    clamped = corrected < floor
    ratio = op.where(clamped, floor, corrected)

    by_log_sum = op.where(clamped, 0.0, plain) / (1 + ratio)
    by_log_floor = op.where(clamped, floor, 0.0) / (1 + ratio)
    return Debiased(
        loss=op.log1p(ratio) + op.maximum(op.log(total) + lead - LINEAR_FROM, 0.0),
        by_log_sum=by_log_sum,
        by_positive=-by_log_sum - by_log_floor,
        by_scale=-by_log_floor,
    )


def debiased_cross_entropy(sums: Total, anchor: Anchor) -> Outcome:
    found = debias(sums.total * anchor.options.negative_weight, anchor)
    slopes = Total(found.by_log_sum / nonzero(sums.total))
    return Outcome(loss=found.loss, slopes=slopes, by_positive=found.by_positive, by_scale=found.by_scale)


EXP = Pass(exp, rescale=rescale_total)
SOFTMAX = PairLoss("softmax", EXP, cross_entropy, slopes=Total, bounded_to=SUMS_BOUNDED_TO)
LOG_SUM = PairLoss("log_sum", EXP, log_sum, slopes=Total, bounded_to=SUMS_BOUNDED_TO)
DEBIASED = PairLoss("debiased", EXP, debiased_cross_entropy, slopes=Total, options=DebiasedOptions)
