"""What one call has to compute, as both fast back ends see it: which rows meet which, and where their numbers live.

All embeddings become rows of one matrix of *operands*, in up to three *sides*: the first input (with the second
alternating in it, for two views), the second input, and the extra negatives. A matrix of *stats* has a column for
each of those rows. Across ranks the matrices hold the whole batch, and a rank works out only its *own* rows.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_kernels.expression import Step
from wcl_kernels.maths import LOSSES, PairLoss, Peaks, Record, Value

Scalar = float | Tensor
Ranges = Callable[[str], AbstractContextManager[Any]]  # names a stretch of work for a profiler

COEFFICIENT_RANGE = 2.0**14  # the largest ∂loss/∂logit once scaled, so that two of them add up in a float16
LEAST_CEILING = 1e-30


class Layout(NamedTuple):
    views: int = 1  # 2 if the second input holds another view of each sample, and its rows are anchors too
    symmetric: bool = False  # the candidates are the anchors themselves
    directions: int = 1  # 2 if the candidates are anchors too, against the first input
    in_batch: bool = True  # False if only the extra negatives are candidates


TWO_VIEWS = Layout(views=2, symmetric=True)
ONE_SET = Layout(symmetric=True)
TOWERS = Layout()
BOTH_TOWERS = Layout(directions=2)


class Spec(NamedTuple):
    """The choices of a call that are neither tensors nor numbers."""

    loss: str
    layout: Layout
    backend: str
    exact: bool
    reduction: str
    normalize: bool
    inverted: bool  # `Numbers.scale` is a temperature: the scale is its inverse
    steps: tuple[Step, ...]  # of the weight function, if there is one


class Inputs(NamedTuple):
    """The tensors of the whole batch."""

    first: Tensor
    second: Tensor | None = None
    negatives: Tensor | None = None
    guide_first: Tensor | None = None
    guide_second: Tensor | None = None
    guide_negatives: Tensor | None = None
    mask: Tensor | None = None
    ids: Tensor | None = None
    weights: Tensor | None = None
    negative_ids: Tensor | None = None
    negative_weights: Tensor | None = None


class Numbers(NamedTuple):
    scale: Scalar
    bias: Scalar
    options: Record
    constants: tuple[float, ...]  # of the weight function


class Trained(NamedTuple):
    """An entry for each thing that can have a gradient: this rank's tensor, its gradient, or whether it needs one."""

    first: Any
    second: Any
    negatives: Any
    scale: Any
    bias: Any


class Share(NamedTuple):
    """This rank's rows of an input."""

    start: int
    size: int
    total: int


class Request(NamedTuple):
    """All that a plan depends on."""

    spec: Spec
    device: torch.device
    dtypes: tuple[Any, ...]  # of each of the inputs, the scale, the bias and the options; None if it is no tensor
    samples: Share
    negatives: Share | None
    pooled: bool  # every rank's anchors meet the same extra negatives, and owe them a gradient
    sharded: bool
    width: int
    guide_width: int  # 0 without a guide
    bounded: bool  # the logits are small enough to exponentiate without subtracting a peak
    steep: bool  # the scale is large, or unknown to the host
    wanted: Trained
    early: bool  # the forward pass makes the pulls too

    def has(self, name: str) -> bool:
        return self.dtypes[Inputs._fields.index(name)] is not None


class Given(NamedTuple):
    """The stats that come with the inputs."""

    positive: Value  # the cosine of the row's positive; NaN if anything about its sample is not finite
    guide_positive: Value
    copies: Value  # how many times the row counts as a negative
    live: Value  # 0 for a masked row, and otherwise 1


class Derivatives(NamedTuple):
    """The stats that the last step leaves besides the slopes. Like them, they scale with the upstream gradient."""

    ceiling: Value  # at least the size of any derivative of the anchor's loss
    by_positive: Value
    by_scale: Value
    by_bias: Value


class StatsRows(NamedTuple):
    """The row at which each record starts in the matrix of stats, after `Given` at row 0."""

    peaks: int
    norms: int
    derivatives: int
    slopes: int
    end: int


def stats_rows(loss: PairLoss) -> StatsRows:
    peaks = len(Given._fields)
    norms = peaks + len(Peaks._fields)
    derivatives = norms + len(loss.norms_type._fields)
    slopes = derivatives + len(Derivatives._fields)
    return StatsRows(peaks, norms, derivatives, slopes, slopes + len(loss.slopes._fields))


class BySide(NamedTuple):
    """An entry for each side, or None where a layout lacks the side or it has no such entry."""

    first: Any
    second: Any
    negatives: Any


NO_PULLS = BySide(None, None, None)


class Operands(NamedTuple):
    """What a back end makes of the inputs. It can be made again at any time."""

    main: Tensor
    guide: Tensor | None
    ids: Tensor | None
    lengths: Tensor | None  # of the rows as they were given, if the back end keeps them


