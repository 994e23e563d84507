"""A plan: the allocations, torch calls and launches that serve every call with one signature."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln import _cpu, _devices, _placement
from opkiln._core import checks
from opkiln._core import kernel as kernels
from opkiln._core.kernel import MAX_THREADS_IN_GRID, Kernel
from opkiln._core.steps import Returned, Steps
from opkiln._core.tensor_spec import Base, Shape, TensorSpec, contiguous_strides

WIDEST_ACCESS = 16  # The bytes in one vector load or store.


class Caller(enum.Enum):
    """Who runs a plan, which decides the results that are worth making."""

    EAGER = enum.auto()  # No backward pass will follow.
    AUTOGRAD = enum.auto()
    DISPATCHER = enum.auto()  # The op's schema demands a tensor for every result.


class Argument(NamedTuple):
    """A tensor among the arguments, with what the checks of its place need."""

    name: str
    spec: TensorSpec
    device: torch.device
    gpu: _devices.Device | None

    @property
    def where(self) -> str:
        return str(self.device) if self.gpu is None else f"GPU {self.gpu.index}"


def _conformed(tensor: Tensor, shape: Shape, dtype: torch.dtype, beside: Tensor) -> Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"torch gave a result of {tuple(tensor.shape)}, and not of {shape}.")
    return beside.new_empty(shape, dtype=dtype).copy_(tensor)


class Plan:
    """A planner calls these methods to add steps, which run in that order at every call."""

    def __init__(self, steps: Steps, arguments: list[Argument], caller: Caller) -> None:
        self._steps, self._arguments, self._caller = steps, arguments, caller

    def rename(self, **tensors: TensorSpec | None) -> None:
        """Gives arguments other names in errors than those of the planner's parameters."""
        names = {spec: name for name, spec in tensors.items() if isinstance(spec, TensorSpec)}
        self._arguments = [it._replace(name=names.get(it.spec, it.name)) for it in self._arguments]

    def lead_with(self, spec: TensorSpec) -> None:
        """Has errors ask for the others to be moved to this argument's device, not the first's."""
        self._arguments = sorted(self._arguments, key=lambda each: each.spec is not spec)

    @functools.cached_property
    def gpu(self) -> _devices.Device | None:
        """The GPU of the arguments, or None off a GPU. They must share a device and have memory."""
        first = self._arguments[0]
        for each in self._arguments:
            if each.gpu is not first.gpu or each.device != first.device:
                raise ValueError(
                    f"{each.name} must be on {first.where} like {first.name}, but is on "
                    f"{each.where}; move it there."
                )
            _, address, storage_offset = each.spec.base
            checks.check_memory(each.name, address or 0, storage_offset, each.spec)
        return first.gpu

    @property
    def needs_backward(self) -> bool:
        """Whether a backward pass may follow, and read what this one saves."""
        return self._caller is not Caller.EAGER

    @property
    def needs_node(self) -> bool:
        """Whether the plan itself must tell autograd of the call."""
        return self._caller is Caller.AUTOGRAD

    # Allocations. A tensor that is not returned is freed after the last step that uses it.

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        """Allocates a contiguous tensor on the device of the arguments."""
        spec = self.new_strided(shape, contiguous_strides(shape), dtype)
        return dataclasses.replace(spec, _is_contiguous=True)

    def new_like(self, spec: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
        """Allocates a contiguous tensor of the same shape."""
        return self.new(spec.shape, dtype or spec.dtype)

    def new_strided(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> TensorSpec:
        """Allocates a tensor with its axes in any order, which autograd takes for no view."""
        first, layout = self._arguments[0], (tuple(shape), tuple(strides))
        if (
            self.gpu is not None
            and first.device.type == "cuda"
            and _placement.allocate_on_current_gpu
        ):
            self._steps.current_gpu = _placement.current_gpu()
        if self._steps.current_gpu is not None and self._steps.current_gpu == first.device.index:
            made = self._steps.call(_placement.allocate_on_current_gpu, *layout, dtype)
        else:
            made = self._steps.call(Tensor.new_empty_strided, first.spec, *layout, dtype=dtype)
        return TensorSpec(Base(made.slot), dtype, *layout)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        spec = self.new(shape, dtype)
        self._steps.call(Tensor.zero_, spec)
        return spec

    def absent(self, dtype: torch.dtype) -> TensorSpec | None:
        """Returns what stands for a result that this call lacks: None, or an empty tensor."""
        return self.new((0,), dtype) if self._caller is Caller.DISPATCHER else None

    # Torch's work.

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Returned:
        """Calls a function with the real tensors and numbers, without gradients.

        For a result that a kernel will read, allocate it and pass it as `out`.
        """
        self._steps.calls_torch = True
        return self._steps.call(function, *arguments, **keywords)

    def computed(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        function: Callable[..., Any],
        *arguments: Any,
    ) -> TensorSpec:
        """Calls a function that allocates its own result, which saves a call to allocate it.

        The result must be a new tensor of this shape. It is copied if a mode of torch's has given
        it another dtype or other strides.
        """
        base, shape = Base(self.call(function, *arguments).slot), tuple(shape)
        spec = TensorSpec(base, dtype, shape, contiguous_strides(shape), _is_contiguous=True)
        self._steps.conform(spec, _conformed, spec, shape, dtype, self._arguments[0].spec)
        return spec

    def copy(self, destination: TensorSpec, source: TensorSpec) -> TensorSpec:
        self.call(Tensor.copy_, destination, source)
        return destination

    def dense(self, spec: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
        """Returns a contiguous tensor with these values, copying only if it must."""
        is_right = dtype in (None, spec.dtype) and spec.is_dense()
        return spec if is_right else self.copy(self.new_like(spec, dtype), spec)

    def as_rows(self, spec: TensorSpec, width: int) -> TensorSpec:
        """Returns a matrix with dense rows, copying only if it must. `width` is not zero."""
        return spec.view_as_rows(width) or self.dense(spec).view(spec.numel() // width, width)

    def aligned(self, spec: TensorSpec) -> TensorSpec:
        """Returns a tensor whose dense rows start at multiples of 16 bytes, copying if it must."""
        *strides, last_stride = spec.strides
        if not spec.is_lazy and (spec.low_bits(*strides) % WIDEST_ACCESS == 0) & (last_stride == 1):
            return spec
        return self.copy(self.new_like(spec), spec)

    def mark_written(self, *tensors: TensorSpec) -> None:
        """Bumps arguments' version counters, in case autograd has saved the old values."""
        for each in tensors:
            self._steps.bump_version(each.base.slot)

    def end_with_autograd(self, apply: Callable[..., Any], *arguments: Any) -> None:
        """Calls an autograd.Function's `apply` as the last step. See autograd_node.py."""
        self._steps.end_with_gradients(apply, *arguments)

    # Our own work.

    def kernel(self, family: str, name: str) -> Kernel:
        """Loads a kernel for the arguments' GPU, or for the CPU if they are in its memory."""
        first = self._arguments[0]
        if self.gpu is None and first.device.type != "cpu":
            raise ValueError(
                f"{first.name} must be on the CPU or on an AMD or NVIDIA GPU, but is on "
                f"{first.device}; move it there."
            )
        return kernels.load(self.gpu or _cpu.BEST, family, name)

    def has_kernel(self, family: str, name: str) -> bool:
        """Whether the arguments' GPU has a kernel that only some architectures do."""
        return self.gpu is not None and kernels.is_built_for(self.gpu, family, name)

    def launch(
        self, kernel: Kernel, blocks: int, threads: int | None = None, /, **fields: Any
    ) -> None:
        """Launches a kernel on the arguments' current stream, by default in its largest blocks.

        Every field of its struct must be named. A pointer takes a tensor or None, and an inner
        struct takes a mapping, a NamedTuple, or None for zeros.
        """
        threads = kernel.threads if threads is None else threads
        if blocks * threads > MAX_THREADS_IN_GRID:
            raise ValueError(
                f"{kernel.name} would need {blocks} blocks, which is too many; split the batch."
            )
        self._steps.launch(kernel, blocks, threads, fields)
