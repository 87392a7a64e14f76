"""Turning a user's weight function into steps that the fast back ends evaluate.

The function is called once with symbols in place of tensors, and each operation on them is recorded. That needs
no source text, and is repeated in every call of a loss, so a number that has changed is never stale.
"""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from wcl_fast._call import validation
from wcl_fast._call.dynamo import never_compiled, specialise_numbers_compared_with
from wcl_kernels.expression import LEAF, Step, WeightInputs
from wcl_kernels.problem import Inputs

MOST_STEPS = 200


class Weight(NamedTuple):
    steps: tuple[Step, ...]
    constants: tuple[float, ...]


NO_WEIGHT = Weight((), ())


class Readable(NamedTuple):
    """What a call gives its weight function besides the cosine."""

    positive: bool
    guide: bool
    values: int


class _Tape:
    def __init__(self, values: int) -> None:
        self.first_constant = len(WeightInputs._fields) + values  # among the leaves
        self.steps: list[Step] = []
        self.constants: list[float] = []

    def add(self, operation: str, operands: tuple[int, ...], is_condition: bool = False) -> "Symbol":
        if len(self.steps) == MOST_STEPS:
            raise ValueError(f"it has more than {MOST_STEPS} operations")
        self.steps.append(Step(operation, operands))
        return Symbol(self, len(self.steps) - 1, is_condition)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, int | float | numbers.Real):
            raise TypeError(
                f"it uses a {type(value).__name__}, where only the pair's fields and plain numbers can be used"
            )
        self.constants.append(float(value))
        return self.add(LEAF, (self.first_constant + len(self.constants) - 1,))

    def as_number(self, value: Any) -> "Symbol":
        found = self.symbol(value)
        return (
            self.add("where", (found.index, self.symbol(1).index, self.symbol(0).index))
            if found.is_condition
            else found
        )


def apply(operation: str, *values: Any, conditions: int = 0, is_condition: bool = False) -> "Symbol":
    """Record an operation. Its first `conditions` operands must be results of comparisons, and the others numbers."""
    tape = next(value for value in values if isinstance(value, Symbol)).tape
    operands = [tape.symbol(value) for value in values]
    for position, operand in enumerate(operands):
        if position < conditions and not operand.is_condition:
            raise TypeError("it uses a number where a comparison is needed; write for example (pair.cos > 0)")
        if position >= conditions and operand.is_condition:
            raise TypeError("it uses a comparison as a number; write op.where(comparison, 1.0, 0.0)")
    return tape.add(operation, tuple([operand.index for operand in operands]), is_condition)


def _method(operation: str, swapped: bool = False, **kinds: Any) -> Any:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return apply(operation, *((other, self) if swapped else (self, other)), **kinds)

    return method


class Symbol:
    """A value that differs from pair to pair."""

    __array_ufunc__ = None  # so that a numpy number on the left leaves the operation to this class

    def __init__(self, tape: _Tape, index: int, is_condition: bool) -> None:
        self.tape, self.index, self.is_condition = tape, index, is_condition

    def __add__(self, other: Any) -> "Symbol":
        return self._counting_true_as_one("add", other)

    def __mul__(self, other: Any) -> "Symbol":
        return self._counting_true_as_one("multiply", other)

    __radd__, __rmul__ = __add__, __mul__

    def _counting_true_as_one(self, operation: str, other: Any) -> "Symbol":
        """As PyTorch does beside a number. Between two comparisons, its + would mean `or`."""
        if self.is_condition and isinstance(other, Symbol) and other.is_condition:
            raise TypeError("it adds or multiplies two comparisons; combine them with & or |")
        return apply(operation, self.tape.as_number(self), self.tape.as_number(other))

    __sub__, __rsub__ = _method("subtract"), _method("subtract", swapped=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", swapped=True)
    __pow__, __rpow__ = _method("power"), _method("power", swapped=True)
    __lt__, __gt__ = _method("less", is_condition=True), _method("less", swapped=True, is_condition=True)
    __le__, __ge__ = _method("at_most", is_condition=True), _method("at_most", swapped=True, is_condition=True)
    __eq__ = _method("equal", is_condition=True)
    __and__ = _method("both", conditions=2, is_condition=True)
    __or__ = _method("either", conditions=2, is_condition=True)

    def __neg__(self) -> "Symbol":
        return apply("subtract", 0, self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return apply("abs", self)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return (self == other).__invert__()  # PyTorch 2.11 cannot compile the operator

    def __invert__(self) -> "Symbol":
        return apply("opposite", self, conditions=1, is_condition=True)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on a value that differs from pair to pair; "
            "write op.where for `if`, & and | for `and` and `or`, and op.minimum and op.maximum for min and max"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("it passes a value of the pair to a function for plain numbers; use those of wcl_fast.op")


class _SymbolicValues:
    def __init__(self, tape: _Tape, count: int) -> None:
        self._tape, self._count = tape, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, n: int) -> Symbol:
        if not -self._count <= n < self._count:
            raise IndexError(f"it reads pair.values[{n}], but the call was given {self._count} values")
        return self._tape.add(LEAF, (len(WeightInputs._fields) + n % self._count,))

    def __iter__(self) -> Iterator[Symbol]:
        return iter([self[n] for n in range(self._count)])


class _SymbolicPair:
    def __init__(self, tape: _Tape, readable: Readable) -> None:
        self._tape, self._readable = tape, readable
        self.values = _SymbolicValues(tape, readable.values)

    def __getattr__(self, name: str) -> Symbol:
        if name not in WeightInputs._fields:
            raise AttributeError(f"a pair has no {name!r}, only {', '.join(WeightInputs._fields)} and values")
        if name.startswith("guide") and not self._readable.guide:
            raise AttributeError(f"it reads pair.{name}, but the loss was given no guide")
        if name.endswith("positive") and not self._readable.positive:
            raise AttributeError(f"it reads pair.{name}, but the call was given no positive")
        return self._tape.add(LEAF, (WeightInputs._fields.index(name),))


def trace(function: Callable[[Any], Any] | None, inputs: Inputs) -> Weight:
    if function is None:
        return NO_WEIGHT
    validation.option("pair_weight", function)
    if torch.compiler.is_compiling() and not specialise_numbers_compared_with(Symbol):
        return _trace_outside_the_graph(function, inputs)
    values = 0 if inputs.values is None else inputs.values.shape[1]
    tape, readable = _Tape(values), Readable(inputs.second is not None, inputs.guide_first is not None, values)
    try:
        result = function(_SymbolicPair(tape, readable))
        if result is None:
            raise TypeError("it returns nothing")
        last = tape.as_number(result)
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        hint = "A weight function may use arithmetic, comparisons, numbers and the functions of wcl_fast.op"
        raise TypeError(f"pair_weight={name} cannot be compiled: {error}. {hint}") from error
    steps = tuple(tape.steps[: last.index + 1])
    # A plan is found by the steps alone, so they must settle how many constants there are.
    constants = [step for step in steps if step.operation == LEAF and step.operands[0] >= tape.first_constant]
    return Weight(steps, tuple(tape.constants[: len(constants)]))


@never_compiled
def _trace_outside_the_graph(function: Callable[[Any], Any], inputs: Inputs) -> Weight:
    return trace(function, inputs)
