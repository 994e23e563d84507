"""Plans writes into tensors that the caller owns, whatever their strides and overlaps."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from opkiln._core import overlap
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec


def _extent(spec: TensorSpec) -> tuple[int, int]:
    """Returns the addresses at which an argument's elements begin and end."""
    last = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    begin = (spec.base.address or 0) + spec.offset * spec.itemsize
    return begin, begin + (last + 1) * spec.itemsize


def may_overlap(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether the spans of memory meet. Views that interleave do so, and yet share no element."""
    if (a.base.address is None or b.base.address is None) and a.base.slot != b.base.slot:
        return False
    (a_begin, a_end), (b_begin, b_end) = _extent(a), _extent(b)
    return bool((a_begin < b_end) & (b_begin < a_end) & (a.numel() > 0) & (b.numel() > 0))


def _coincide(output: TensorSpec, other: TensorSpec) -> bool:
    """A thread reads each element before it writes that element, so this much overlap is safe."""
    is_alike = output.dtype == other.dtype and other.is_contiguous()
    return is_alike and _extent(output) == _extent(other)


def _check_writable(names: Sequence[str], outputs: Sequence[torch.Tensor]) -> None:
    named = list(zip(names, outputs, strict=True))
    for name, output in named:
        if overlap.repeats_itself(output):
            raise ValueError(
                f"{name} is written, but its elements share memory, as those of an expanded "
                "tensor do; clone it."
            )
    for (first, a), (second, b) in itertools.combinations(named, 2):
        if overlap.tensors_overlap(a, b):
            raise ValueError(f"{first} and {second} are both written, and share memory; clone one.")


@contextlib.contextmanager
def writing(
    plan: Plan,
    inputs: Sequence[TensorSpec | None],
    *,
    elementwise: bool = True,
    keeps_values: bool = False,
    **outputs: TensorSpec,
) -> Iterator[list[TensorSpec]]:
    """Gives a contiguous tensor for each output: itself if that is safe, or else a stand-in.

    A stand-in starts out empty, unless its output is among the inputs, or `keeps_values` says that
    the outputs are only partly written. Afterwards it is copied to its output, and the outputs are
    marked as written.
    """
    specs = list(outputs.values())
    if not all(each.is_contiguous() for each in specs) or any(
        itertools.starmap(may_overlap, itertools.combinations(specs, 2))
    ):
        plan.call(_check_writable, tuple(outputs), specs)

    def target(output: TensorSpec) -> TensorSpec:
        if output.is_dense() and not any(
            each is not None
            and may_overlap(output, each)
            and not (elementwise and _coincide(output, each))
            for each in inputs
        ):
            return output
        stand_in = plan.new_like(output)
        return plan.copy(stand_in, output) if keeps_values or output in inputs else stand_in

    targets = [*map(target, specs)]
    yield targets
    for output, written in zip(specs, targets, strict=True):
        if written is not output:
            plan.copy(output, written)
    plan.mark_written(*specs)
