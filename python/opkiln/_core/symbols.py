"""Integers that remember how they were computed, so that one plan serves many sizes.

A planner computes with symbols as it would with `int`. Each operation is recorded, and native code
repeats it for every call. An `if` on a symbol records a guard: the plan then serves only those
calls for which the test comes out the same. Whatever needs a true `int`, such as indexing a list,
records a guard on the exact value. That is always correct, but each other value needs a new plan.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from opkiln import _native
from opkiln._native import Operation

_IN_PYTHON: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.REMAINDER: operator.mod,
    Operation.SHIFT: operator.lshift,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.LESS: operator.lt,
    Operation.EQUAL: operator.eq,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
    Operation.BIT_LENGTH: lambda a, _: a.bit_length(),
}
_GUARDS = Operation.REQUIRE, Operation.FIT
_COMMUTATIVE = Operation.ADD, Operation.MULTIPLY, Operation.OR
# With these right operands, an operation gives its left one.
_NEUTRAL = {
    Operation.ADD: 0,
    Operation.SUBTRACT: 0,
    Operation.MULTIPLY: 1,
    Operation.DIVIDE: 1,
    Operation.OR: 0,
}
_INT64 = range(-(2**63), 2**63)


class Program:
    """One plan's arithmetic. Each value has a register: first the sizes, then the addresses."""

    def __init__(self, sizes: int, addresses: int) -> None:
        self._registers = sizes + addresses
        self._addresses = range(sizes, self._registers)
        self._results: dict[tuple[Operation, int, int], int] = {}
        self._needed: set[int] = set()
        self._is_closed = False

    def record(self, operation: Operation, left: "Integer", right: "Integer") -> int:
        """Returns the register of the result. No operation is recorded twice."""
        if self._is_closed:
            raise RuntimeError(
                "A size of the call that was planned has outlived its planner, as in a closure; "
                "pass it to plan.call as an argument."
            )
        return self._add(operation, self._register(left), self._register(right))

    def needed_register(self, value: "Integer | Float32") -> int:
        """Returns the register of a value that a step of the plan reads."""
        register = value.register if isinstance(value, Float32) else self._register(value)
        self._needed.add(register)
        return register

    def arithmetic(self) -> _native.Arithmetic:
        """Returns the guards, and the arithmetic that they and the steps need."""
        self._is_closed = True
        needed, kept = set(self._needed), []
        for (operation, left, right), result in reversed(self._results.items()):
            operands = () if operation is Operation.CONSTANT else (left, right)
            if result in needed or operation in _GUARDS:
                kept.append((_native.Instruction(operation, result, left, right), result, operands))
                needed.update(operands)

        from_addresses, of_sizes, of_addresses = set(self._addresses), [], []
        for instruction, result, operands in reversed(kept):
            if from_addresses.isdisjoint(operands):
                of_sizes.append(instruction)
            else:
                of_addresses.append(instruction)
                from_addresses.add(result)
        return _native.Arithmetic(of_sizes, of_addresses, self._registers)

    def _register(self, value: "Integer") -> int:
        if isinstance(value, Symbol):
            return value.register
        return self._add(Operation.CONSTANT, int(value), 0)

    def _add(self, operation: Operation, left: int, right: int) -> int:
        if (operation, left, right) not in self._results:
            self._results[operation, left, right] = self._registers
            self._registers += 1
        return self._results[operation, left, right]


class Float32(NamedTuple):
    """The bits of a float, such as a quotient of symbols. It is only good for a kernel's field."""

    register: int


def example_of(value: "Integer") -> int:
    return value.example if isinstance(value, Symbol) else value


def _ratio(program: Program, dividend: "Integer", divisor: "Integer") -> Float32:
    if example_of(divisor) == 0:
        raise ZeroDivisionError("division by zero")
    return Float32(program.record(Operation.RATIO, dividend, divisor))


def _apply(operation: Operation, left: Any, right: Any) -> Any:
    """Applies an operation to two integers, at least one of which is a symbol."""
    if operation in _COMMUTATIVE and not isinstance(left, Symbol):
        left, right = right, left
    if not isinstance(left, Symbol | int) or not isinstance(right, Symbol | int):
        return NotImplemented
    if isinstance(right, int) and right == _NEUTRAL.get(operation):
        return left
    examples = example_of(left), example_of(right)
    result = int(_IN_PYTHON[operation](*examples))
    if not all(each in _INT64 for each in (*map(int, examples), result)):
        raise ValueError(f"A size does not fit in 64 bits; {max(examples, key=abs)} is too large.")
    program = next(each for each in (left, right) if isinstance(each, Symbol)).program
    return Symbol(program, program.record(operation, left, right), result)


def _operators(operation: Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, b: _apply(operation, a, b), lambda a, b: _apply(operation, b, a)


class Symbol:
    """An integer that differs between calls. `example` is its value in the call being planned.

    A comparison gives a symbol of 0 or 1, so `&` and `|` combine several into one guard.
    """

    __slots__ = "example", "program", "register"

    def __init__(self, program: Program, register: int, example: int) -> None:
        self.program, self.register, self.example = program, register, example

    __add__, __radd__ = _operators(Operation.ADD)
    __sub__, __rsub__ = _operators(Operation.SUBTRACT)
    __mul__, __rmul__ = _operators(Operation.MULTIPLY)
    __floordiv__, __rfloordiv__ = _operators(Operation.DIVIDE)
    __mod__, __rmod__ = _operators(Operation.REMAINDER)
    __lshift__, __rlshift__ = _operators(Operation.SHIFT)
    __and__, __rand__ = _operators(Operation.AND)
    __or__, __ror__ = _operators(Operation.OR)
    __lt__, __gt__ = _operators(Operation.LESS)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbol) and other.register == self.register:
            return True
        if isinstance(other, float):
            return int(self) == other
        return _apply(Operation.EQUAL, self, other)

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def __le__(self, other: "Integer") -> Any:
        return (self > other) == 0

    def __ge__(self, other: "Integer") -> Any:
        return (self < other) == 0

    def __neg__(self) -> Any:
        return 0 - self

    def __divmod__(self, other: "Integer") -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, other: "Integer") -> Float32:
        return _ratio(self.program, self, other)

    def __rtruediv__(self, other: int) -> Float32:
        return _ratio(self.program, operator.index(other), self)

    def bit_length(self) -> Any:
        return _apply(Operation.BIT_LENGTH, self, self)

    def __bool__(self) -> bool:
        self.program.record(Operation.REQUIRE, self, self.example != 0)
        return self.example != 0

    def __index__(self) -> int:
        bool(self == self.example)
        return self.example

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.example)

    def __str__(self) -> str:
        return str(int(self))

    def __format__(self, style: str) -> str:
        return format(int(self), style)


Integer = int | Symbol


def smaller(a: int, b: int) -> int:
    """Returns `min(a, b)`, with no guard on which of the two that is."""
    is_symbolic = isinstance(a, Symbol) or isinstance(b, Symbol)
    return cast(int, _apply(Operation.MINIMUM, a, b)) if is_symbolic else min(a, b)


def larger(a: int, b: int) -> int:
    """Returns `max(a, b)`, with no guard on which of the two that is."""
    is_symbolic = isinstance(a, Symbol) or isinstance(b, Symbol)
    return cast(int, _apply(Operation.MAXIMUM, a, b)) if is_symbolic else max(a, b)
