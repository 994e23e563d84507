"""Runs updates over many tensors: every check first, and then every launch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opkiln import _native, _placement
from opkiln._core import overlap, tensor_reader
from opkiln._multi_tensor import errors, grad_norm
from opkiln._multi_tensor.job import Job
from opkiln._multi_tensor.update import PARAM, Rule, Update


class _Copy(NamedTuple):
    """Stands in for a tensor whose strides the kernel cannot follow, or that is lazy."""

    original: torch.Tensor
    copy: torch.Tensor
    written: bool


@functools.cache
def _written_columns(rule: Rule, count: int) -> tuple[int, ...]:
    return tuple(filter(rule.writes, range(count)))


@functools.cache
def _read_only_bits(rule: Rule, count: int) -> int:
    return sum(1 << column for column in range(count) if not rule.writes(column))


def _batch(batcher: _native.Batcher, update: Update) -> tuple[list[_native.Batch], list[int]]:
    """Returns the regular rows in batches, and the indices of the others."""
    counts, origins = update.step_counts, update.origins
    options = update.host_only, update.rule.group_size
    read_only = _read_only_bits(update.rule, len(update.columns))
    return batcher.add(update.columns, read_only, counts, origins, *options)


def _restride(update: Update, copies: list[_Copy]) -> None:
    """Gives each row's tensors one dense layout, by replacing some in `update.columns`."""
    for row, model in enumerate(update.columns[PARAM]):
        errors.check_row(update, row)
        if update.rule.group_size or not overlap.footprint(model).is_dense:
            model = model.new_empty(model.shape, device="meta")
        for column, tensors in enumerate(update.columns):
            tensor = tensors[row]
            strides = (tensor.size(1), 1) if update.rule.holds_scales(column) else model.stride()
            if tensor.stride() != strides or errors.is_lazy(tensor):
                copy = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
                copies.append(_Copy(tensor, copy, update.rule.writes(column)))
                tensors[row] = copy


def _plan(batcher: _native.Batcher, update: Update, copies: list[_Copy]) -> list[Job]:
    """Returns a job for each device."""
    jobs: dict[_placement.Placement | None, Job] = {}
    batches, irregular = _batch(batcher, update)
    parts = [(update, batches)]
    if irregular:
        rest = update.of_rows(irregular)
        _restride(rest, copies)
        batches, unreadable = _batch(batcher, rest)
        if unreadable:
            name = rest.name_parameter(unreadable[0])
            raise TypeError(f"torch does not give the address of {name}, or of its state.")
        parts.append((rest, batches))

    for part, batches in parts:
        for batch in batches:
            place = batch.placement
            if place not in jobs:
                jobs[place] = Job(update, place, part.columns[PARAM][batch.first_row])
            jobs[place].add(part, batch)
    return list(jobs.values())


def _refuse_capture_of_host_work(jobs: Sequence[Job]) -> None:
    places = {job.place for job in jobs}
    if None not in places:
        return
    for place in places:
        if place is not None and place.device.driver.is_capturing(place.ordinal, place.stream):
            raise ValueError(
                "A graph cannot replay the update of CPU parameters; give them an optimizer of "
                "their own, and step it outside the capture."
            )


def run_updates(updates: Sequence[Update]) -> list[Job]:
    """Runs the updates. If a check fails, none has begun.

    A GPU's share is queued on its current stream, and the CPU's runs on torch's number of threads.
    """
    batcher = _native.Batcher(tensor_reader.READER, _placement.placement)
    jobs: list[Job] = []
    copies: list[_Copy] = []
    for update in updates:
        jobs += _plan(batcher, update, copies)
    for each in copies:
        if each.original.numel() > 0 and not each.original._is_zerotensor():
            span = overlap.footprint(each.original)
            batcher.add_extent(span.begin, span.end - span.begin, each.written)
    if batcher.has_overlap():  # Views with gaps may yet pass through each other.
        errors.check_apart(updates)
    _refuse_capture_of_host_work(jobs)
    jobs.sort(key=lambda job: job.place is None)  # GPUs go first, to overlap with the host's work.

    clips = jobs and jobs[0].update.step.max_grad_norm is not None
    grad_squares = grad_norm.squared(jobs) if clips else None
    for job in jobs:
        job.prepare(grad_squares)
    for job in jobs:
        job.run()

    if copies:
        with torch.inference_mode():  # Elsewhere, writing a tensor made in this mode is an error.
            for each in copies:
                if each.written:
                    each.original.detach().copy_(each.copy)
    # Version counters are bumped last, while the GPU is already at work.
    for update in updates:
        columns = update.all_columns()
        written = [columns[each] for each in _written_columns(update.rule, len(columns))]
        if not update.marks_parameters:
            del written[PARAM]
        tensor_reader.mark_written(written)
    return jobs
