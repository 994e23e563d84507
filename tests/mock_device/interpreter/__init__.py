"""An interpreter of AMD's machine code, which is stricter than the hardware.

`disassembly` has the toolchain turn a code object into text, and the library decodes and runs that:

    instructions/  What each instruction does, in tables. Add a missing one here.
    decoder/       From an instruction's text to its operands, and to a loop over the lanes.
    machine/       A wave's registers, waits and memory, and the checks on them.
    launch.cc      The order in which blocks and waves run.
    listings.bzl   Has the build make that text ahead of time, for the wheel's code objects.
"""

from ..fault import KernelFault
from .program import Allocations, Execution, load

__all__ = ["Allocations", "Execution", "KernelFault", "run"]


def run(
    image: bytes,
    kernel: str,
    arguments: bytes,
    blocks: int,
    threads: int,
    seed: int = 0,
    allocations: Allocations | None = None,
    check_unwritten_lds: bool = True,
) -> Execution:
    """Runs a kernel to its end, with the host's memory as the GPU's.

    Args:
        image: The `.hsaco` file's bytes.
        kernel: The kernel's name.
        arguments: Its argument struct.
        blocks: The size of the grid.
        threads: The size of a block.
        seed: Decides the order in which blocks and waves run.
        allocations: The address and size of each buffer that the kernel may touch, or a function
            that finds the one with given bytes. Without them, global memory is not checked.
        check_unwritten_lds: If not, LDS that was never written reads as NaN.

    Raises:
        KernelFault: The kernel has an unknown instruction, or failed a check.
    """
    try:
        return load(image).run(
            kernel, arguments, blocks, threads, seed, allocations, check_unwritten_lds
        )
    except KernelFault as fault:
        raise KernelFault(f"{kernel}: {fault}") from None
