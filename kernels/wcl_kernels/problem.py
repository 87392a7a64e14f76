"""What one call asks for, as both fast back ends see it: which rows meet which, and where their numbers live.

All embeddings become rows of one matrix of *operands*, in up to three *sides*: the first input (with the second
alternating in it, for two views), the second input, and the extra negatives. A matrix of *stats* has a column for
each of those rows.

Across ranks there are two ways. In one, the matrices hold the whole batch, and a rank sweeps its *own* rows of each
side against all others. In the other, it has *one rectangle*: its own anchors, which are all that its first side holds,
against all candidates. It then works out a part of every candidate's gradient, and sends that to the row's *home*.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcl_kernels.expression import Step, Ties, ties_of
from wcl_kernels.maths import LOSSES, SQUARES_BOUNDED_TO, Pass, Record, RowMax, Value

Scalar = float | Tensor

LEAST_BOUNDED_SCALE = 0.1  # from here, operands scaled by √(log₂e / t) stay clear of float16's subnormals
STEEP_FROM = 5.0


class Layout(NamedTuple):
    views: int = 1  # 2 if the second input holds another view of each sample, and its rows are anchors too
    symmetric: bool = False  # the candidates are the anchors themselves
    directions: int = 1  # 2 if the candidates are anchors too, against the first input
    in_batch: bool = True  # False if only the extra negatives are candidates
    paired: bool = True  # False if the anchors have no positives, and there is no second input
    targeted: bool = False  # the second input holds copies of some of the extra negatives: see `targets`

    @property
    def has_second_side(self) -> bool:
        return self.paired and not self.symmetric


TWO_VIEWS = Layout(views=2, symmetric=True)
ONE_SET = Layout(symmetric=True)
TOWERS = Layout()
BOTH_TOWERS = Layout(directions=2)
RECTANGLE = Layout(in_batch=False, paired=False)
TARGETS = Layout(in_batch=False, targeted=True)  # on one rank only


class PerInput(NamedTuple):
    """An entry for each thing that can have a gradient: this rank's tensor, its gradient, or whether it needs one."""

    first: Any
    second: Any
    negatives: Any
    scale: Any
    bias: Any
    candidate_bias: Any


class Request(NamedTuple):
    """What a call asks for, apart from its tensors and numbers."""

    loss: str
    layout: Layout
    backend: str
    exact: bool
    reduction: str
    normalize: bool
    inverted: bool  # `Numbers.scale` is a temperature: the scale is its inverse
    steps: tuple[Step, ...]  # of the weight function, if there is one
    wanted: PerInput  # which gradients
    workspace: int | None  # the most bytes of kept cosines; None for the default
    one_rectangle: bool  # it spans ranks, and the first input holds only this rank's rows

    @property
    def allows_early(self) -> bool:
        """Under "mean" or "sum" the upstream gradient is one factor, so the grad_accs need not wait for it."""
        return self.reduction != "none" and any(self.wanted) and not self.wanted.candidate_bias

    @property
    def ties(self) -> Ties:
        return Ties(main=True, guide=False) if "is_copy" in LOSSES[self.loss].reads else ties_of(self.steps)


class Inputs(NamedTuple):
    """A call's tensors."""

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
    negative_mask: Tensor | None = None  # of each sample's own negatives, which never reach a back end
    values: Tensor | None = None  # [samples, n], for the weight function
    target: Tensor | None = None  # for each sample, the index of its positive among the negatives
    candidate_bias: Tensor | None = None  # added to each negative's logit

    def main(self) -> "BySide":
        return BySide(self.first, self.second, self.negatives)

    def guides(self) -> "BySide":
        return BySide(self.guide_first, self.guide_second, self.guide_negatives)

    def with_embeddings(self, main: Any, guides: Any) -> "Inputs":
        first, second, negatives = main
        replaced = self._replace(first=first, second=second, negatives=negatives)
        return replaced._replace(guide_first=guides[0], guide_second=guides[1], guide_negatives=guides[2])


