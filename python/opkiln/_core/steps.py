"""Lists a plan's steps in the form that python/native/plans runs."""

import dataclasses
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opkiln import _native
from opkiln._core import structs, tensor_reader
from opkiln._core.kernel import Kernel
from opkiln._core.reals import Real
from opkiln._core.symbols import Float32, Program, Symbol, example_of
from opkiln._core.tensor_spec import TensorSpec
from opkiln._native import Operation


@dataclasses.dataclass(frozen=True)
class Returned:
    """The result of a call. A planner can only return it, or pass it to another call."""

    slot: int


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to everything in nested tuples and lists."""
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [map_leaves(function, each) for each in tree]
    if hasattr(tree, "_fields"):
        return type(tree)(*items)
    return items if isinstance(tree, list) else tuple(items)


class Steps:
    def __init__(self, program: Program, arguments: int) -> None:
        """The first slots hold the tensors among the call's arguments."""
        self.calls_torch = self._has_ended = False
        self.current_gpu: int | None = None  # It is set if the steps suit only that one.
        self._program = program
        self._arguments = self._slots = arguments
        self._steps: list[object] = []
        self._last_use: dict[int, int] = {}  # The index of the last step that needs each slot.

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Returned:
        values = self._pattern((*arguments, *keywords.values()))
        result, self._slots = self._slots, self._slots + 1
        self._add(_native.Call(function, values, tuple(keywords), self._use(result)))
        return Returned(result)

    def launch(self, kernel: Kernel, blocks: int, threads: int, fields: Mapping[str, Any]) -> None:
        arguments, patches = bytearray(kernel.arguments.size), []
        for name, field, value in structs.assign(kernel.name, kernel.arguments.fields, fields):
            if patch := self._patch(name, field, value):
                patches.append(patch)
            elif value is not None or field.format != "P":
                struct.pack_into(field.format, arguments, field.offset, value)
        grid = self._program.needed_register(blocks), self._program.needed_register(threads)
        maps = list(structs.tensor_maps(kernel.arguments.fields))
        self._add(_native.Launch(kernel.handle, *grid, bytes(arguments), patches, maps))

    def conform(self, spec: TensorSpec, repair: Callable[..., Any], *arguments: Any) -> None:
        """Has a call replace the tensor, unless that is dense, aligned, and as the spec says."""
        call = _native.Call(repair, self._pattern(arguments), (), self._use(spec.base.slot))
        dtype, size = str(spec.dtype).removeprefix("torch."), spec.numel()
        self._add(_native.Conform(call, dtype, self._program.needed_register(size)))

    def end_with_gradients(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Makes the last call with gradients on, as they were when the plan began."""
        arguments = map_leaves(self._with_slot, arguments)
        if self.calls_torch:
            self.call(torch._C._set_grad_enabled, True)
        self.call(function, *arguments)
        self._has_ended = True

    def bump_version(self, slot: int) -> None:
        if tensor_reader.READER.has_c_functions:
            self._add(_native.BumpVersion(slot))
        else:
            self.call(tensor_reader.mark_written, [[Returned(slot)]])

    def finish(self, result: Any) -> _native.Plan:
        pattern = self._pattern(result)
        steps: list[object] = []
        for index, step in enumerate(self._steps):
            unneeded = (slot for slot, last in self._last_use.items() if last == index)
            steps += step, *(_native.Free(slot) for slot in unneeded if slot >= self._arguments)
        needs = self.calls_torch, self.current_gpu
        return _native.Plan(self._program.arithmetic(), self._slots, steps, pattern, *needs)

    def defer(self) -> _native.Plan:
        """Returns a plan that leaves to Python every call that meets the guards so far."""
        return _native.Plan.deferring(self._program.arithmetic())

    def _add(self, step: object) -> None:
        if self._has_ended:
            raise TypeError("Autograd would not see a step that follows the node.")
        self._steps.append(step)

    def _use(self, slot: int) -> int:
        self._last_use[slot] = len(self._steps)
        return slot

    def _patch(self, name: str, field: structs.Field, value: Any) -> _native.Patch | None:
        """Returns how to fill in a field at each call, or None if its value is constant."""
        size, slot = struct.calcsize(field.format), None
        if field.format == "P":
            if value is None:
                return None
            if not isinstance(value, TensorSpec):
                raise TypeError(f"{name} is a pointer, and takes one of the plan's tensors.")
            slot = self._use(value.base.slot) if value.base.address is None else None
            value = (value.base.address or 0) + value.offset * value.itemsize
        elif field.format == "f":
            value = value.narrowed() if isinstance(value, Real) else value
            if not isinstance(value, Float32):
                return None
        elif not 0 <= example_of(value) < 256**size:
            raise ValueError(f"{name} cannot hold {value}; split the tensor.")
        elif isinstance(value, Symbol):
            self._program.record(Operation.FIT, value, 8 * size)
        else:
            return None
        return _native.Patch(field.offset, size, self._program.needed_register(value), slot)

    def _pattern(self, tree: Any) -> Any:
        """Returns `tree` with slots and registers in place of the values that differ by call."""
        slots: list[int] = []

        def leaf(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                raise TypeError("A plan cannot keep a tensor; pass it as an argument.")
            if isinstance(value, dict | set | slice):
                raise TypeError(f"A plan cannot see into a {type(value).__name__}; use a tuple.")
            if isinstance(value := self._with_slot(value), Returned):
                slots.append(value.slot)
                return _native.Slot(value.slot)
            if isinstance(value, Symbol | Real):
                bits = value.bits if isinstance(value, Real) else value
                return _native.Register(self._program.needed_register(bits), bits is not value)
            return value

        pattern = map_leaves(leaf, tree)
        for slot in slots:  # Each view has added a step, and the reader of them all comes next.
            self._use(slot)
        return pattern

    def _with_slot(self, value: Any) -> Any:
        """Returns the slot of a spec, and adds a step to make it if it is a view."""
        if not isinstance(value, TensorSpec):
            return value
        base, offset = Returned(value.base.slot), value.base.storage_offset + value.offset
        if not value.is_view:
            return base
        self.calls_torch = True
        return self.call(torch.Tensor.as_strided, base, value.shape, value.strides, offset)
