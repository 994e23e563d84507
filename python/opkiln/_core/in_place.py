"""Writes results into tensors that the caller owns, whatever their strides and overlaps."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from opkiln._core import checks, tensor_reader
from opkiln._core.overlap import footprint, footprints_overlap


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_contiguous() and b.is_contiguous():
        return -a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes and a.numel() > 0 < b.numel()
    return a.numel() > 0 < b.numel() and footprints_overlap(*map(footprint, (a, b)))


def repeats_itself(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and footprint(tensor).repeats_itself


def _coincide(output: torch.Tensor, other: torch.Tensor) -> bool:
    """A thread reads each element before it writes that element, so this much overlap is safe."""
    same_bytes = (output.data_ptr(), output.nbytes) == (other.data_ptr(), other.nbytes)
    return same_bytes and output.dtype == other.dtype and other.is_contiguous()


@contextlib.contextmanager
def writing(
    inputs: tuple[torch.Tensor | None, ...], *, elementwise: bool = True, **outputs: torch.Tensor
) -> Iterator[list[torch.Tensor]]:
    """Gives a contiguous tensor for each output: itself if that is safe, or else a stand-in.

    A stand-in starts out empty, unless its output is among the inputs.
    """
    for name, output in outputs.items():
        if repeats_itself(output):
            raise ValueError(
                f"{name} is written, but its elements share memory, as those of an expanded "
                "tensor do; clone it."
            )
    for (first, a), (second, b) in itertools.combinations(outputs.items(), 2):
        if overlap(a, b):
            raise ValueError(f"{first} and {second} are both written, and share memory; clone one.")

    def target(output: torch.Tensor) -> torch.Tensor:
        harms = any(
            each is not None
            and overlap(output, each)
            and not (elementwise and _coincide(output, each))
            for each in inputs
        )
        if output.is_contiguous() and not output.is_neg() and not harms:
            return output.detach()
        stand_in = checks.new_like(output)
        return stand_in.copy_(output) if any(each is output for each in inputs) else stand_in

    with torch.no_grad():
        targets = [*map(target, outputs.values())]
        yield targets
        for output, written in zip(outputs.values(), targets, strict=True):
            if written.data_ptr() != output.data_ptr():
                output.detach().copy_(written)
    tensor_reader.mark_written([list(outputs.values())])
