"""The margin triplet loss: mean_j max(cos_ij − cos_i+ + margin, 0). Its scale is 1, so a logit is a cosine."""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import nonzero
from wcl_kernels.maths import Anchor, Outcome, Pair, PairLoss, Pass, Value


class TripletOptions(NamedTuple):
    margin: Value


class Hinge(NamedTuple):
    excess: Value
    active: Value  # its derivative


class Slope(NamedTuple):
    active: Value


def hinge(pair: Pair) -> Hinge:
    excess = op.maximum(pair.cos - (pair.positive - pair.options.margin), 0.0)
    return Hinge(excess=excess, active=op.step(excess))


def mean_excess(sums: Hinge, anchor: Anchor) -> Outcome:
    share = op.step(sums.active) / nonzero(anchor.candidates)
    return Outcome(loss=sums.excess * share, slopes=Slope(share), by_positive=-sums.active * share)


TRIPLET = PairLoss("triplet", Pass(hinge), mean_excess, slopes=Slope, options=TripletOptions)