class Numbers(NamedTuple):
    scale: Scalar
    bias: Scalar
    options: Record
    constants: tuple[float, ...]  # of the weight function


class Share(NamedTuple):
    """This rank's rows of an input."""

    start: int
    size: int
    total: int


class Shapes(NamedTuple):
    """What a plan knows of the inputs."""

    device: torch.device
    dtypes: Any  # `Inputs` with a dtype in the place of each tensor
    samples: Share
    negatives: Share | None
    pooled: bool  # every rank's anchors meet the same extra negatives, and owe them a gradient
    ranks: int
    width: int
    guide_width: int  # 0 without a guide
    values: int  # for each anchor

    @property
    def sharded(self) -> bool:
        return self.ranks > 1

    @property
    def float_dtype(self) -> torch.dtype:
        """Of the stats and the loss."""
        return torch.float64 if torch.float64 in self.dtypes else torch.float32


class Regime(NamedTuple):
    """What a plan knows of the numbers."""

    bounded: bool  # the logits are small enough to exponentiate without subtracting a maximum
    steep: bool  # the logits are large, or unknown to the host
    stretched: bool  # it is bounded, but the slopes take up nearly all of float32's range
    dtypes: tuple[Any, ...]  # of the scale, the bias and the options; None for one that is no tensor


def regime_of(request: Request, shapes: Shapes, numbers: Numbers) -> Regime:
    scale, loss = numbers.scale, LOSSES[request.loss]
    dtypes = tuple([getattr(x, "dtype", None) for x in (scale, numbers.bias, *numbers.options)])
    if isinstance(scale, Tensor):
        return Regime(False, True, False, dtypes)
    scale, steepness = 1 / scale if request.inverted and scale else scale, loss.steepness(numbers.options)
    if loss.has_teacher:  # only the torch back end's operands carry the teacher's own scale
        steepness = numbers.options.teacher_scale / scale if request.backend == "torch" else math.inf
        steepness = steepness if isinstance(steepness, Tensor) else max(1.0, steepness)
    # Weights and rows that are not normalised widen the range of the sums, so those track their maxima.
    weighted = bool(request.steps) or shapes.dtypes.weights is not None or shapes.dtypes.candidate_bias is not None
    plain = loss.exponential and request.normalize and not weighted
    highest = SQUARES_BOUNDED_TO if shapes.device.type == "mps" else loss.bounded_to  # stretched slopes need float64
    bounded = plain and not isinstance(steepness, Tensor) and LEAST_BOUNDED_SCALE <= scale <= highest / steepness
    steep = scale > STEEP_FROM or not request.normalize
    return Regime(bounded, steep, bounded and scale > SQUARES_BOUNDED_TO, dtypes)


class RowInfo(NamedTuple):
    """The stats that come with the inputs."""

    positive: Value  # the cosine of the row's positive; NaN if anything about its sample is not finite
    guide_positive: Value
    copies: Value  # how many times the row counts as a negative
    live: Value  # 0 for a masked row, and otherwise 1


class Fingerprints(NamedTuple):
    """Equal for rows with the same numbers: see `weight_stats`."""

    own: Value
    positive: Value  # of the row's positive
    guide_own: Value
    guide_positive: Value


class Target(NamedTuple):
    """A candidate's own, or for an anchor those of its target. They take the place of a weight function's values."""

    place: Value  # among the candidates
    bias: Value


class Lengths(NamedTuple):
    """Of an operand that is not normalised. A pair's kept cosine counts in steps of the product of its two rows'."""

    step: Value
    inverse: Value


class Derivatives(NamedTuple):
    """The stats that the epilogue leaves besides the slopes. Like them, they scale with the upstream gradient."""

    ceiling: Value  # at least the size of any derivative of the anchor's loss
    by_positive: Value
    by_scale: Value
    by_bias: Value


