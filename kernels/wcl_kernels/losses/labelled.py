"""Cross-entropy against a target that is uniform over several positives: log Σ_j e_ij − mean_p logit_ip.

In SupCon the positives are the other rows with the anchor's label. In CLIP with `same_id="positive"` they are the
anchor's own partner, which the loops leave out, and the other rows with its id.
"""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import nonzero
from wcl_kernels.maths import Anchor, Outcome, Pair, PairLoss, Pass, Record, RowMax, Value


class Labelled(NamedTuple):
    others: Value  # e of the negatives
    alike: Value  # e of the positives
    logits: Value  # of the positives
    positives: Value  # 1 for each, which is also the derivative of its logit


class Slopes(NamedTuple):
    others: Value
    alike: Value
    positives: Value


def labelled(pair: Pair) -> Labelled:
    alike = pair.alike * pair.e
    logits = op.maximum(pair.logit, -1e30)  # finite even for a pair that is left out
    logits *= pair.alike
    return Labelled(others=pair.e - alike, alike=alike, logits=logits, positives=pair.alike)


def rescale_labelled(sums: Labelled, shift: RowMax, options: Record) -> Labelled:
    factor = op.exp2(shift.main)
    return Labelled(sums.others * factor, sums.alike * factor, sums.logits, sums.positives)


def uniform_target(sums: Labelled, row_max: Value) -> Outcome:
    """A lone positive that leads can make the loss tiny. Written as log(1 + others/alike), it keeps its digits."""
    total = nonzero(sums.others + sums.alike)
    share = 1 / op.maximum(sums.positives, 1.0)
    lone = (sums.positives == 1) & (sums.alike >= sums.others)
    odds = sums.others / nonzero(sums.alike)
    loss = op.where(lone, op.log1p(odds), op.log(total) + row_max - sums.logits * share)
    slopes = Slopes(others=1 / total, alike=op.where(lone, -odds, 1.0) / total, positives=op.where(lone, 0.0, -share))
    return Outcome(loss=loss, slopes=slopes, by_positive=0.0)


def supervised(sums: Labelled, anchor: Anchor) -> Outcome:
    """An anchor with no positive or no negative has a loss of 0, and is left out of the mean."""
    counted = (sums.positives > 0) & (sums.positives < anchor.candidates)
    found = uniform_target(sums, anchor.row_max)
    slopes = Slopes(
        others=op.where(counted, found.slopes.others, 0.0),
        alike=op.where(counted, found.slopes.alike, 0.0),
        positives=op.where(counted, found.slopes.positives, 0.0),
    )
    loss = op.where(counted, found.loss, 0.0)
    return Outcome(loss=loss, slopes=slopes, by_positive=0.0, counted=op.number(counted, loss))


def with_own_positive(sums: Labelled, anchor: Anchor) -> Outcome:
    row_max = op.maximum(anchor.positive, anchor.row_max)
    factor = op.exp(anchor.row_max - row_max)
    own = op.exp(anchor.positive - row_max)
    joined = Labelled(
        others=sums.others * factor,
        alike=sums.alike * factor + own,
        logits=sums.logits + anchor.positive,
        positives=sums.positives + 1,
    )
    found = uniform_target(joined, row_max)
    slopes = Slopes(found.slopes.others * factor, found.slopes.alike * factor, found.slopes.positives)
    return Outcome(loss=found.loss, slopes=slopes, by_positive=found.slopes.alike * own + found.slopes.positives)


LABELLED = Pass(labelled, rescale=rescale_labelled)
SUPCON = PairLoss("supcon", LABELLED, supervised, slopes=Slopes, by_id=True)
CLIP_BY_ID = PairLoss("clip_by_id", LABELLED, with_own_positive, slopes=Slopes, by_id=True)
