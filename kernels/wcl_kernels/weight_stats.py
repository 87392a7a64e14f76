"""The stats that only a weight function or mining needs: the user's `values`, and what tells a copy of the positive.

A positive's cosine and a tile's are rounded differently, so comparing them would let rounding decide about a copy of
the positive. A tolerance wide enough for tensor cores would also tie rows that merely come close. So a copy is known
by a *fingerprint* of its numbers, and it ties with the positive.
"""

import functools

import torch
from torch import Tensor

from wcl_kernels.problem import BySide, Fingerprints, Inputs, Problem, Side

_WORDS_AT_ONCE = 2**23  # limits the memory of their 64-bit products
_FIRST_PLACE, _ODD_FACTOR = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
NO_POSITIVE = -1  # the fingerprint in the stats of a row that is a copy of no positive


def _random_factors(count: int, device: torch.device) -> Tensor:
    """The same in every call. The square keeps the even steps between the places from surviving the mixing."""
    factors = (torch.arange(count, device=device) + _FIRST_PLACE) * _ODD_FACTOR
    factors = factors ^ (factors >> 32)
    factors = factors * factors
    return factors ^ (factors >> 32)


def fingerprints(rows: Tensor) -> Tensor:
    """A 64-bit hash of each row: the sum of its 16-bit words, each times a random factor for its place.

    Two rows of one dtype that differ have the same with a chance of about 2⁻⁴⁹ at most. No order of adding changes it.
    """
    words = rows.shape[-1] * rows.element_size() // 2
    by_place = _random_factors(words, rows.device)

    def of(some: Tensor) -> Tensor:
        without_minus_zero = some.masked_fill(some == 0, 0).flatten()
        return (without_minus_zero.view(torch.int16).view(*some.shape[:-1], words) * by_place).sum(-1)

    parts = [of(some) for some in rows.detach().split(max(1, _WORDS_AT_ONCE // words))]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _columns(stats: Tensor, side: Side) -> Tensor:
    return stats[..., side.whole.start : side.whole.stop]


def _store_fingerprints(problem: Problem, embeddings: BySide, own: Tensor, of_positive: Tensor) -> None:
    """Each is stored as its place among the positives' fingerprints, which a float holds and all ranks agree on."""
    sides, dtype = problem.sides, functools.reduce(torch.promote_types, [x.dtype for x in embeddings if x is not None])
    rows = embeddings.second.to(dtype)
    if problem.layout.views == 2:
        both = rows.new_empty(len(rows), 2, rows.shape[1])  # with `out`, autocast leaves the dtype alone
        rows = torch.stack([rows.detach(), embeddings.first.detach()], 1, out=both).flatten(0, 1)
    positives = fingerprints(rows)
    ordered = positives.sort().values
    places = torch.searchsorted(ordered, positives)
    start = sides.first.first_sample
    _columns(of_positive, sides.first).copy_(places[start : start + len(sides.first.whole)])
    if problem.layout.views == 2:
        _columns(own, sides.first).copy_(places.view(-1, 2).flip(1).flatten())  # a row is its partner's positive
    else:
        _columns(own, sides.second).copy_(places)
    if sides.negatives:
        negatives = fingerprints(embeddings.negatives.to(dtype))
        places = torch.searchsorted(ordered, negatives).clamp_max_(len(ordered) - 1)
        _columns(own, sides.negatives).copy_(places.where(ordered[places] == negatives, NO_POSITIVE))


def store_weight_stats(problem: Problem, inputs: Inputs, stats: Tensor) -> None:
    rows = problem.stats_rows
    if inputs.values is not None:
        _columns(stats[rows.values : rows.row_max], problem.sides.first).copy_(inputs.values.T)
    if any(problem.ties):
        stored = Fingerprints(*stats[rows.fingerprints : rows.values])
        if problem.ties.main:
            _store_fingerprints(problem, inputs.main(), stored.own, stored.positive)
        if problem.ties.guide:
            _store_fingerprints(problem, inputs.guides(), stored.guide_own, stored.guide_positive)