class StatsRows(NamedTuple):
    """The row at which each record starts in the matrix of stats, after `RowInfo` at row 0."""

    lengths: int
    fingerprints: int
    values: int
    row_max: int
    norms: int
    derivatives: int
    slopes: int
    end: int


def stats_rows(request: Request, shapes: Shapes) -> StatsRows:
    loss, lengths = LOSSES[request.loss], len(RowInfo._fields)
    fingerprints = lengths + (0 if request.normalize else len(Lengths._fields))
    values = fingerprints + (len(Fingerprints._fields) if any(request.ties) else 0)
    row_max = values + (len(Target._fields) if request.layout.targeted else shapes.values)
    norms = row_max + len(RowMax._fields)
    derivatives = norms + len(loss.norms_type._fields)
    slopes = derivatives + len(Derivatives._fields)
    end = slopes + len(loss.slopes._fields)
    return StatsRows(lengths, fingerprints, values, row_max, norms, derivatives, slopes, end)


class BySide(NamedTuple):
    """An entry for each side, or None where a layout lacks the side or it has no such entry."""

    first: Any
    second: Any
    negatives: Any


def sides_needing_grad(layout: Layout, wanted: PerInput, has_negatives: bool) -> BySide:
    """Which sides need a grad_acc.

    A logit is scale · x_i·x_j, so the grad_acc of one tower also gives the scale's gradient, as Σ_i x_i·grad_acc_i.
    """
    if layout.symmetric:
        return BySide(wanted.first or wanted.second or wanted.scale, False, False)
    second = wanted.second and layout.in_batch
    first = wanted.first or (wanted.scale and (has_negatives or not second))
    return BySide(first, second, wanted.negatives)


