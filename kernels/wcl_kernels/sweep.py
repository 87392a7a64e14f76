"""The description of one pass over anchors × candidates, shared by the kernels and the tiled back end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

WEIGHT_EPSILON = 1e-6  # in the denominator of WCL's weight
NO_PEAK = -1e30  # the peak of an empty sum; finite, so that differences of peaks are never NaN

Merge = Literal["add", "rescale", "pick"]


@dataclass(frozen=True)
class Side:
    """Rows `start` to `start + count` of a matrix of operands: normalised embeddings times a gain.

    `stats` holds vectors of `count` values for the pair function. None means that this side has no
    terms of its own: it receives no sums in a forward pass, and adds no coefficients in a backward one.
    """

    main: Tensor
    biased: Tensor | None
    labels: Tensor | None  # one id for each row of the whole matrix
    start: int
    count: int
    stats: tuple[Tensor, ...] | None = None

    def having(self, stats: tuple[Tensor, ...] | None) -> "Side":
        return Side(self.main, self.biased, self.labels, self.start, self.count, stats)


@dataclass(frozen=True)
class Sweep:
    """Pairs (i, j) of `rows` × `columns`, without those where i // group == j // group.

    A pair's logit, in base 2, is `rate · dot + offset`. A rate of None stands for 1 and promises
    that the logits are small enough to exponentiate without subtracting a peak.
    """

    term: str
    rows: Side
    columns: Side  # always from row 0
    group: int  # 2 for alternating views, 1 for a diagonal, 0 to keep every pair
    exact: bool
    rate: Tensor | None = None
    offset: Tensor | None = None
    parameter: float = 0.0
    symmetric: bool = False  # rows and columns are the same side, so half of the pairs tell all

    @property
    def bounded(self) -> bool:
        return self.rate is None

    def transposed(self) -> "Sweep":
        return replace(self, rows=self.columns, columns=self.rows)

    def blocks(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Square blocks that cover the pairs, or their upper triangle if the sweep is symmetric."""
        for top in range(0, self.rows.count, size):
            for left in range(top if self.symmetric else 0, self.columns.count, size):
                yield slice(top, min(top + size, self.rows.count)), slice(left, min(left + size, self.columns.count))

    def outputs(self) -> tuple[int, Merge]:
        """How many vectors a forward pass returns, and how partial results merge.

        "add" has plain sums. "rescale" has sums and then as many peaks, each sum in units of 2^peak.
        "pick" has a column index and its key, and keeps the larger key.
        """
        sums, peaked = _FORWARD[self.term]
        if self.term == "semi_hard":
            return 2, "pick"
        return (2 * sums, "rescale") if peaked and not self.bounded else (sums, "add")

    @property
    def fill(self) -> float:
        """The dot product with which an excluded pair adds nothing to a forward pass."""
        return float("inf" if self.term in ("distance_norms", "semi_hard") else "-inf")


# Forward terms: the number of sums, and whether they need a running peak when logits are unbounded.
_FORWARD = {
    "exp": (1, True),
    "tilted": (2, True),
    "labelled": (3, True),
    "similarity_norms": (2, True),
    "similarity_weighted": (1, False),
    "distance_norms": (2, False),
    "distance_weighted": (1, True),
    "softplus": (1, False),
    "biased_softplus": (2, False),
    "hinge": (2, False),
    "semi_hard": (1, False),
}


def no_result(outputs: int, merge: Merge, *shape: int, like: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, *shape] partial results that cover no pair."""
    empty = like.new_zeros(outputs, *shape, dtype=dtype)
    if merge != "add":
        empty[outputs // 2 :].fill_(NO_PEAK)  # assigning would make a tensor on the host
    return empty


def merge_parts(parts: Tensor, merge: Merge) -> Tensor:
    """Merge [outputs, parts, n] partial results to [outputs, n], in a fixed order."""
    if parts.shape[1] == 1:
        return parts[:, 0]
    if merge == "add":
        return parts.sum(1)
    values, peaks = parts.chunk(2)
    peak, where = peaks.max(1, keepdim=True)
    merged = values.gather(1, where) if merge == "pick" else (peaks - peak).exp2_().mul_(values).sum(1, keepdim=True)
    return torch.cat([merged, peak])[:, 0]
