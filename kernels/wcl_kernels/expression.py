"""A user's weight function as a list of steps, which both fast back ends evaluate.

The operations are written as a loss's maths is, so that one source serves PyTorch and Triton. The function's
numbers are not in the steps. They are run-time arguments, so a changed one needs no new kernel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from wcl_kernels import op
from wcl_kernels.maths import Value


class WeightInputs(NamedTuple):
    """What a weight function can read of a pair."""

    cos: Value
    positive: Value
    guide_cos: Value
    guide_positive: Value


class Step(NamedTuple):
    """One of `OPERATIONS` on the results of earlier steps. The last step's result is the weight."""

    operation: str
    operands: tuple[int, ...]


class Ties(NamedTuple):
    """Under which encoders a weight function could tell a copy of the positive from a row that is very near it."""

    main: bool
    guide: bool


LEAF = "leaf"  # a step that reads one of the `WeightInputs`, or of the anchor's values and the constants after them
# A smaller weight, the function's times the candidate's, counts as 0. Sums are kept in units of their largest
# term, in which the e of such a pair could overflow.
LEAST_WEIGHT = 1e-30


def _is_smooth_and_positive(steps: Sequence[Step]) -> bool:
    """Such a function has no jump, corner or zero at which rounding could decide anything."""

    def is_smooth(step: Step) -> bool:
        if step.operation == "divide":
            return steps[step.operands[1]].operation == LEAF
        return step.operation in (LEAF, "add", "subtract", "multiply", "exp", "sigmoid")

    return all(map(is_smooth, steps)) and steps[-1].operation in ("exp", "sigmoid")


def ties_of(steps: Sequence[Step]) -> Ties:
    if not steps or _is_smooth_and_positive(steps):
        return Ties(False, False)
    leaves = {step.operands[0] for step in steps if step.operation == LEAF}
    reads = WeightInputs(*[n in leaves for n in range(len(WeightInputs._fields))])
    return Ties(reads.cos and reads.positive, reads.guide_cos and reads.guide_positive)


def evaluate(steps: Sequence[Step], inputs: WeightInputs, values: Sequence[Value], constants: Sequence[Value]) -> Value:
    leaves = (*inputs, *values, *constants)
    results: list[Value] = []
    for operation, operands in steps:
        if operation == LEAF:
            results.append(leaves[operands[0]])
        else:
            results.append(OPERATIONS[operation](*(results[n] for n in operands)))
    return results[-1]


def usable_weights(results: Tensor, weighed: Tensor) -> Tensor:
    """The pairs' weights: NaN where they are negative, and 0 where they are tiny or the pair is not `weighed`."""
    return results.masked_fill(results < LEAST_WEIGHT, 0).where(results >= 0, math.nan).where(weighed, 0)


def add(a: Value, b: Value) -> Value:
    return a + b


def subtract(a: Value, b: Value) -> Value:
    return a - b


def multiply(a: Value, b: Value) -> Value:
    return a * b


def divide(a: Value, b: Value) -> Value:
    return a / b


def less(a: Value, b: Value) -> Value:
    return a < b


def at_most(a: Value, b: Value) -> Value:
    return a <= b


def equal(a: Value, b: Value) -> Value:
    return a == b


def both(a: Value, b: Value) -> Value:
    return a & b


def either(a: Value, b: Value) -> Value:
    return a | b


def opposite(a: Value) -> Value:
    return a == 0


_OWN = (add, subtract, multiply, divide, less, at_most, equal, both, either, opposite)
FROM_OP = ("abs", "exp", "log", "maximum", "minimum", "power", "sigmoid", "sqrt", "where")
OPERATIONS = {function.__name__: function for function in _OWN} | {name: getattr(op, name) for name in FROM_OP}