def padded(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def side_sizes(request: Request, shapes: Shapes) -> BySide:
    """How many rows of the operands each side has, before padding."""
    layout, samples = request.layout, shapes.samples
    return BySide(
        first=samples.size if request.one_rectangle else layout.views * samples.total,
        second=samples.total if layout.has_second_side else None,
        negatives=None if shapes.negatives is None else shapes.negatives.total,
    )


class Side(NamedTuple):
    name: str
    whole: range  # rows of the operands
    own: range  # those that this rank sweeps, and has a grad_acc for
    home: range  # those that come from this rank's inputs
    first_sample: int  # the place of its first row in the batch of all ranks
    anchors: bool  # its rows have losses
    needs_grad: bool


class Sweep(NamedTuple):
    """Own rows of one side, against a block of candidates from another side or from the same."""

    rows: Side
    columns: Side
    column_range: range  # the columns that it visits
    matched: bool  # row n and column n are one sample, and that pair is left out
    ids: bool  # both sides have ids
    mutual: bool  # it covers all rows of both sides, so it can serve the columns too
    kept: bool = False  # its cosines are stored in the forward pass, and loaded in the backward one

    @property
    def symmetric(self) -> bool:
        """Half of the pairs tell all."""
        return self.mutual and self.rows is self.columns


class Problem:
    """The sides and the sweeps of a request. Each side starts at a multiple of `padding`."""

    def __init__(self, request: Request, shapes: Shapes, regime: Regime, padding: int, early: bool) -> None:
        self.request, self.shapes, self.layout, self.bounded = request, shapes, request.layout, regime.bounded
        self.stretched = regime.stretched
        self.early = early  # the forward pass makes the grad_accs too
        self.loss = LOSSES[request.loss]
        if "divide_views" in self.loss.reads and self.layout.views != 2:
            raise ValueError(
                f"the loss {request.loss} uses op.divide_views, so it needs two views; divide with / instead"
            )
        if self.loss.first_pass and self.layout.directions == 2:
            raise ValueError(f"the loss {request.loss} has two passes, so only one tower can hold its anchors")
        self.stats_rows, self.ties = stats_rows(request, shapes), request.ties
        has_ids = shapes.dtypes.ids is not None
        masks_candidates = shapes.dtypes.mask is not None and not self.layout.targeted
        self.has_copies = masks_candidates or shapes.dtypes.weights is not None
        self.uneven = self.has_copies or (has_ids and not self.loss.by_id)  # anchors differ in N
        self.height = 0  # of the operands

        def add_side(name: str, share: Share, step: int, anchors: bool, needs_grad: bool) -> Side:
            whole = range(self.height, self.height + getattr(side_sizes(request, shapes), name))
            self.height += padded(len(whole), padding)
            if request.one_rectangle and name == "first":
                return Side(name, whole, whole, whole, share.start, anchors, needs_grad)
            home = whole[step * share.start : step * (share.start + share.size)]
            return Side(name, whole, whole if request.one_rectangle else home, home, 0, anchors, needs_grad)

        layout, needs_grad = self.layout, sides_needing_grad(self.layout, request.wanted, shapes.negatives is not None)
        first, second, negatives = add_side("first", shapes.samples, layout.views, True, needs_grad.first), None, None
        if layout.has_second_side:
            second = add_side("second", shapes.samples, 1, layout.directions == 2, needs_grad.second)
        if shapes.negatives is not None:
            negatives = add_side("negatives", shapes.negatives, 1, False, needs_grad.negatives)
        self.sides = BySide(first, second, negatives)
        self.anchor_sides = [side for side in self.sides if side and side.anchors]

        # Of the samples of all ranks, those that the first side holds.
        self.first_samples = slice(first.first_sample, first.first_sample + len(first.whole) // layout.views)
        # The columns are anchors too, and each rank has summed only a part of their pairs.
        self.shares_columns = request.one_rectangle and layout.directions == 2

        self.mutual = mutual = request.one_rectangle or not shapes.sharded
        self.sweeps: list[Sweep] = []  # of the first side, one for each block of candidates
        if layout.in_batch:
            partner = second or first
            self.sweeps.append(Sweep(first, partner, partner.whole, True, has_ids, mutual))
        if negatives and negatives.whole:
            has_ids = shapes.dtypes.negative_ids is not None
            self.sweeps.append(Sweep(first, negatives, negatives.whole, False, has_ids, mutual))
        # N, where no id or weight changes it
        self.candidates = sum(len(sweep.column_range) - sweep.matched * layout.views for sweep in self.sweeps)

    def counts(self, sweep_pass: Pass) -> bool:
        """Whether a pass must count each anchor's candidates."""
        return self.uneven and sweep_pass is self.loss.sums and "candidates" in self.loss.reads

    def transposed(self, sweep: Sweep) -> Sweep:
        """The own rows of a sweep's columns, against the anchors that meet them."""
        local = sweep.columns is self.sides.negatives and not self.shapes.pooled
        return sweep._replace(
            rows=sweep.columns, columns=sweep.rows, column_range=sweep.rows.own if local else sweep.rows.whole
        )

    def forward_sweeps(self) -> list[Sweep]:
        """A sweep that is mutual also sums down its columns, if they are other anchors."""
        apart = [sweep for sweep in self.sweeps if self.layout.directions == 2 and not sweep.mutual]
        return self.sweeps + [self.transposed(sweep) for sweep in apart]

    def backward_sweeps(self, share_blocks: bool) -> list[Sweep]:
        """With `share_blocks`, a mutual sweep serves both of its sides. Otherwise each serves only its rows."""
        found = []
        for sweep in self.sweeps:
            if share_blocks and sweep.mutual:
                needed = sweep.rows.needs_grad or sweep.columns.needs_grad or self.request.wanted.candidate_bias
                found += [sweep] if needed else []
            else:
                ways = [sweep] if sweep.rows is sweep.columns else [sweep, self.transposed(sweep)]
                found += [way._replace(mutual=False) for way in ways if way.rows.needs_grad]
        return found
