"""The GPUs of this process, and the kernels loaded on each."""

import functools
import threading

from opkiln import _code_objects, _native


@functools.cache
def driver(vendor: str) -> _native.Driver:
    return _native.Driver.hip() if vendor == "rocm" else _native.Driver.cuda()


class Device:
    def __init__(self, vendor: str, index: int) -> None:
        self.driver = driver(vendor)
        self.vendor, self.index = vendor, index
        # Our code objects specify neither xnack nor sramecc, so those suffixes do not matter.
        self.architecture = self.driver.architecture(index).partition(":")[0]
        self._modules: dict[str, _native.Module] = {}
        self._kernels: dict[tuple[str, str], _native.Kernel] = {}
        self._loading = threading.Lock()

    @property
    def wave_size(self) -> int:
        """The lanes in a warp (AMD's "wave"). Ask only after a kernel has loaded on this GPU."""
        best = _code_objects.runnable_on(self.architecture)[0]
        return _code_objects.manifest().architectures[best].wave_size

    @functools.cached_property
    def processors(self) -> int:
        """The number of multiprocessors (AMD's compute units, which RDNA has in pairs)."""
        return self.driver.processor_count(self.index)

    def kernel(self, family: str, name: str, shared_bytes: int = 0) -> _native.Kernel:
        """Returns the kernel, and loads its family's code object on first use."""
        if (family, name) not in self._kernels:
            try:
                with self._loading:
                    self._kernels[family, name] = self.module(family).kernel(name, shared_bytes)
            except _native.DriverError as error:
                raise _code_objects.NoCodeError(
                    f"GPU {self.index} ({self.architecture}) did not load opkiln's {family} "
                    f"kernels; is its driver too old, or its memory full? {error}"
                ) from error
        return self._kernels[family, name]

    def module(self, family: str) -> _native.Module:
        if family not in self._modules:
            image = _code_objects.read(_code_objects.select(family, self.architecture))
            self._modules[family] = self.driver.load(self.index, image)
        return self._modules[family]


@functools.cache
def device(vendor: str, index: int) -> Device:
    return Device(vendor, index)
