"""What a loss is made of. The files in `losses/` are written in these terms, and both fast back ends run them.

A loss sums some *terms* over each anchor's candidates, and an *epilogue* turns the sums into the anchor's loss.
Its functions are element-wise, and use only arithmetic, named tuples, numbers, `op` and one another. They run as
they are on PyTorch tensors, and `translate` compiles the same source for Triton. The loops around them own the
masks, the weights, the running maxima, the sums and the count of candidates.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

Value = Any  # a number, a PyTorch tensor or a Triton one
Record = Any  # a named tuple of values

LN2 = math.log(2)
LOG2E = 1 / LN2
NO_MAX = -1e30  # the largest logit of an empty sum; finite, so that differences of maxima are never NaN
DLOGIT_RANGE = 2.0**14  # the largest dlogit once scaled, so that two of them add up in a float16
LEAST_CEILING = 1e-30
# Up to these values of 1/t, a sum of exponentials fits in float32 with no maximum subtracted.
SQUARES_BOUNDED_TO = 1 / 0.035  # also a sum of their squares
SUMS_BOUNDED_TO = 1 / 0.015


class Nothing(NamedTuple):
    """The options or the norms of a loss that has none."""


class TeacherOptions(NamedTuple):
    """These make the guide a *teacher*, which has its own scale and is normalised only if the main rows are."""

    teacher_scale: Value


class Pair(NamedTuple):
    """An anchor and a candidate. The *guide* is a second encoder that gets no gradient, such as WCL's biased one."""

    cos: Value
    guide_cos: Value
    positive: Value  # the cosine of the anchor's positive
    logit: Value  # scale · cos + bias
    exponent: Value  # the base-2 logarithm of `e` below
    e: Value  # exp(scale · cos − the anchor's row_max)
    guide_e: Value  # the same under the guide, with its own maximum
    alike: Value  # 1 if the two have one id and otherwise 0, in a loss with `by_id`
    is_copy: Value  # whether the candidate has the numbers of the positive, whose cosine is rounded differently
    column: Value  # the candidate's index
    norms: Record  # what the first pass found for the anchor, in a loss with two
    options: Record


class RowMax(NamedTuple):
    """An anchor's largest base-2 logit under each encoder."""

    main: Value
    guide: Value


class Anchor(NamedTuple):
    """What an epilogue knows besides the sums."""

    positive: Value  # the logit of its positive
    row_max: Value  # the logit at which `Pair.e` is 1
    candidates: Value  # N: how many pairs were summed
    scale: Value  # 1/t
    options: Record
    guide_positive: Value  # `positive` and `row_max` under the guide
    guide_row_max: Value


class Outcome(NamedTuple):
    """An anchor's loss and its derivatives.

    The derivative of every sum is itself made of the terms, so a pair's derivative needs no function of its own:
    ∂loss/∂logit = Σ slopes.x · terms.x, over the fields x of `slopes`. Those terms must not be negative.
    """

    loss: Value
    slopes: Record
    by_positive: Value  # ∂loss/∂(the positive's logit)
    by_scale: Value = 0.0  # ∂loss/∂scale with every logit held fixed
    counted: Value = 1.0  # 0 leaves the anchor out of a mean


def returned_type(function: Callable[..., Record]) -> Any:
    return get_type_hints(function)["return"]


@functools.cache
def names_read(*functions: Callable[..., Any] | None) -> frozenset[str]:
    """The fields and globals that some functions and their helpers name. So a loss need not declare what it reads."""
    names: set[str] = set()
    for function in filter(None, functions):
        if function.__closure__ or function.__name__ == "<lambda>":
            raise ValueError(f"Triton cannot compile {function.__qualname__}: define it at the top level of a module")
        own = function.__code__.co_names
        found = {name: function.__globals__.get(name) for name in own}
        if modules := [name for name, each in found.items() if isinstance(each, types.ModuleType) and name != "op"]:
            raise ValueError(
                f"{function.__qualname__} may use no module but op: import what it needs from {modules[0]}"
            )
        helpers = [each for each in found.values() if isinstance(each, types.FunctionType)]
        names.update(own, names_read(*(helper for helper in helpers if helper is not function)))
    return frozenset(names)


