"""Makes opkiln run on mock GPUs, by loading a mock runtime and replacing `placement`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from opkiln import _devices, _placement
from opkiln._core import planning
from tests.mock_device import allocations, memory, runtimes
from tests.mock_device.machine import Machine, on_host, on_interpreter


def _forget_devices() -> None:
    _devices.driver.cache_clear()
    _devices.device.cache_clear()
    planning.forget()


@contextlib.contextmanager
def mock_gpus(
    *gpus: str, seed: int = 0, library: Path | None = None, machine_code: bool = False
) -> Iterator[Machine]:
    """Within the block, this process has these GPUs, of one vendor, and has loaded nothing on them.

    Args:
        gpus: Their architectures.
        seed: Decides the order in which blocks and waves run.
        library: The stand-in library to map, if not the vendor's usual one.
        machine_code: Whether to interpret AMD's code objects, in place of the kernels' host builds.
    """
    runner = on_interpreter(allocations.of_tensor_at) if machine_code else on_host
    machine = Machine(gpus, seed, runner)
    is_nvidia = any(gpu.startswith("sm_") for gpu in gpus)
    runtime = (runtimes.Cuda if is_nvidia else runtimes.Hip)(machine)
    runtime.answer(library)

    def placement(tensor: torch.Tensor) -> _placement.Placement | None:
        device = memory.device_of(tensor)
        if device is None:
            return None
        return _placement.Placement(runtime.vendor, device, machine.thread.streams.get(device, 0))

    real_placement, _placement.placement = _placement.placement, placement
    _forget_devices()
    try:
        # Tracking devices slows every torch call, and a single GPU does not need it.
        with memory.Inheritance() if len(gpus) > 1 else contextlib.nullcontext():
            yield machine
    finally:
        _placement.placement = real_placement
        _forget_devices()
