"""A user's weight function as a list of steps, which both fast back ends evaluate.

The operations are written as a loss's maths is, so that one source serves PyTorch and Triton. The function's
numbers are not in the steps. They are run-time arguments, so a changed one needs no new kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wcl_kernels import op
from wcl_kernels.maths import Value


class WeightInputs(NamedTuple):
    """What a weight function can read of a pair."""

    cos: Value
    positive: Value
    guide_cos: Value
    guide_positive: Value


class Step(NamedTuple):
    """An operation of this module on the results of earlier steps. The last step's result is the weight."""

    operation: str
    operands: tuple[int, ...]


LEAF = "leaf"  # a step that reads one of the `WeightInputs`, or of the constants that follow them
# A smaller weight counts as 0. Sums are kept in units of the largest e that counts, and would otherwise underflow.
LEAST_WEIGHT = 1e-30


def evaluate(steps: Sequence[Step], inputs: WeightInputs, constants: Sequence[Value]) -> Value:
    leaves = (*inputs, *constants)
    results: list[Value] = []
    for operation, operands in steps:
        if operation == LEAF:
            results.append(leaves[operands[0]])
        else:
            results.append(OPERATIONS[operation](*(results[n] for n in operands)))
    return results[-1]


def add(a: Value, b: Value) -> Value:
    return a + b


def subtract(a: Value, b: Value) -> Value:
    return a - b


def multiply(a: Value, b: Value) -> Value:
    return a * b


def divide(a: Value, b: Value) -> Value:
    return a / b


def power(a: Value, b: Value) -> Value:
    return op.power(a, b)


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


def absolute(a: Value) -> Value:
    return op.abs(a)


def exp(a: Value) -> Value:
    return op.exp(a)


def log(a: Value) -> Value:
    return op.log(a)


def sqrt(a: Value) -> Value:
    return op.sqrt(a)


def sigmoid(a: Value) -> Value:
    return op.sigmoid(a)


def minimum(a: Value, b: Value) -> Value:
    return op.minimum(a, b)


def maximum(a: Value, b: Value) -> Value:
    return op.maximum(a, b)


def where(condition: Value, a: Value, b: Value) -> Value:
    return op.where(condition, a, b)


OPERATIONS = {name: value for name, value in globals().items() if getattr(value, "__module__", "") == __name__}
