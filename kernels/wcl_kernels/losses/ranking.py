"""Questions about the order of an anchor's negatives. Their answers stand in the place of a loss."""

import math
from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.maths import NO_MAX, Anchor, Nothing, Outcome, Pair, PairLoss, Pass, Value


class Choice(NamedTuple):
    key: Value
    column: Value


def semi_hard(pair: Pair) -> Choice:
    """The key ranks the negatives below the positive by similarity, and under them the others in reverse."""
    is_below = (pair.cos < pair.positive) & ~pair.is_copy
    return Choice(key=op.where(is_below, pair.cos, -3 - pair.cos), column=pair.column)


def chosen_column(sums: Choice, anchor: Anchor) -> Outcome:
    """−1 for an anchor with no negatives."""
    return Outcome(loss=op.where(sums.key > NO_MAX, sums.column, -1.0), slopes=Nothing(), by_positive=0.0)


MINING = Pass(semi_hard, ignored_at=math.inf, picks=True)
SEMI_HARD = PairLoss("semi_hard", MINING, chosen_column, slopes=Nothing)


def nearest(pair: Pair) -> Choice:
    return Choice(key=pair.cos, column=pair.column)


NEAREST = PairLoss("nearest", Pass(nearest, picks=True), chosen_column, slopes=Nothing)


class RankOptions(NamedTuple):
    tie: Value  # cosines this close are equal: rounding must not put the positive ahead of a copy of it


class Ahead(NamedTuple):
    ahead: Value


def ahead(pair: Pair) -> Ahead:
    """A tie counts as ahead, and so does a NaN."""
    return Ahead(1 - op.number(pair.cos < pair.positive - pair.options.tie, pair.cos))


def rank(sums: Ahead, anchor: Anchor) -> Outcome:
    return Outcome(loss=sums.ahead, slopes=Nothing(), by_positive=0.0)


POSITIVE_RANK = PairLoss("positive_rank", Pass(ahead), rank, slopes=Nothing, options=RankOptions)
