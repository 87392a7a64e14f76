"""The pair functions of the torch back end. `wcl_kernels.terms` has the same ones for Triton.

A function in `SUMS` reduces a tile along `dim`. One in `COEFFICIENTS` returns a fresh tile of
∂loss/∂logit. Stats arrive shaped to broadcast, so one function serves a tile's rows and its columns.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wcl_fast.engine.reductions import LN2
from wcl_kernels.sweep import NO_PEAK, WEIGHT_EPSILON, Sweep

Stats = Sequence[Tensor]


class Tile:
    """Dot products of a block of pairs under the main encoder (0) and the biased one (1)."""

    alike: Tensor  # where labels match, if there are labels

    def __init__(self, sweep: Sweep, main: Tensor, biased: Tensor | None, excluded: Tensor | None, left: int) -> None:
        self.sweep, self.excluded, self.first_candidate = sweep, excluded, left
        self.dots = [main] if biased is None else [main, biased]
        self._shared: dict[object, Tensor] = {}

    def fill_excluded(self, value: float) -> None:
        if self.excluded is not None:
            for dots in self.dots:
                dots.masked_fill_(self.excluded, value)

    def shared(self, key: object, compute: Callable[[], Tensor]) -> Tensor:
        """A tile that both directions read, and neither may write."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def logits(self, encoder: int = 0, times: float = 1.0) -> Tensor:
        dots, rate = self.dots[encoder], self.sweep.rate
        if rate is None and times == 1:
            return dots
        return self.shared(("logits", encoder, times), lambda: dots * (times if rate is None else rate * times))

    def power(self, peaks: Stats, encoder: int = 0, times: float = 1.0) -> Tensor:
        """2^(times · logit − peak), for reading only. `peaks` is empty when the logits are bounded."""
        if not peaks:
            return self.shared(("power", encoder, times), lambda: self.logits(encoder, times).exp2())
        return _exp2(self.logits(encoder, times) - peaks[0])

    def peak(self, dim: int, encoder: int = 0, times: float = 1.0) -> list[Tensor]:
        return [] if self.sweep.bounded else [_peak(self.logits(encoder, times), dim)]

    def distances(self, encoder: int) -> Tensor:
        return self.shared(("distances", encoder), lambda: (self.sweep.parameter - self.dots[encoder]).clamp_min_(0))

    def natural_logits(self) -> Tensor:
        offset = self.sweep.offset
        return self.logits(0, LN2) if offset is None else self.logits(0, LN2) + offset * LN2


def _exp2(shifted: Tensor) -> Tensor:
    """Terms too small to count are flushed to zero, because CPUs crawl on subnormal numbers."""
    return torch.threshold_(shifted, -64.0 if shifted.dtype == torch.float32 else -512.0, -math.inf).exp2_()


def _peak(logits: Tensor, dim: int) -> Tensor:
    return logits.amax(dim, keepdim=True).clamp_min_(NO_PEAK)


def _sums_then_peaks(dim: int, *terms: tuple[Tensor, Stats]) -> list[Tensor]:
    return [values.sum(dim) for values, _ in terms] + [peak.squeeze(dim) for _, peaks in terms for peak in peaks]


def _exponentials(tile: Tile, dim: int, *which: tuple[int, float]) -> list[Tensor]:
    peaks = [tile.peak(dim, *key) for key in which]
    return _sums_then_peaks(dim, *((tile.power(peak, *key), peak) for peak, key in zip(peaks, which, strict=True)))


def _tilted_sums(tile: Tile, stats: Stats, dim: int) -> list[Tensor]:
    return _exponentials(tile, dim, (0, 1 + tile.sweep.parameter), (0, tile.sweep.parameter))


def _tilted_coefficients(tile: Tile, stats: Stats) -> Tensor:
    beta = tile.sweep.parameter
    return (tile.power(stats[2:3], 0, 1 + beta) * stats[0]).addcmul_(tile.power(stats[3:], 0, beta), stats[1])


def _similarity_weighted(tile: Tile, stats: Stats) -> Tensor:
    e, f = tile.power(stats[2:3]), tile.power(stats[3:], 1)
    denominator = (f * stats[0]).add_(stats[1]).add_(e)
    share = torch.div(e, denominator, out=denominator)
    return torch.addcmul(e, share, e, out=share)


