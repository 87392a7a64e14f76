"""Losses that classify each pair by itself, as alike or not.

NT-Logistic:  softplus(−positive) + mean_j softplus(logit_ij)
SigLIP:       softplus(−positive) + Σ_j softplus(logit_ij), or softplus(−logit_ij) where the ids make j a positive
"""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import nonzero
from wcl_kernels.maths import Anchor, Outcome, Pair, PairLoss, Pass, Value


class Logistic(NamedTuple):
    loss: Value
    sigmoid: Value  # its derivative


class Slope(NamedTuple):
    sigmoid: Value


def softplus(pair: Pair) -> Logistic:
    return Logistic(loss=op.softplus(pair.logit), sigmoid=op.sigmoid(pair.logit))


def mean_of_pairs(sums: Logistic, anchor: Anchor) -> Outcome:
    share = 1 / nonzero(anchor.candidates)
    loss = op.softplus(-anchor.positive) + sums.loss * share
    slope = op.number(sums.sigmoid > 0, loss) * share
    return Outcome(loss=loss, slopes=Slope(slope), by_positive=-op.sigmoid(-anchor.positive))


def sum_of_pairs(sums: Logistic, anchor: Anchor) -> Outcome:
    loss = op.softplus(-anchor.positive) + sums.loss
    return Outcome(loss=loss, slopes=Slope(1.0), by_positive=-op.sigmoid(-anchor.positive))


SOFTPLUS = Pass(softplus)
NT_LOGISTIC = PairLoss("nt_logistic", SOFTPLUS, mean_of_pairs, slopes=Slope)
SIGLIP = PairLoss("siglip", SOFTPLUS, sum_of_pairs, slopes=Slope, fixed_slopes=Slope(1.0))


class Signed(NamedTuple):
    loss: Value
    negative: Value  # the size of the derivative, for a negative
    alike: Value  # and for a positive


class SignedSlopes(NamedTuple):
    negative: Value
    alike: Value


def signed_softplus(pair: Pair) -> Signed:
    logit = (1 - 2 * pair.alike) * pair.logit
    sigmoid = op.sigmoid(logit)
    alike = pair.alike * sigmoid
    return Signed(loss=op.softplus(logit), negative=sigmoid - alike, alike=alike)


def sum_of_signed_pairs(sums: Signed, anchor: Anchor) -> Outcome:
    loss = op.softplus(-anchor.positive) + sums.loss
    return Outcome(loss=loss, slopes=SignedSlopes(1.0, -1.0), by_positive=-op.sigmoid(-anchor.positive))


SIGLIP_BY_ID = PairLoss(
    "siglip_by_id",
    Pass(signed_softplus),
    sum_of_signed_pairs,
    slopes=SignedSlopes,
    by_id=True,
    fixed_slopes=SignedSlopes(1.0, -1.0),
)
