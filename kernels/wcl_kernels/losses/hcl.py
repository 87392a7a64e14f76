"""HCL: loss_i = log(1 + debias(N · Σ_j e_ij^(1+β) / Σ_j e_ij^β) / p_i), with the gradient through both sums."""

from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import debias, nonzero
from wcl_kernels.maths import Anchor, Outcome, Pair, PairLoss, Pass, RowMax, Value

LEAST_BETA = 1e-20  # as good as 0, but it keeps the exponent of a pair that is left out at −∞


class HardOptions(NamedTuple):
    tau_plus: Value
    beta: Value


class Tilted(NamedTuple):
    steep: Value  # e^(1+β)
    gentle: Value  # e^β


def tilted(pair: Pair) -> Tilted:
    gentle = op.flushed_exp2(pair.exponent * op.maximum(pair.options.beta, LEAST_BETA))
    return Tilted(steep=gentle * pair.e, gentle=gentle)


def rescale_tilted(sums: Tilted, shift: RowMax, options: HardOptions) -> Tilted:
    steep = sums.steep * op.exp2(shift.main * (1 + options.beta))
    return Tilted(steep=steep, gentle=sums.gentle * op.exp2(shift.main * options.beta))


def hard_cross_entropy(sums: Tilted, anchor: Anchor) -> Outcome:
    beta = anchor.options.beta
    found = debias(sums.steep / nonzero(sums.gentle) * anchor.candidates, anchor)
    slopes = Tilted(
        steep=found.by_log_sum * (1 + beta) / nonzero(sums.steep),
        gentle=found.by_log_sum * -beta / nonzero(sums.gentle),
    )
    return Outcome(loss=found.loss, slopes=slopes, by_positive=found.by_positive, by_scale=found.by_scale)


HARD_NEGATIVE = PairLoss(
    "hard_negative",
    Pass(tilted, rescale=rescale_tilted),
    hard_cross_entropy,
    slopes=Tilted,
    options=HardOptions,
    steepness=lambda options: 1 + options.beta,
)
