"""Which pairs of an anchor and a reference row are positive, from their labels and without a matrix of them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

NO_ROW = -1
MOST_POSITIVE_PAIRS = 2**30


class LabelPairs(NamedTuple):
    """Pairs with equal labels are positive and all others negative, except that an anchor never meets itself."""

    classes: Tensor  # [A], numbered from 0
    ref_classes: Tensor  # [C]
    class_sizes: Tensor  # how many reference rows each class has
    own_rows: Tensor  # [A]: the reference row that is the anchor itself, or NO_ROW

    @classmethod
    def of(cls, labels: Tensor, ref_labels: Tensor, own_rows: Tensor | None = None) -> Self:
        distinct, numbered = torch.cat([labels, ref_labels]).unique(return_inverse=True)
        classes, ref_classes = numbered.split([len(labels), len(ref_labels)])
        own_rows = torch.full_like(classes, NO_ROW) if own_rows is None else own_rows
        return cls(classes, ref_classes, ref_classes.bincount(minlength=len(distinct)), own_rows)

    @classmethod
    def listed(cls, labels: Tensor, ref_labels: Tensor, indices: Sequence[Tensor]) -> Self | None:
        """The pairs that `(anchors, positives, anchors, negatives)` list, or None if those are only a selection.

        Each list must be in order and complete, but an anchor may lack one positive, which is then its own row.
        """
        pairs = cls.of(labels, ref_labels)
        anchors, positives, other_anchors, negatives = (torch.as_tensor(x).to(pairs.classes) for x in indices)
        lacking = pairs.positive_counts() - anchors.bincount(minlength=len(labels))
        if not (
            len(negatives) == pairs.negative_total()
            and (lacking <= 1).all()
            and pairs._are_distinct(anchors, positives, positive=True)
            and pairs._are_distinct(other_anchors, negatives, positive=False)
        ):
            return None
        # The row that is lacking is the sum of its class's row numbers, less the sum of those that are listed.
        row_numbers = torch.arange(len(ref_labels), device=labels.device)
        class_totals = torch.zeros_like(pairs.class_sizes).index_add(0, pairs.ref_classes, row_numbers)
        own_rows = class_totals[pairs.classes].index_add(0, anchors, -positives)
        return pairs._replace(own_rows=own_rows.where(lacking == 1, NO_ROW))

    def _are_distinct(self, anchors: Tensor, rows: Tensor, positive: bool) -> bool:
        """Whether the pairs are in strictly rising order, and all of the one kind."""
        rising = (anchors * len(self.ref_classes) + rows).diff() > 0
        return bool(rising.all() and ((self.classes[anchors] == self.ref_classes[rows]) == positive).all())

    def positive_counts(self) -> Tensor:
        """For each anchor."""
        return self.class_sizes[self.classes] - (self.own_rows != NO_ROW).long()

    def negative_total(self) -> int:
        return len(self.classes) * len(self.ref_classes) - int(self.class_sizes[self.classes].sum())

    def by_class(self) -> tuple[Tensor, Tensor]:
        """The reference rows in the order of their classes, and the place in that order where each class starts."""
        return self.ref_classes.argsort(stable=True), self.class_sizes.cumsum(0) - self.class_sizes

    def positives(self) -> tuple[Tensor, Tensor]:
        """The anchor and the reference row of each positive pair, in rising order."""
        if (count := int(self.positive_counts().sum())) > MOST_POSITIVE_PAIRS:
            raise ValueError(
                f"NTXentLoss has a term for each positive pair, and takes at most {MOST_POSITIVE_PAIRS:,} pairs, but "
                f"these labels make {count:,}. Use SupConLoss, whose memory is linear in the batch for any labels"
            )
        (order, class_starts), sizes = self.by_class(), self.class_sizes[self.classes]
        anchors = torch.repeat_interleave(sizes)
        shifts = class_starts[self.classes] - (sizes.cumsum(0) - sizes)  # from a place in this list to one in `order`
        rows = order[torch.arange(len(anchors), device=anchors.device) + shifts[anchors]]
        kept = rows != self.own_rows[anchors]
        return anchors[kept], rows[kept]
