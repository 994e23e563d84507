"""Plans the copies that give the kernels head sizes that are multiples of 8.

Columns of zeros change no score, and the results' extra columns are dropped.
"""

import contextlib
from collections.abc import Iterator

from opkiln._core.checks import ALIGNMENT
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import Shape, TensorSpec


def is_needed(heads: TensorSpec) -> bool:
    return bool(heads.shape[3] % ALIGNMENT)


def _shape(heads: TensorSpec) -> Shape:
    return *heads.shape[:3], heads.shape[3] + -heads.shape[3] % ALIGNMENT


def padded(plan: Plan, heads: TensorSpec) -> TensorSpec:
    if not is_needed(heads):
        return heads
    wider = plan.zeros(_shape(heads), heads.dtype)
    plan.copy(wider.narrow(3, 0, heads.shape[3]), heads)
    return wider


def copy_back(plan: Plan, heads: TensorSpec, wider: TensorSpec) -> None:
    if wider is not heads:
        plan.copy(heads, wider.narrow(3, 0, heads.shape[3]))


@contextlib.contextmanager
def writing(plan: Plan, *results: TensorSpec) -> Iterator[list[TensorSpec]]:
    """Gives each result itself, or a wider stand-in that is copied to it afterwards."""
    targets = [plan.new(_shape(each), each.dtype) if is_needed(each) else each for each in results]
    yield targets
    for result, target in zip(results, targets, strict=True):
        copy_back(plan, result, target)
