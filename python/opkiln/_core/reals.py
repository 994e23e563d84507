"""Floats that may differ between the calls of one plan, such as a scale that follows the length.

A planner can compare one, and pass it on to a kernel or a call. Any arithmetic ties the plan to its
value, as a register holds only the float's bits.
"""

import operator
import struct
from collections.abc import Callable
from typing import Any

from opkiln._core.symbols import Float32, Symbol
from opkiln._native import Operation


def _bits_of(value: "Real | float") -> Any:
    if isinstance(value, Real):
        return value.bits
    return struct.unpack("q", struct.pack("d", value))[0]


def _comparison(operation: Operation, in_python: Callable[..., bool]) -> Callable[..., Any]:
    def compare(real: "Real", a: "Real | float", b: "Real | float") -> Symbol:
        program = real.bits.program
        holds = in_python(*(each.example if isinstance(each, Real) else each for each in (a, b)))
        return Symbol(program, program.record(operation, _bits_of(a), _bits_of(b)), int(holds))

    return compare


_less = _comparison(Operation.FLOAT_LESS, operator.lt)
_at_most = _comparison(Operation.FLOAT_AT_MOST, operator.le)


def _tying(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, b: function(float(a), b), lambda a, b: function(b, float(a))


class Real:
    def __init__(self, bits: Symbol) -> None:
        self.bits = bits

    @property
    def example(self) -> float:
        return float(struct.unpack("d", struct.pack("q", self.bits.example))[0])

    def narrowed(self) -> Float32:
        """Returns the value for a kernel's float field."""
        return Float32(self.bits.program.record(Operation.NARROW, self.bits, self.bits))

    def __lt__(self, other: float) -> Any:
        return _less(self, self, other)

    def __gt__(self, other: float) -> Any:
        return _less(self, other, self)

    def __le__(self, other: float) -> Any:
        return _at_most(self, self, other)

    def __ge__(self, other: float) -> Any:
        return _at_most(self, other, self)

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, Real | int | float) and (self <= other) & (self >= other)  # type: ignore[operator]

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> "Real":
        return Real(self.bits & (2**63 - 1))

    __add__, __radd__ = _tying(operator.add)
    __sub__, __rsub__ = _tying(operator.sub)
    __mul__, __rmul__ = _tying(operator.mul)
    __truediv__, __rtruediv__ = _tying(operator.truediv)
    __pow__, __rpow__ = _tying(operator.pow)

    def __neg__(self) -> float:
        return -float(self)

    def __float__(self) -> float:
        int(self.bits)
        return self.example

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, style: str) -> str:
        return format(float(self), style)
