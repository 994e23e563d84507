"""A code object that is loaded. Each of its kernels is decoded when it is first run."""

import ctypes
import functools
import io
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from .. import code_object
from ..fault import KernelFault
from . import disassembly, native

Span = tuple[int, int]  # An address and a size.
Allocations = Collection[Span] | Callable[[int, int], Span | None]

_EVERYWHERE = [(4096, 2**47)]  # A null pointer is still caught.
_ARGUMENT_ALIGNMENT = 16  # The runtime pads to this, and the compiler's wide loads count on it.


class Code:
    """Some of a code object's functions, decoded from their listings."""

    def __init__(self, image: bytes, listing: str) -> None:
        code = code_object.parse(image)
        (lanes,) = {kernel.wave_size for kernel in code.kernels.values()}
        self._listing = listing
        self.decoded = ctypes.c_void_p()
        problems = native.decode(code.architecture.encode(), lanes, listing.encode(), self.decoded)
        # Each problem, with the text of one instruction that has it.
        self.undecoded = dict(line.split("\t") for line in problems.decode().splitlines())
        weakref.finalize(self, native.free, self.decoded).atexit = False

    @functools.cached_property
    def instructions(self) -> list[disassembly.Instruction]:
        return disassembly.instructions(self._listing)


class Execution(NamedTuple):
    counts: native.Counts
    code: Code
    times: Sequence[int]  # How often a wave executed each of the code's instructions.

    def executed(self) -> Iterator[tuple[disassembly.Instruction, int]]:
        """Yields each instruction that ran, and how often."""
        pairs = zip(self.code.instructions, self.times, strict=True)
        return itertools.compress(pairs, self.times)


def _allocation_of(buffer: "ctypes.Array[ctypes.c_char]") -> native.Allocation:
    return native.Allocation(ctypes.addressof(buffer), len(buffer))


def _holder(allocations: Allocations, address: int, size: int) -> Span | None:
    if callable(allocations):
        return allocations(address, size)
    return next(((at, n) for at, n in allocations if 0 <= address - at <= n - size), None)


def _finder(allocations: Allocations, errors: list[BaseException]) -> Any:
    def find(address: int, size: int, found: Any) -> bool:
        try:
            if holder := _holder(allocations, address, size):
                found[0] = native.Allocation(*holder)
                return True
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)
        return False

    return native.Finder(find)


class Program:
    def __init__(self, image: bytes) -> None:
        elf: Any = ELFFile(io.BytesIO(image))
        segments = list(elf.iter_segments("PT_LOAD"))
        memory = bytearray(max(each["p_vaddr"] + each["p_memsz"] for each in segments))
        for each in segments:
            memory[each["p_vaddr"] : each["p_vaddr"] + each["p_filesz"]] = each.data()
        self._memory = (ctypes.c_char * len(memory)).from_buffer(memory)
        self._image = image
        symbols = [*elf.get_section_by_name(".symtab").iter_symbols()]
        self._descriptors = {
            each.name.removesuffix(".kd"): each["st_value"]
            for each in symbols
            if each.name.endswith(".kd")
        }
        functions = (each.name for each in symbols if each["st_info"]["type"] == "STT_FUNC")
        self._callees = [name for name in functions if name not in self._descriptors]
        self._listings: dict[str, str] = {}
        self._code: dict[str, Code] = {}

    def _code_of(self, kernel: str) -> Code:
        """The kernel is taken to call every function that is not a kernel itself."""
        if kernel not in self._code:
            names = [kernel, *self._callees]
            if kernel not in self._listings:
                # The disassembler is slow to start, so a second kernel brings all the rest.
                wanted = None if self._listings else names
                self._listings |= disassembly.listings(self._image, wanted)
            code = Code(self._image, "".join(self._listings[name] for name in names))
            if code.undecoded:
                found = "".join(f"\n  {what}, in `{text}`" for what, text in code.undecoded.items())
                tables = "opkiln's tests/mock_device/interpreter/instructions"
                raise KernelFault(f"it cannot be decoded:{found}\nThe known ones are in {tables}.")
            self._code[kernel] = code
        return self._code[kernel]

    def run(
        self,
        kernel: str,
        arguments: bytes,
        blocks: int,
        threads: int,
        seed: int,
        allocations: Allocations | None,
        check_unwritten_lds: bool,
    ) -> Execution:
        code = self._code_of(kernel)
        padded = arguments + b"\xff" * (-len(arguments) % _ARGUMENT_ALIGNMENT)
        words = (ctypes.c_char * len(padded)).from_buffer(bytearray(padded))
        times = (ctypes.c_uint64 * native.size(code.decoded))()
        errors: list[BaseException] = []
        launch = native.Launch(
            image=_allocation_of(self._memory),
            descriptor=ctypes.addressof(self._memory) + self._descriptors[kernel],
            arguments=_allocation_of(words),
            blocks=blocks,
            threads=threads,
            seed=seed,
            allows_unwritten_lds=not check_unwritten_lds,
            find=_finder(_EVERYWHERE if allocations is None else allocations, errors),
            executions=times,
        )
        if problem := native.run(code.decoded, launch):
            raise errors[0] if errors else KernelFault(problem.decode())
        return Execution(launch.counts, code, memoryview(times).cast("B").cast("Q"))


@functools.lru_cache(maxsize=64)
def load(image: bytes) -> Program:
    return Program(image)
