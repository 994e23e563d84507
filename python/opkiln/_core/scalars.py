"""Turns the numbers that callers pass, such as NumPy's, into Python's own.

A plan and a saved file can then rely on `int` and `float`. Symbolic numbers
pass unchanged, because converting one would tie a graph or a plan to its present value.
"""

import numbers
import operator
from typing import Any, cast

import torch

from opkiln._core.reals import Real
from opkiln._core.symbols import Symbol


def count(name: str, value: Any) -> int:
    """Returns any type of integer as an `int`. Anything else, even 4.0, raises `ValueError`."""
    if type(value) is int or isinstance(value, (torch.SymInt, Symbol)):
        return cast(int, value)
    if isinstance(value, torch.Tensor) and torch.jit.is_tracing():  # Its sizes are tensors.
        return cast(int, value)
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}.") from None


def integer(name: str, value: Any) -> int:
    """Also takes a whole float, as `width / 2` gives, and raises `TypeError` as torch would."""
    if not isinstance(value, int) and isinstance(value, numbers.Real) and float(value) % 1 == 0:
        return int(float(value))
    try:
        return count(name, value)
    except ValueError as error:
        raise TypeError(*error.args) from None


def sizes(name: str, value: Any) -> tuple[int, ...]:
    """Returns a sequence of integers as a tuple. One integer stands for one dimension."""
    if isinstance(value, (tuple, list, range)) or (
        not isinstance(value, int) and getattr(value, "ndim", 0) > 0
    ):
        return tuple([each if type(each) is int else integer(name, each) for each in value])
    return (integer(name, value),)


def real(name: str, value: Any) -> float:
    """Returns any real number as a `float`. Text is refused, though `float` would parse it."""
    if type(value) is float or isinstance(value, (torch.SymFloat, Real)):
        return cast(float, value)
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)
