"""The step after the forward sweeps: the loss's epilogue, whose derivatives go into the stats."""

from torch import Tensor

from wcl_kernels.backend import Losses
from wcl_kernels.maths import LN2, Anchor, Outcome, Record, RowMax
from wcl_kernels.problem import Derivatives, RowInfo, Target
from wcl_kernels.tiled.accumulator import Accumulator, empty_accumulator
from wcl_kernels.tiled.tile import Context


def store(context: Context, row: int, record: Record, anchors: range) -> None:
    places = context.stats[row : row + len(record), anchors.start : anchors.stop]
    for place, value in zip(places.unbind(), record, strict=True):
        if isinstance(value, Tensor):
            place.copy_(value)
        elif value:
            place.fill_(value)


def epilogue(context: Context, anchors: range, acc: Accumulator | None) -> Losses:
    problem, rows, numbers = context.problem, context.problem.stats_rows, context.numbers
    info = context.record(RowInfo, 0, anchors)
    acc = acc or empty_accumulator(problem.loss.sums, info.positive)
    shifted = problem.loss.exponential and not problem.bounded
    maxima = context.record(RowMax, rows.row_max, anchors)
    row_max = maxima.main * LN2 if shifted else 0.0
    # The same way as a tile's logits, so that the rounding of the scale cancels between them.
    positive = context.logits(info.positive * context.gain_squared)
    if problem.shapes.dtypes.candidate_bias is not None:
        positive = positive + context.record(Target, rows.values, anchors).bias
    candidates = float(problem.candidates) if acc.candidates is None else acc.candidates
    anchor = Anchor(positive, row_max, candidates, numbers.scale, numbers.options, None, None)
    if "guide_positive" in problem.loss.reads:
        guide_positive = context.logits(info.guide_positive * context.gain_squared)
        anchor = anchor._replace(guide_positive=guide_positive, guide_row_max=maxima.guide * LN2)
    outcome = problem.loss.epilogue(acc.sums, anchor)

    flaw = positive - positive  # NaN unless it is finite, which an epilogue could hide behind a `where`
    masked = info.live == 0 if problem.shapes.dtypes.mask is not None else None
    if any(problem.request.wanted):
        _store_derivatives(context, anchors, acc.sums, outcome)
        derivatives = context.stats[rows.derivatives :, anchors.start : anchors.stop]
        derivatives += flaw
        if masked is not None:
            derivatives.masked_fill_(masked, 0)
    loss = flaw.add_(outcome.loss)
    if masked is None:
        return Losses(loss, outcome.counted)
    return Losses(loss.masked_fill_(masked, 0), info.live * outcome.counted)


def _store_derivatives(context: Context, anchors: range, sums: Record, outcome: Outcome) -> None:
    problem, ceiling, by_bias = context.problem, 0.0, 0.0
    if problem.request.wanted.bias or not problem.early:
        products = [slope * getattr(sums, name) for name, slope in outcome.slopes._asdict().items()]
        by_bias = sum(products, outcome.by_positive)
    if not problem.early:
        ceiling = sum(map(abs, (*products, outcome.by_positive, outcome.by_scale)))
    derivatives = Derivatives(ceiling, outcome.by_positive, outcome.by_scale, by_bias)
    store(context, problem.stats_rows.derivatives, (*derivatives, *outcome.slopes), anchors)
