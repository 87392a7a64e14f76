"""The contract between a call and a back end, and the one list of steps that both back ends follow.

`tiled.plan` implements it in PyTorch, and `gpu.plan` in Triton.

Across ranks, each works out its own anchors and the gradients of its own rows. The backward pass gathers a few
numbers per anchor, from which a rank rebuilds what every other rank's loss owes to its rows. With one rectangle, it
gets that as a sum of the ranks' grad_accs instead.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from wcl_kernels.maths import DLOGIT_RANGE, LEAST_CEILING, Pass, Value
from wcl_kernels.problem import BySide, Derivatives, Inputs, Numbers, PerInput, Problem, Regime, Request, Shapes
from wcl_kernels.targets import add_to_targets, store_targets
from wcl_kernels.weight_stats import store_weight_stats

NO_GRAD_ACCS = BySide(None, None, None)
Ranges = Callable[[str], AbstractContextManager[Any]]  # names a stretch of work for a profiler


class Shards(Protocol):
    """The ranks among which the rows of an input are divided."""

    def repeated(self, times: int) -> "Shards": ...

    def gather(self, local: Tensor) -> Tensor:
        """From this rank's rows to those of all ranks."""

    def exchange(self, whole: Tensor) -> Tensor:
        """From this rank's entries for all rows, to all ranks' entries for this rank's rows: [ranks, rows, ...]."""

    def sum_scattered(self, whole: Tensor, factor: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's `whole` times its `factor`."""


class Ranks(Protocol):
    @property
    def samples(self) -> Shards | None: ...

    @property
    def negatives(self) -> Shards | None: ...


class Operands(NamedTuple):
    """What a back end makes of the inputs. It can be made again at any time."""

    main: Tensor
    guide: Tensor | None
    ids: Tensor | None
    lengths: Tensor | None  # of the rows as they were given, if the back end keeps them


@dataclass(slots=True)
class Work:
    """What the steps of one call hand on to each other."""

    operands: Operands
    numbers: Numbers
    stats: Tensor
    scalars: Tensor  # in the back end's own layout
    grad_accs: BySide = NO_GRAD_ACCS  # Σ_j dlogit_ij · operand_j for each side's own rows, as [slots, rows, width]
    cosines: Tensor | None = None  # those that the forward pass keeps for the backward one
    bias_acc: Tensor | None = None  # Σ_i dlogit_ij for each candidate, as a column, if its bias needs a gradient


class Losses(NamedTuple):
    values: Tensor
    counted: Value  # 1 for an anchor that counts in a mean


class Group(Protocol):
    """Anchors whose losses are worked out together: all of them, or one band."""

    def forward(self, sweep_pass: Pass) -> None:
        """Sum a pass's terms for each anchor."""

    def merge_columns(self, ranks: Shards) -> None:
        """In a problem that `shares_columns`, bring the ranks' sums for each column together at its home."""

    def epilogue(self) -> Losses:
        """Take the loss's epilogue, and store its derivatives in the stats."""

    def backward(self) -> None:
        """In an `early` problem, add what these anchors' losses owe to the grad_accs."""


class Plan(Protocol):
    """How a back end carries out one kind of call. It holds nothing of any single call."""

    @property
    def problem(self) -> Problem: ...

    def running(self) -> AbstractContextManager[Any]:
        """The context in which every step runs."""

    def prepare(self, inputs: Inputs, numbers: Numbers) -> Work:
        """Make the operands, and the `RowInfo` of the stats."""

    def groups(self, work: Work) -> Iterable[Group]: ...

    def reduce(self, work: Work, losses: list[Losses]) -> Tensor:
        """From the groups' losses to the call's result."""

    def backward(self, work: Work) -> None:
        """Make the grad_accs of a problem that is not `early`, and add to any `bias_acc`."""

    def anchor_operands(self, work: Work, first: Tensor) -> Tensor:
        """The operands of the first input, before any rounding."""

    def dlogit_unit(self, work: Work) -> Tensor:
        """What takes a dlogit to the derivative of the call's result."""

    def grad_acc_unit(self, work: Work) -> Tensor:
        """What takes a candidate's grad_acc to units that are the same on every rank, for an upstream gradient of 1."""

    def finish(self, work: Work, trained: PerInput, upstream: Tensor) -> PerInput:
        """From the grad_accs to the gradients of `trained`, times the one number `upstream`.

        With one rectangle, the candidates' grad_accs hold their home rows, with every rank's upstream gradient in them.
        """


class Backend(Protocol):
    """A module that makes plans. The rest tells `torch.compile` the shapes of a `Work`, before there is a plan."""

    ROW_PADDING: int

    def plan_for(self, request: Request, shapes: Shapes, regime: Regime) -> Plan: ...

    def is_early(self, request: Request, shapes: Shapes, regime: Regime) -> bool: ...

    def new_cosines(self, request: Request, shapes: Shapes, regime: Regime) -> Tensor | None:
        """An empty `Work.cosines`."""

    def padded_width(self, width: int) -> int: ...

    def scalars_size(self, request: Request) -> int: ...


def forward(plan: Plan, inputs: Inputs, numbers: Numbers, ranks: Ranks, named: Ranges) -> tuple[Tensor, Work]:
    loss, losses = plan.problem.loss, []
    with plan.running():
        with named("prepare"):
            work = plan.prepare(inputs, numbers)
            if plan.problem.request.steps or any(plan.problem.ties):
                store_weight_stats(plan.problem, inputs, work.stats)
            if plan.problem.layout.targeted:
                store_targets(plan.problem, inputs, work.stats)
        for group in plan.groups(work):
            for sweep_pass in loss.passes:
                with named(f"forward {sweep_pass.name}"):
                    group.forward(sweep_pass)
            if plan.problem.shares_columns and ranks.samples:
                group.merge_columns(ranks.samples)
            with named("epilogue"):
                losses.append(group.epilogue())
            if plan.problem.early:
                with named(f"backward {loss.sums.name}"):
                    group.backward()
        if plan.problem.early:
            _add_targets(plan, work, inputs.first)
        return plan.reduce(work, losses), work


def backward(plan: Plan, work: Work, trained: PerInput, upstream: Tensor, ranks: Ranks, named: Ranges) -> PerInput:
    problem = plan.problem
    with plan.running():
        if problem.request.reduction == "none":
            work.stats, upstream = _times_upstream(problem, work.stats, upstream, ranks)
        if problem.request.wanted.candidate_bias:
            work.bias_acc = work.stats.new_zeros(len(trained.candidate_bias), 1)
            add_to_targets(problem, work.stats, work.bias_acc, 1.0)
        if not problem.early:
            with named(f"backward {problem.loss.sums.name}"):
                plan.backward(work)
                _add_targets(plan, work, trained.first)
        if problem.request.one_rectangle:
            work.grad_accs = _sent_home(problem, work.grad_accs, plan.grad_acc_unit(work) * upstream, ranks)
        with named("finish"):
            gradients = plan.finish(work, trained, upstream)
            if work.bias_acc is None:
                return gradients
            return gradients._replace(candidate_bias=work.bias_acc[:, 0] * (plan.dlogit_unit(work) * upstream))


def _add_targets(plan: Plan, work: Work, first: Tensor) -> None:
    if plan.problem.layout.targeted and (grad_acc := work.grad_accs.negatives) is not None:
        add_to_targets(plan.problem, work.stats, grad_acc[0, :, : first.shape[1]], plan.anchor_operands(work, first))


def _times_upstream(problem: Problem, stats: Tensor, upstream: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The stats of all anchors that this rank meets with their upstream gradients multiplied in, and what is left."""
    dtype, first_row = stats.dtype, problem.stats_rows.derivatives
    stats = stats.to(torch.float64 if problem.stretched else dtype, copy=True)
    by_side = upstream.reshape(len(problem.anchor_sides), problem.layout.views, problem.shapes.samples.size)
    for side, by_view in zip(problem.anchor_sides, by_side, strict=True):
        home = stats[:, side.home.start : side.home.stop]
        home[first_row:] *= by_view.T.flatten()
        if ranks.samples and not (problem.request.one_rectangle and side is problem.sides.first):
            stats[:, side.whole.start : side.whole.stop] = ranks.samples.repeated(problem.layout.views).gather(home.T).T
    ceilings = Derivatives(*stats[first_row : problem.stats_rows.slopes]).ceiling
    factor = torch.linalg.vector_norm(ceilings, torch.inf).clamp_min_(LEAST_CEILING).div_(DLOGIT_RANGE)
    stats[first_row:] /= factor
    return stats.to(dtype), factor.to(dtype)


def _sent_home(problem: Problem, grad_accs: BySide, factor: Tensor, ranks: Ranks) -> BySide:
    """The ranks add their parts in float32: a sum in 16 bits leaves errors of 2% in the gradients."""

    def summed(name: str, shards: Shards | None) -> Tensor | None:
        if (slots := getattr(grad_accs, name)) is None:
            return None
        whole = (slots[0] if len(slots) == 1 else slots.sum(0))[: len(getattr(problem.sides, name).whole)]
        return (shards.sum_scattered(whole, factor) if shards else whole * factor)[None]

    return BySide(grad_accs.first, summed("second", ranks.samples), summed("negatives", ranks.negatives))