class Findings(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    stats: Tensor
    scalars: Tensor
    pulls: BySide  # Σ_j coefficient_ij · operand_j for the sides' own rows, if the forward pass made them


def pulled_sides(layout: Layout, wanted: Trained, has_negatives: bool) -> BySide:
    """Which sides need their pull.

    A logit is scale · x_i·x_j, so the pulls of one tower also give the scale's gradient, as Σ_i x_i·pull_i.
    """
    if layout.symmetric:
        return BySide(wanted.first or wanted.second or wanted.scale, False, False)
    second = wanted.second and layout.in_batch
    first = wanted.first or (wanted.scale and (has_negatives or not second))
    return BySide(first, second, wanted.negatives)


def padded(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def side_sizes(layout: Layout, batch: int, negatives: int | None) -> BySide:
    return BySide(layout.views * batch, None if layout.symmetric else batch, negatives)


class Side(NamedTuple):
    name: str
    whole: range  # rows of the operands
    own: range
    anchors: bool  # its rows have losses
    pulled: bool


class Sweep(NamedTuple):
    """Own rows of one side, against a block of candidates from another side or from the same."""

    rows: Side
    columns: Side
    span: range  # the columns that it visits
    matched: bool  # row n and column n are one sample, and that pair is left out
    ids: bool  # both sides have ids
    mutual: bool  # it covers all rows of both sides, so it can serve the columns too

    @property
    def symmetric(self) -> bool:
        """Half of the pairs tell all."""
        return self.mutual and self.rows is self.columns


class Problem:
    """The sides and the sweeps of a request. Each side starts at a multiple of `padding`."""

    def __init__(self, request: Request, padding: int) -> None:
        self.request, self.spec, self.layout = request, request.spec, request.spec.layout
        self.loss = LOSSES[request.spec.loss]
        self.stats_rows = stats_rows(self.loss)
        self.has_copies = request.has("mask") or request.has("weights")
        self.uneven = self.has_copies or (request.has("ids") and not self.loss.by_id)  # anchors differ in N
        self.height = 0  # of the operands

        def add_side(name: str, share: Share, step: int, anchors: bool, pulled: bool) -> Side:
            start, own = self.height, self.height + step * share.start
            self.height += padded(step * share.total, padding)
            return Side(
                name, range(start, start + step * share.total), range(own, own + step * share.size), anchors, pulled
            )

        layout, pulled = self.layout, pulled_sides(self.layout, request.wanted, request.negatives is not None)
        first, second, negatives = add_side("first", request.samples, layout.views, True, pulled.first), None, None
        if not layout.symmetric:
            second = add_side("second", request.samples, 1, layout.directions == 2, pulled.second)
        if request.negatives is not None:
            negatives = add_side("negatives", request.negatives, 1, False, pulled.negatives)
        self.sides = BySide(first, second, negatives)
        self.anchor_sides = [side for side in self.sides if side and side.anchors]

        mutual = not request.sharded
        self.sweeps: list[Sweep] = []  # of the first side, one for each block of candidates
        if layout.in_batch:
            partner = second or first
            self.sweeps.append(Sweep(first, partner, partner.whole, True, request.has("ids"), mutual))
        if negatives and negatives.whole:
            self.sweeps.append(Sweep(first, negatives, negatives.whole, False, request.has("negative_ids"), mutual))
        # N, where no id or weight changes it
        self.candidates = sum(len(sweep.span) - sweep.matched * layout.views for sweep in self.sweeps)

    def transposed(self, sweep: Sweep) -> Sweep:
        """The own rows of a sweep's columns, against the anchors that meet them."""
        local = sweep.columns is self.sides.negatives and not self.request.pooled
        return sweep._replace(
            rows=sweep.columns, columns=sweep.rows, span=sweep.rows.own if local else sweep.rows.whole
        )

    def forward_sweeps(self) -> list[Sweep]:
        """A sweep that is mutual also sums down its columns, if they are other anchors."""
        apart = [sweep for sweep in self.sweeps if self.layout.directions == 2 and not sweep.mutual]
        return self.sweeps + [self.transposed(sweep) for sweep in apart]

    def backward_sweeps(self, share_blocks: bool) -> list[Sweep]:
        """With `share_blocks`, a mutual sweep pulls both of its sides. Otherwise each pulls only its rows."""
        found = []
        for sweep in self.sweeps:
            if share_blocks and sweep.mutual:
                found += [sweep] if sweep.rows.pulled or sweep.columns.pulled else []
            else:
                ways = [sweep] if sweep.rows is sweep.columns else [sweep, self.transposed(sweep)]
                found += [way._replace(mutual=False) for way in ways if way.rows.pulled]
        return found
