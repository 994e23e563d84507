"""The GPUs, streams and loaded code behind both mock runtimes, and the rules that they enforce."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

# The import is relative because other projects get this package under another name.
from . import code_object, host_kernels
from .fault import KernelFault

if TYPE_CHECKING:
    from .interpreter import Allocations

# HIP took its error codes over from CUDA.
INVALID_VALUE = 1
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_IMAGE = 200
INVALID_CONTEXT = 201
NO_BINARY_FOR_GPU = 209
INVALID_HANDLE = 400
NOT_FOUND = 500
LAUNCH_FAILED = 719
CAPTURE_UNSUPPORTED = 900

RELAXED_CAPTURE = 2
_MAX_ARGUMENT_BYTES = 4096 - 256
# The KiB of shared memory that an NVIDIA block may be allowed, by the CUDA programming guide.
_DYNAMIC_SHARED_KIB = {"sm_70": 96, "sm_75": 64, "sm_80": 163, "sm_90": 227, "sm_100": 227}
_USUAL_DYNAMIC_SHARED_KIB = 99


class Refusal(Exception):
    """Makes the runtime call return `code`. The reason is reported as that error's name."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Module(NamedTuple):
    device: int
    address: int
    image: bytes
    code: code_object.CodeObject


class Launch(NamedTuple):
    kernel: str
    architecture: str  # The code object's architecture, which may differ from the GPU's.
    device: int
    stream: int
    blocks: int
    threads: int
    arguments: bytes
    wave_size: int
    image: bytes  # The code object.


# Runs a launch to its end, in the order of blocks and waves that the seed decides.
Runner = Callable[[Launch, int], object]


def on_host(launch: Launch, seed: int) -> None:
    shape = launch.architecture, launch.wave_size, launch.blocks, launch.threads
    host_kernels.run(launch.kernel, launch.arguments, *shape, seed)


def on_interpreter(allocations: "Allocations | None", check_unwritten_lds: bool = True) -> Runner:
    """The arguments are those of `interpreter.run`."""
    from . import interpreter  # Only the targets that use it have it.

    def run(launch: Launch, seed: int) -> object:
        grid = launch.blocks, launch.threads
        return interpreter.run(
            launch.image,
            launch.kernel,
            launch.arguments,
            *grid,
            seed,
            allocations,
            check_unwritten_lds,
        )

    return run


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.device = 0  # HIP's current device.
        self.contexts: list[int] = []  # CUDA's context stack, which is empty in a new thread.
        self.streams: dict[int, int] = {}  # torch's current stream, by device.
        self.capture_mode = 0
        self.last_error = 0


def _runs_on(code: str, gpu: str) -> bool:
    if gpu.startswith("sm_"):
        return code[:-1] == gpu[:-1] and code[-1] <= gpu[-1]
    return code == gpu.partition(":")[0]


