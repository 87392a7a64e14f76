"""The stats that only a weight function or mining needs: the user's `values`, and what tells a copy of the positive.

A positive's cosine and a tile's are rounded differently, so comparing them would let rounding decide about a copy of
the positive. A tolerance wide enough for tensor cores would also tie rows that merely come close. So a copy is known
by a *fingerprint* of its numbers, and its cosine is replaced by the positive's.
"""

import torch
from torch import Tensor

from wcl_kernels.problem import BySide, Fingerprints, Inputs, Problem, Side

_ELEMENTS_AT_ONCE = 2**22  # limits the memory of the 64-bit words
_ODD_FACTORS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)
NO_POSITIVE = -1  # the fingerprint in the stats of a row that is a copy of no positive


def _mixed(words: Tensor) -> Tensor:
    """Scrambles 64-bit words in place."""
    for factor in _ODD_FACTORS:
        words.mul_(factor)
        words.bitwise_xor_(words >> 32)
    return words


def fingerprints(rows: Tensor) -> Tensor:
    """A 64-bit hash of each float32 or float64 row. It is an integer sum, which no order of adding can change."""
    width, bits = rows.shape[-1], torch.int32 if rows.dtype == torch.float32 else torch.int64
    by_place = _mixed(torch.arange(1, width + 1, device=rows.device))

    def of(some: Tensor) -> Tensor:
        words = some.where(some != 0, 0).view(bits) + by_place  # −0 is 0
        return _mixed(words.bitwise_xor_(words >> 32)).sum(-1)

    return torch.cat([of(some) for some in rows.detach().split(max(1, _ELEMENTS_AT_ONCE // width))])


def _columns(stats: Tensor, side: Side) -> Tensor:
    return stats[..., side.whole.start : side.whole.stop]


def _store_fingerprints(problem: Problem, embeddings: BySide, own: Tensor, of_positive: Tensor) -> None:
    """Each is stored as its place among the positives' fingerprints, which a float holds and all ranks agree on."""
    sides, dtype = problem.sides, problem.shapes.float_dtype
    rows = embeddings.second.to(dtype)
    if problem.layout.views == 2:
        rows = torch.stack([rows, embeddings.first.to(dtype)], 1).flatten(0, 1)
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
