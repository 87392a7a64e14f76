"""Distillation: loss_i = log Σ_j e_ij − Σ_j q_ij · logit_ij, where q_i is the softmax of a teacher, the guide.

The positive is the teacher's favourite candidate, and the sums leave it out. Measured from its logit, the loss is

    log(1 + Σ_j e_ij / p_i) + Σ_j q_ij · (the positive's logit − logit_ij),

in which nothing cancels when both softmaxes are nearly certain of it.
"""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import nonzero
from wcl_kernels.maths import Anchor, Outcome, Pair, PairLoss, Pass, Record, RowMax, TeacherOptions, Value


class Taught(NamedTuple):
    student: Value  # e
    teacher: Value  # the same under the teacher
    lead: Value  # that, times how far the positive's cosine is ahead


class Slopes(NamedTuple):
    student: Value
    teacher: Value


def taught(pair: Pair) -> Taught:
    lead = pair.positive - op.maximum(pair.cos, -1e30)  # finite even for a pair that is left out
    lead *= pair.guide_e
    return Taught(student=pair.e, teacher=pair.guide_e, lead=lead)


def rescale_taught(sums: Taught, shift: RowMax, options: Record) -> Taught:
    factor = op.exp2(shift.guide)
    return Taught(sums.student * op.exp2(shift.main), sums.teacher * factor, sums.lead * factor)


def soft_cross_entropy(sums: Taught, anchor: Anchor) -> Outcome:
    # The log-odds of the other candidates against the positive, and their share of each softmax.
    odds = op.log(sums.student) + anchor.row_max - anchor.positive
    teacher_odds = op.log(sums.teacher) + anchor.guide_row_max - anchor.guide_positive
    share, teacher_share = op.sigmoid(odds), op.sigmoid(teacher_odds)
    slopes = Slopes(student=share / nonzero(sums.student), teacher=-teacher_share / nonzero(sums.teacher))
    by_positive = op.where(odds < 0, teacher_share - share, op.sigmoid(-odds) - op.sigmoid(-teacher_odds))
    loss = op.softplus(odds) - slopes.teacher * sums.lead * anchor.scale
    return Outcome(loss=loss, slopes=slopes, by_positive=by_positive)


TAUGHT = Pass(taught, rescale=rescale_taught)
DISTILLATION = PairLoss("distillation", TAUGHT, soft_cross_entropy, slopes=Slopes, options=TeacherOptions)
