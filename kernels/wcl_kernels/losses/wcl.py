"""WCL: loss_i = log(1 + debias(Σ_j w_ij·e_ij) / p_i), with w_ij = 1 + u_ij / (u_ij + v_ij + 1e-6).

u_i and v_i are anchor i's difficulty scores under the main encoder and under the biased one, which is the guide
here, each divided by its L2 norm over the negatives. A first pass finds those norms, and a second sums w·e.

No gradient flows through w, so w·e is its own derivative by the logit. The epilogue is therefore DCL's:

    debias(S) = max((S − τ⁺·N·p_i) / (1 − τ⁺), N·exp(−1/t)).
"""

import math
from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.losses.softmax import DebiasedOptions, Total, debiased_cross_entropy, rescale_total
from wcl_kernels.maths import Pair, PairLoss, Pass, Record, RowMax, Value

EPSILON = 1e-6


class Squares(NamedTuple):
    main: Value
    biased: Value


def weighted_e(share: Value, pair: Pair) -> Total:
    """w·e, where w = 1 + share. It works in place, which saves the torch back end two tiles."""
    share += 1
    share *= pair.e
    return Total(share)


# difficulty="similarity": the scores are e = exp(cos/t), and f, the same under the biased encoder.

LEAST_SQUARES = 2.0**-84  # below any sum that is not empty; it keeps a denominator in the range of `op.divide_views`


class SimilarityNorms(NamedTuple):
    ratio: Value  # ‖e_i‖ / ‖f_i‖
    epsilon: Value  # 1e-6 · ‖e_i‖


def similarity_norms(pair: Pair) -> Squares:
    return Squares(main=pair.e * pair.e, biased=pair.guide_e * pair.guide_e)


def rescale_squares(sums: Squares, shift: RowMax, options: Record) -> Squares:
    return Squares(main=sums.main * op.exp2(2 * shift.main), biased=sums.biased * op.exp2(2 * shift.guide))


def norms_of_similarities(sums: Squares) -> SimilarityNorms:
    main = op.sqrt(op.maximum(sums.main, LEAST_SQUARES))
    biased = op.sqrt(op.maximum(sums.biased, LEAST_SQUARES))
    return SimilarityNorms(ratio=main / biased, epsilon=main * EPSILON)


def similarity_weighted(pair: Pair) -> Total:
    """Multiplied through by ‖e_i‖, u / (u + v + 1e-6) is e / (e + f·ratio + epsilon)."""
    denominator = op.multiply_add(pair.guide_e, pair.norms.ratio, pair.e)
    denominator += pair.norms.epsilon
    return weighted_e(op.divide_views(pair.e, denominator), pair)


BY_SIMILARITY = PairLoss(
    "wcl_similarity",
    first_pass=Pass(similarity_norms, rescale=rescale_squares, per_encoder=True),
    norms=norms_of_similarities,
    sums=Pass(similarity_weighted),
    epilogue=debiased_cross_entropy,
    slopes=Total,
    options=DebiasedOptions,
)


# difficulty="distance": the scores are 2 − 2·cos. The norm cancels a factor, so half of that serves.

LEAST_NORM = 0.5e-12  # half of the 1e-12 of `torch.nn.functional.normalize`


class InverseNorms(NamedTuple):
    main: Value
    biased: Value


def distance(cos: Value) -> Value:
    return op.clamp(1 - cos, 0.0, 2.0)


def distance_norms(pair: Pair) -> Squares:
    main = distance(pair.cos)
    biased = distance(pair.guide_cos)
    main *= main
    biased *= biased
    return Squares(main=main, biased=biased)


def norms_of_distances(sums: Squares) -> InverseNorms:
    main = op.maximum(op.sqrt(sums.main), LEAST_NORM)
    biased = op.maximum(op.sqrt(sums.biased), LEAST_NORM)
    return InverseNorms(main=1 / main, biased=1 / biased)


def distance_weighted(pair: Pair) -> Total:
    u = distance(pair.cos)
    u *= pair.norms.main
    denominator = op.multiply_add(distance(pair.guide_cos), pair.norms.biased, u)  # u + v
    denominator += EPSILON
    return weighted_e(op.divide_views(u, denominator), pair)


BY_DISTANCE = PairLoss(
    "wcl_distance",
    first_pass=Pass(distance_norms, ignored_at=math.inf, per_encoder=True),
    norms=norms_of_distances,
    sums=Pass(distance_weighted, rescale=rescale_total),
    epilogue=debiased_cross_entropy,
    slopes=Total,
    options=DebiasedOptions,
)
