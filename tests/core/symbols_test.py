"""Arithmetic that was recorded for one call gives, natively, what Python would for any other."""

import itertools
import operator
import random

import pytest
import torch

from opkiln._core import planning, symbols

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod],
    *[operator.and_, operator.or_, operator.eq, operator.ne],
    *[operator.lt, operator.le, operator.gt, operator.ge, min, max],
    *[symbols.smaller, symbols.larger],
    lambda a, b: -a,
    lambda a, b: a << b % 70,
    lambda a, b: (a + 0).bit_length(),
    lambda a, b: a if b % 3 else b,
    lambda a, b: (a, b, 7)[b % 3],
    lambda a, b: {0: a, 1: -a}[b % 2],
]


def random_function(generator):
    steps = [
        (generator.choice(OPERATIONS), generator.randrange(4 + i), generator.randrange(4 + i))
        for i in range(8)
    ]
    constant = generator.choice([0, 1, -1, 16])

    def function(*inputs):
        values = [*inputs, constant]
        for operation, left, right in steps:
            values.append(operation(values[left], values[right]))
        return values

    return function


def outcome(function, inputs):
    try:
        return function(*inputs)
    except ZeroDivisionError:
        return "divides by zero"


@pytest.mark.parametrize("seed", range(40))
def test_any_arithmetic_is_repeated_exactly(seed):
    generator = random.Random(seed)
    function = random_function(generator)
    repeated = planning.checked_once(function)
    for _ in range(60):
        limit = 2 ** generator.choice([1, 3, 20, 63])
        inputs = [generator.randrange(-limit, limit) for _ in range(3)]
        assert outcome(repeated, inputs) == outcome(function, inputs)


def test_only_a_branch_that_goes_the_other_way_is_planned_again():
    runs = []

    @planning.checked_once
    def blocks(length):
        runs.append(None)
        return symbols.smaller(-(-length // 64), 10) if length > 0 else None

    lengths = [1, 64, 65, 10**12, 0, 3, -5]
    assert [*map(blocks, lengths)] == [1, 1, 2, 10, None, 1, None]
    assert len(runs) == 2


def test_a_size_beyond_64_bits_is_refused_and_does_not_wrap():
    square = planning.planned(lambda plan, x, size: size * size)
    assert square(torch.ones(1), 2**31) == 2**62
    with pytest.raises(ValueError, match="does not fit in 64 bits"):
        square(torch.ones(1), 2**32)


def test_floats_are_compared_and_passed_on_as_in_python():
    def function(a, b):
        tests = a < b, a <= b, a > 1, a >= b, a == b, a != b, abs(a) < 2, not a
        return [*map(bool, tests), a, b * 2 if a == 0 else None]

    repeated = planning.checked_once(function)
    values = [0.0, -0.0, 1.0, -1.5, 3e300, 5e-324, float("inf"), float("nan")]
    for pair in [*itertools.product(values, values)] * 2:
        assert repr(repeated(*pair)) == repr(function(*pair))