class Machine:
    """A set of mock GPUs, named as the runtime names them: `gfx90a:sramecc+:xnack-` or `sm_90`."""

    def __init__(self, gpus: Sequence[str], seed: int = 0, runner: Runner = on_host) -> None:
        self.gpus = list(gpus)
        self.runner = runner
        self.cards = [f"Mock card {index}" for index in range(len(gpus))]
        self.pci_addresses = [f"0000:{index + 1:02x}:00.0" for index in range(len(gpus))]
        self.runtime_version = (12, 9) if any("sm_" in gpu for gpu in gpus) else (7, 2)
        self.thread = _PerThread()
        self.calls: list[str] = []
        self.modules: dict[int, Module] = {}
        self.launches: list[Launch] = []  # The launches that have run, in order.
        self._seeds = itertools.count(seed)
        self._handles = itertools.count(0x1000)
        self._kernels: dict[int, tuple[Module, str]] = {}
        self._dynamic_shared: dict[int, int] = {}
        self._stream_devices: dict[int, int] = {}
        self._captures: dict[int, list[Launch]] = {}
        self._waiting: list[Launch] | None = None
        self._failures: dict[str, int] = {}

    # Tests call the next methods to control the machine.

    def fail_next(self, function: str, code: int) -> None:
        self._failures[function] = code

    @contextlib.contextmanager
    def new_stream(self, device: int = 0) -> Iterator[int]:
        """Makes a new stream this thread's current one."""
        stream = next(self._handles)
        self._stream_devices[stream] = device
        previous = self.thread.streams.get(device, 0)
        self.thread.streams[device] = stream
        try:
            yield stream
        finally:
            self.thread.streams[device] = previous

    @contextlib.contextmanager
    def capture(self, device: int = 0) -> Iterator[Callable[[], None]]:
        """Captures launches into a graph without running them, and yields the function that replays
        it.
        """
        with self.new_stream(device) as stream:
            graph = self._captures[stream] = []
            try:
                yield lambda: self._run(graph)
            finally:
                del self._captures[stream]

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Holds back every launch until the block ends. The test must keep the tensors alive."""
        waiting = self._waiting = []
        try:
            yield
        finally:
            self._waiting = None
        self._run(waiting)

    # The mock runtimes call the remaining methods.

    def begin_call(self, function: str) -> None:
        self.calls.append(function)
        if function in self._failures:
            raise Refusal(self._failures.pop(function), "a failure that the test asked for")

    def count_devices(self) -> int:
        if not self.gpus:
            raise Refusal(NO_DEVICE, "there is no GPU")
        return len(self.gpus)

    def gpu(self, device: int) -> str:
        if not 0 <= device < len(self.gpus):
            raise Refusal(INVALID_DEVICE, f"there is no GPU {device}")
        return self.gpus[device]

    def load_module(self, device: int, address: int) -> int:
        self._refuse_during_capture("loading code")
        try:
            image = code_object.image_at(address)
        except ValueError as error:
            raise Refusal(INVALID_IMAGE, str(error)) from None
        code = code_object.parse(image)
        if not _runs_on(code.architecture, self.gpu(device)):
            raise Refusal(NO_BINARY_FOR_GPU, f"{self.gpu(device)} cannot run {code.architecture}")
        handle = next(self._handles)
        self.modules[handle] = Module(device, address, image, code)
        return handle

    def find_kernel(self, device: int, module_handle: int, name: str) -> int:
        self._refuse_during_capture("loading a kernel")
        module = self.modules[module_handle]
        if module.device != device:
            raise Refusal(INVALID_HANDLE, f"the module is GPU {module.device}'s, not {device}'s")
        if code_object.image_at(module.address) != module.image:
            raise Refusal(INVALID_IMAGE, "the module's image has been freed")
        if name not in module.code.kernels:
            raise Refusal(NOT_FOUND, f"the module has no kernel {name}")
        handle = next(self._handles)
        self._kernels[handle] = module, name
        return handle

    def allow_dynamic_shared(self, kernel: int, size: int) -> None:
        module, name = self._kernels[kernel]
        kib = _DYNAMIC_SHARED_KIB.get(module.code.architecture, _USUAL_DYNAMIC_SHARED_KIB)
        if size > kib << 10:
            raise Refusal(INVALID_VALUE, f"{name} cannot have {size} bytes of shared memory")
        self._dynamic_shared[kernel] = size

    def check_dynamic_shared(self, kernel: int, size: int) -> None:
        if size != self._dynamic_shared.get(kernel, 0):
            raise Refusal(INVALID_VALUE, "a launch must have the shared memory that was allowed")

    def kernel_info(self, kernel: int) -> code_object.KernelInfo:
        module, name = self._kernels[kernel]
        return module.code.kernels[name]

    def launch(
        self, device: int, kernel: int, stream: int, blocks: int, threads: int, arguments: bytes
    ) -> None:
        module, name = self._kernels[kernel]
        info = module.code.kernels[name]
        if device != module.device or device != self._stream_devices.get(stream, device):
            raise Refusal(INVALID_HANDLE, f"{name} or its stream is not of the current GPU")
        static_kib = 48 if module.code.architecture.startswith("sm_") else 64
        limits = {
            f"takes {info.argument_bytes} bytes of arguments, not {len(arguments)}": (
                len(arguments) == info.argument_bytes
            ),
            "has too many bytes of arguments": len(arguments) <= _MAX_ARGUMENT_BYTES,
            "has too much shared memory": info.shared_bytes <= static_kib << 10,
            f"takes 1 to {info.max_threads} threads, not {threads}": 0
            < threads
            <= info.max_threads,
            f"cannot have a grid of {blocks} blocks": 0 < blocks * threads < 2**32,
        }
        for problem, within in limits.items():
            if not within:
                raise Refusal(INVALID_VALUE, f"{name} {problem}")

        launch = Launch(
            name,
            module.code.architecture,
            device,
            stream,
            blocks,
            threads,
            arguments,
            info.wave_size,
            module.image,
        )
        if stream in self._captures:
            self._captures[stream].append(launch)
        elif self._waiting is not None:
            self._waiting.append(launch)
        else:
            self._run([launch])

    def is_capturing(self, stream: int) -> bool:
        return stream in self._captures

    def synchronize(self, stream: int) -> None:
        self._refuse_during_capture("waiting")
        if stream in self._captures or self._waiting is not None:
            raise Refusal(CAPTURE_UNSUPPORTED, "this wait would never end")

    def _refuse_during_capture(self, what: str) -> None:
        if self._captures and self.thread.capture_mode != RELAXED_CAPTURE:
            raise Refusal(CAPTURE_UNSUPPORTED, f"{what} would break the graph being captured")

    def _run(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            try:
                self.runner(launch, next(self._seeds))
            except KernelFault as fault:
                raise Refusal(LAUNCH_FAILED, str(fault)) from None
            self.launches.append(launch)