def _distance_weights(tile: Tile, stats: Stats) -> Tensor:
    u, v = ((tile.distances(n) * stats[n]).clamp_max_(1) for n in (0, 1))
    return u.div_(v.add_(u).add_(WEIGHT_EPSILON)).add_(1)


def _distance_weighted_sums(tile: Tile, stats: Stats, dim: int) -> list[Tensor]:
    peak = tile.peak(dim)
    return _sums_then_peaks(dim, (_distance_weights(tile, stats).mul_(tile.power(peak)), peak))


def _labelled_sums(tile: Tile, stats: Stats, dim: int) -> list[Tensor]:
    logits, alike = tile.logits(), tile.alike
    terms: list[tuple[Tensor, Stats]] = []
    for part in (logits.masked_fill(alike, -math.inf), logits.where(alike, -math.inf)):
        peaks = [] if tile.sweep.bounded else [_peak(part, dim)]
        terms.append((_exp2(part.sub_(peaks[0])) if peaks else part.exp2_(), peaks))
    own = logits.where(alike if tile.excluded is None else alike & ~tile.excluded, 0)
    return _sums_then_peaks(dim, *terms, (own, [torch.zeros_like(peak) for peak in peaks]))


def _labelled_coefficients(tile: Tile, stats: Stats) -> Tensor:
    alike = tile.alike
    e = tile.power([stats[4].where(alike, stats[3])] if len(stats) > 3 else [])
    return torch.addcmul(stats[2], e, stats[1]).where(alike, e * stats[0])


def _softplus(tile: Tile) -> Tensor:
    return tile.shared("softplus", lambda: F.softplus(tile.natural_logits(), threshold=40))


def _slopes(tile: Tile) -> Tensor:
    return tile.shared("slopes", lambda: tile.natural_logits().sigmoid())


def _hinge_sums(tile: Tile, stats: Stats, dim: int) -> list[Tensor]:
    excess = (tile.dots[0] - stats[0]).relu_()
    return [excess.sum(dim), excess.sign_().sum(dim)]


def _semi_hard(tile: Tile, stats: Stats, dim: int) -> list[Tensor]:
    dots = tile.dots[0]
    key, index = dots.where(dots < stats[0], -3 * tile.sweep.parameter - dots).max(dim)
    return [(index + tile.first_candidate).to(dots.dtype), key]


SUMS: dict[str, Callable[[Tile, Stats, int], list[Tensor]]] = {
    "exp": lambda tile, stats, dim: _exponentials(tile, dim, (0, 1)),
    "tilted": _tilted_sums,
    "labelled": _labelled_sums,
    "similarity_norms": lambda tile, stats, dim: _exponentials(tile, dim, (0, 2), (1, 2)),
    "similarity_weighted": lambda tile, stats, dim: [_similarity_weighted(tile, stats).sum(dim)],
    "distance_norms": lambda tile, stats, dim: [tile.distances(n).square().sum(dim) for n in (0, 1)],
    "distance_weighted": _distance_weighted_sums,
    "softplus": lambda tile, stats, dim: [_softplus(tile).sum(dim)],
    "biased_softplus": lambda tile, stats, dim: [_softplus(tile).sum(dim), _slopes(tile).sum(dim)],
    "hinge": _hinge_sums,
    "semi_hard": _semi_hard,
}

COEFFICIENTS: dict[str, Callable[[Tile, Stats], Tensor]] = {
    "exp": lambda tile, stats: tile.power(stats[1:]) * stats[0],
    "tilted": _tilted_coefficients,
    "labelled": _labelled_coefficients,
    "similarity_weighted": lambda tile, stats: _similarity_weighted(tile, stats[1:]).mul_(stats[0]),
    "distance_weighted": lambda tile, stats: (
        _distance_weights(tile, stats[1:]).mul_(tile.power(stats[3:])).mul_(stats[0])
    ),
    "softplus": lambda tile, stats: _slopes(tile) * stats[0],
    "hinge": lambda tile, stats: stats[0].where(tile.dots[0] > stats[1], 0),
}
