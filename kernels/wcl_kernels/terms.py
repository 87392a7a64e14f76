"""The pair functions: all that differs between the losses' kernels.

`pair` is a tile's (main dots, biased dots, where labels match, column indices). `stats` are the
anchors' vectors, shaped to broadcast, so one function serves a tile's rows and its columns, and the
compiler shares their exponentials. `k` is (rate, offset, parameter). When BOUNDED, the dots are
already base-2 logits, and there are no peaks.

A `*_sums` function reduces along AXIS. A `*_coefficients` function returns the tile of ∂loss/∂logit
as two factors: one that depends on the stats, and one that is the same for rows and columns.
"""

from typing import Any

import triton
import triton.language as tl

from wcl_kernels import sweep

NO_PEAK = tl.constexpr(sweep.NO_PEAK)
WEIGHT_EPSILON = tl.constexpr(sweep.WEIGHT_EPSILON)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _power(dots: tl.tensor, rate: tl.tensor, stats: tl.tuple, PEAK: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tensor:
    """2^(logit − stats[PEAK])."""
    if BOUNDED:
        exponent = dots
    else:
        exponent = dots * rate - stats[PEAK]
    return tl.exp2(exponent)


@triton.jit
def _below_peak(dots: tl.tensor, rate: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """2^(logit − peak), and the peak: the tile's largest logit along AXIS."""
    peak = tl.maximum(tl.max(dots, AXIS) * rate, NO_PEAK)
    return tl.exp2(dots * rate - tl.expand_dims(peak, AXIS)), peak


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1/x for positive x, with one special-function instruction for two neighbouring columns."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    root = tl.rsqrt(even * odd)
    shared = root * root
    return tl.reshape(tl.join(odd * shared, even * shared), x.shape)


@triton.jit
def _factors(own: tl.tensor, e: tl.tensor, BOUNDED: tl.constexpr) -> tl.tuple:
    """own · e. Rows and columns have the same e unless each subtracts a peak of its own."""
    if BOUNDED:
        result = (own, e)
    else:
        result = (own * e, 1.0)
    return result


@triton.jit
def exp_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    if BOUNDED:
        result = (tl.sum(tl.exp2(pair[0]), AXIS),)
    else:
        e, peak = _below_peak(pair[0], k[0], AXIS)
        result = (tl.sum(e, AXIS), peak)
    return result


@triton.jit
def exp_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    return _factors(stats[0], _power(pair[0], k[0], stats, 1, BOUNDED), BOUNDED)


@triton.jit
def tilted_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    if BOUNDED:
        gentle = tl.exp2(pair[0] * k[2])
        result = (tl.sum(gentle * tl.exp2(pair[0]), AXIS), tl.sum(gentle, AXIS))
    else:
        steep, steep_peak = _below_peak(pair[0], k[0] * (1 + k[2]), AXIS)
        gentle, gentle_peak = _below_peak(pair[0], k[0] * k[2], AXIS)
        result = (tl.sum(steep, AXIS), tl.sum(gentle, AXIS), steep_peak, gentle_peak)
    return result


@triton.jit
def tilted_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    if BOUNDED:
        result = (stats[0] * tl.exp2(pair[0]) + stats[1], tl.exp2(pair[0] * k[2]))
    else:
        steep = _power(pair[0], k[0] * (1 + k[2]), stats, 2, BOUNDED)
        result = (stats[0] * steep + stats[1] * _power(pair[0], k[0] * k[2], stats, 3, BOUNDED), 1.0)
    return result


@triton.jit
def labelled_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    dots, alike = pair[0], pair[2]
    logits = tl.sum(tl.where(alike & (dots != float("-inf")), dots, 0.0), AXIS) * k[0]
    if BOUNDED:
        e = tl.exp2(dots)
        peaks = ()
    else:
        peaks = (
            tl.maximum(tl.max(tl.where(alike, float("-inf"), dots), AXIS) * k[0], NO_PEAK),
            tl.maximum(tl.max(tl.where(alike, dots, float("-inf")), AXIS) * k[0], NO_PEAK),
            tl.zeros_like(logits),
        )
        e = tl.exp2(dots * k[0] - tl.where(alike, tl.expand_dims(peaks[1], AXIS), tl.expand_dims(peaks[0], AXIS)))
    return (tl.sum(tl.where(alike, 0.0, e), AXIS), tl.sum(tl.where(alike, e, 0.0), AXIS), logits) + peaks


@triton.jit
def labelled_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    if BOUNDED:
        e = tl.exp2(pair[0])
    else:
        e = tl.exp2(pair[0] * k[0] - tl.where(pair[2], stats[4], stats[3]))
    return tl.where(pair[2], stats[1] * e + stats[2], stats[0] * e), 1.0


@triton.jit
def similarity_norms_sums(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    if BOUNDED:
        e, f = tl.exp2(pair[0]), tl.exp2(pair[1])
        result = (tl.sum(e * e, AXIS), tl.sum(f * f, AXIS))
    else:
        e, e_peak = _below_peak(pair[0], 2 * k[0], AXIS)
        f, f_peak = _below_peak(pair[1], 2 * k[0], AXIS)
        result = (tl.sum(e, AXIS), tl.sum(f, AXIS), e_peak, f_peak)
    return result


@triton.jit
def _similarity_weights(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AT: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    """w and e. From AT, the stats are ‖e‖/‖f‖, 1e-6·‖e‖, and the peaks of e and f."""
    e, f = _power(pair[0], k[0], stats, AT + 2, BOUNDED), _power(pair[1], k[0], stats, AT + 3, BOUNDED)
    return 1 + e * _reciprocal(e + (f * stats[AT] + stats[AT + 1])), e


@triton.jit
def similarity_weighted_sums(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    w, e = _similarity_weights(pair, stats, k, 0, BOUNDED)
    return (tl.sum(w * e, AXIS),)


@triton.jit
def similarity_weighted_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    w, e = _similarity_weights(pair, stats, k, 1, BOUNDED)
    return _factors(stats[0] * w, e, BOUNDED)


@triton.jit
def _distances(dots: tl.tensor, k: tl.tuple) -> tl.tensor:
    return tl.maximum(k[2] - dots, 0.0, tl.PropagateNan.ALL)


@triton.jit
def distance_norms_sums(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    main, biased = _distances(pair[0], k), _distances(pair[1], k)
    return tl.sum(main * main, AXIS), tl.sum(biased * biased, AXIS)


@triton.jit
def _distance_weights(pair: tl.tuple, main_scale: tl.tensor, biased_scale: tl.tensor, k: tl.tuple) -> tl.tensor:
    """The limit of 1 binds only for excluded pairs, whose distance is infinite."""
    u = tl.minimum(_distances(pair[0], k) * main_scale, 1.0, tl.PropagateNan.ALL)
    v = tl.minimum(_distances(pair[1], k) * biased_scale, 1.0, tl.PropagateNan.ALL)
    return 1 + u * _reciprocal(u + v + WEIGHT_EPSILON)


@triton.jit
def distance_weighted_sums(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    w = _distance_weights(pair, stats[0], stats[1], k)
    if BOUNDED:
        result = (tl.sum(w * tl.exp2(pair[0]), AXIS),)
    else:
        e, peak = _below_peak(pair[0], k[0], AXIS)
        result = (tl.sum(w * e, AXIS), peak)
    return result


@triton.jit
def distance_weighted_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    w = _distance_weights(pair, stats[1], stats[2], k)
    return _factors(stats[0] * w, _power(pair[0], k[0], stats, 3, BOUNDED), BOUNDED)


@triton.jit
def _softplus(logits: tl.tensor) -> tl.tuple:
    """softplus of base-2 logits in natural units, and 2^−|logit|.

    The polynomial interpolates log(1 + y)/y on [0, 1] at Chebyshev points, to a relative 5e-8.
    Unlike a hardware logarithm, it keeps the digits of a tiny result.
    """
    y = tl.exp2(-tl.abs(logits))
    ratio = ((y * 0.00512610212 - 0.0290740646) * y + 0.0775160866) * y - 0.136022476
    ratio = (((ratio * y + 0.190768807) * y - 0.24835399) * y + 0.333181217) * y - 0.49999445
    ratio = ratio * y + 0.999999966
    return tl.maximum(logits, 0.0) * LN2 + y * ratio, y


@triton.jit
def softplus_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    return (tl.sum(_softplus(pair[0] * k[0])[0], AXIS),)


@triton.jit
def biased_softplus_sums(
    pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr
) -> tl.tuple:
    logits = pair[0] * k[0] + k[1]
    values, y = _softplus(logits)
    root = tl.rsqrt(1 + y)
    return tl.sum(values, AXIS), tl.sum(tl.where(logits < 0, y, 1.0) * root * root, AXIS)


@triton.jit
def softplus_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    root = tl.rsqrt(1 + tl.exp2(pair[0] * -k[0] - k[1]))
    return stats[0], root * root


@triton.jit
def hinge_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    excess = tl.maximum(pair[0] - stats[0], 0.0, tl.PropagateNan.ALL)
    return tl.sum(excess, AXIS), tl.sum(tl.where(pair[0] > stats[0], 1.0, 0.0), AXIS)


@triton.jit
def hinge_coefficients(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, BOUNDED: tl.constexpr) -> tl.tuple:
    return tl.where(pair[0] > stats[1], stats[0], 0.0), 1.0


@triton.jit
def semi_hard_sums(pair: tl.tuple, stats: tl.tuple, k: tl.tuple, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> tl.tuple:
    """The key ranks negatives below the positive by similarity, and under them the others in reverse."""
    tl.static_assert(AXIS == 1)
    keys = tl.where(pair[0] < stats[0], pair[0], -3 * k[2] - pair[0])
    best = tl.maximum(tl.max(keys, AXIS), NO_PEAK)
    index = tl.min(tl.where(keys == best[:, None], pair[3], 2**30), AXIS)
    return index.to(tl.float32), best


SUMS: dict[str, Any] = {
    "exp": exp_sums,
    "tilted": tilted_sums,
    "labelled": labelled_sums,
    "similarity_norms": similarity_norms_sums,
    "similarity_weighted": similarity_weighted_sums,
    "distance_norms": distance_norms_sums,
    "distance_weighted": distance_weighted_sums,
    "softplus": softplus_sums,
    "biased_softplus": biased_softplus_sums,
    "hinge": hinge_sums,
    "semi_hard": semi_hard_sums,
}

COEFFICIENTS: dict[str, Any] = {
    "exp": exp_coefficients,
    "tilted": tilted_coefficients,
    "labelled": labelled_coefficients,
    "similarity_weighted": similarity_weighted_coefficients,
    "distance_weighted": distance_weighted_coefficients,
    "softplus": softplus_coefficients,
    "hinge": hinge_coefficients,
}