@dataclass(frozen=True, eq=False)
class Pass:
    """One sweep over the pairs. It takes its name, in tile tables and profiles, from `terms`."""

    terms: Callable[[Pair], Record]
    # The sums once the anchor's maxima have risen: (sums, old maxima − new maxima, options). A pass that has this
    # finds the maxima that keep `Pair.e` finite, and a later pass keeps them.
    rescale: Callable[[Record, RowMax, Record], Record] | None = None
    ignored_at: float = -math.inf  # the cosine at which every term is 0: the loops give it to the pairs they leave out
    picks: bool = False  # instead of summing, keep the `column` with the largest `key`
    per_encoder: bool = False  # its two terms are one function, of the main encoder's pair and then of the guide's

    @property
    def name(self) -> str:
        return self.terms.__name__

    @property
    def reads(self) -> frozenset[str]:
        return names_read(self.terms, self.rescale)


LOSSES: dict[str, "PairLoss"] = {}  # every PairLoss by name, which is how an operator's arguments carry one


@dataclass(frozen=True, eq=False)
class PairLoss:
    name: str
    sums: Pass
    epilogue: Callable[[Record, Anchor], Outcome]
    slopes: Any  # the type of `Outcome.slopes`; `Nothing` if there is no gradient
    options: Any = Nothing  # a named tuple of numbers that are not negative
    first_pass: Pass | None = None
    norms: Callable[[Record], Record] | None = None  # from the first pass's sums to `Pair.norms`
    by_id: bool = False  # pairs with one id stay in the sums, as `Pair.alike`
    fixed_slopes: Record = None  # the slopes, if they are known before the sums: one sweep can then do it all
    steepness: Callable[[Record], Value] = lambda options: 1.0  # the highest power of `Pair.e` in the last pass
    bounded_to: float = SQUARES_BOUNDED_TO  # the largest steepness / t at which it needs no maxima

    def __post_init__(self) -> None:
        unknown = set(self.slopes._fields) - set(returned_type(self.sums.terms)._fields)
        before_maxima = itertools.takewhile(lambda each: each.rescale is None, self.passes)
        demands = {
            f"name its slopes after its terms, got {sorted(unknown)}": unknown,
            "give a `rescale` to the first pass that reads an exponential": any(
                each.reads & {"e", "exponent", "guide_e"} for each in before_maxima
            ),
            "have both a `first_pass` and `norms`, or neither": (self.first_pass is None) != (self.norms is None),
            "set `by_id` to read `pair.alike`": "alike" in self.sums.reads and not self.by_id,
            "name the type of its `options` to read them": "options" in self.reads and self.options is Nothing,
            "have a name of its own": self.name in LOSSES,
        }
        for demand, is_broken in demands.items():
            if is_broken:
                raise ValueError(f"the loss {self.name} must {demand}")
        LOSSES[self.name] = self

    @functools.cached_property
    def passes(self) -> tuple[Pass, ...]:
        return (self.sums,) if self.first_pass is None else (self.first_pass, self.sums)

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        return names_read(self.epilogue, self.norms).union(*(each.reads for each in self.passes))

    @functools.cached_property
    def exponential(self) -> bool:
        """Whether the terms use `Pair.e`."""
        return any(each.rescale is not None for each in self.passes)

    @property
    def has_teacher(self) -> bool:
        return self.options is TeacherOptions

    @property
    def norms_type(self) -> Any:
        return Nothing if self.norms is None else returned_type(self.norms)

    def options_of(self, sweep_pass: Pass) -> Any:
        """`Nothing` for a pass that reads none, so that losses with other options can share its kernels."""
        return self.options if sweep_pass.reads & {"options", *self.options._fields} else Nothing
