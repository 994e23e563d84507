"""Finds the CPU kernels for an instruction set, with the interface of `_devices.Device`."""

import functools

from opkiln import _native


class Cpu:
    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self._find = functools.cache(functools.partial(_native.cpu_kernel, instruction_set))

    def kernel(self, family: str, name: str) -> _native.Kernel:
        del family  # The CPU kernels of every family are in the core library.
        return self._find(name)


BEST = Cpu(_native.cpu_instruction_sets()[0])
