"""What a loss is made of. The files in `losses/` are written in these terms, and both fast back ends run them.

A loss sums some *terms* over each anchor's candidates, and a *last step* turns the sums into the anchor's loss.
Its functions are element-wise, and use only arithmetic, named tuples, numbers, `op` and one another. They run as
they are on PyTorch tensors, and `translate` compiles the same source for Triton. The loops around them own the
masks, the weights, the running peaks, the sums and the count of candidates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

Value = Any  # a number, a PyTorch tensor or a Triton one
Record = Any  # a named tuple of values

LN2 = math.log(2)
LOG2E = 1 / LN2
NO_PEAK = -1e30  # the peak of an empty sum; finite, so that differences of peaks are never NaN


class Nothing(NamedTuple):
    """The options or the norms of a loss that has none."""


class Pair(NamedTuple):
    """An anchor and a candidate. The *guide* is a second encoder that gets no gradient, such as WCL's biased one."""

    cos: Value
    guide_cos: Value
    positive: Value  # the cosine of the anchor's positive
    logit: Value  # scale · cos + bias
    exponent: Value  # log₂ e
    e: Value  # exp(scale · cos), in units of the anchor's peak
    guide_e: Value  # the same under the guide, in units of its own peak
    alike: Value  # 1 if the two have one id and otherwise 0, in a loss with `by_id`
    column: Value  # the candidate's index
    norms: Record  # what the first pass found for the anchor, in a loss with two
    options: Record


class Peaks(NamedTuple):
    """Base-2 logits, one for each encoder."""

    main: Value
    guide: Value


class Anchor(NamedTuple):
    """What a last step knows besides the sums."""

    positive: Value  # the logit of its positive
    peak: Value  # the logit at which `Pair.e` is 1
    candidates: Value  # N: how many pairs were summed
    scale: Value  # 1/t
    options: Record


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


@dataclass(frozen=True, eq=False)
class Pass:
    """One sweep over the pairs. It takes its name, in tile tables and profiles, from `terms`."""

    terms: Callable[[Pair], Record]
    # The sums once the anchor's peaks have risen: (sums, old peaks − new peaks, options). A pass that has this
    # finds the peaks that keep `Pair.e` finite, and a later pass keeps them.
    rescale: Callable[[Record, Peaks, Record], Record] | None = None
    guide_peak: bool = False  # `Pair.guide_e` is used, and needs a peak too
    ignored_at: float = -math.inf  # the cosine at which every term is 0: the loops give it to the pairs they leave out
    picks: bool = False  # instead of summing, keep the `column` with the largest `key`
    reads_options: bool = False
    per_encoder: bool = False  # its two terms are one function, of the main encoder's pair and then of the guide's

    @property
    def name(self) -> str:
        return self.terms.__name__


LOSSES: dict[str, "PairLoss"] = {}  # every PairLoss by name, which is how an operator's arguments carry one


@dataclass(frozen=True, eq=False)
class PairLoss:
    name: str
    sums: Pass
    last_step: Callable[[Record, Anchor], Outcome]
    slopes: Any = Nothing  # the type of `Outcome.slopes`; `Nothing` if there is no gradient
    options: Any = Nothing  # a named tuple of numbers that are not negative
    first_pass: Pass | None = None
    norms: Callable[[Record], Record] | None = None  # from the first pass's sums to `Pair.norms`
    counts: bool = False  # the last step reads `Anchor.candidates`
    by_id: bool = False  # pairs with one id stay in the sums, as `Pair.alike`
    fixed_slopes: Record = None  # the slopes, if they are known before the sums: one sweep can then do it all
    steepness: Callable[[Record], Value] = lambda options: 1.0  # the highest power of `Pair.e` in the last pass

    def __post_init__(self) -> None:
        if unknown := set(self.slopes._fields) - set(returned_type(self.sums.terms)._fields):
            raise ValueError(f"the slopes of {self.name} must be named after its terms, got {sorted(unknown)}")
        LOSSES[self.name] = self

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (self.sums,) if self.first_pass is None else (self.first_pass, self.sums)

    @property
    def exponential(self) -> bool:
        """Whether the terms use `Pair.e`."""
        return self.sums.rescale is not None or (self.first_pass is not None and self.first_pass.rescale is not None)

    @property
    def norms_type(self) -> Any:
        return Nothing if self.norms is None else returned_type(self.norms)
