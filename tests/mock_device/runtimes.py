"""The C interfaces of HIP and of the CUDA driver, implemented on a mock Machine.

Each method is called with its C function's arguments as machine words.
"""

import ctypes
import inspect
import os
import re
import traceback
from pathlib import Path

from tests.mock_device import tensor_maps
from tests.mock_device.machine import (
    INVALID_CONTEXT,
    INVALID_VALUE,
    LAUNCH_FAILED,
    Machine,
    Refusal,
)

_Words = ctypes.POINTER(ctypes.c_size_t)
_Handler = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p, _Words)
PROCESSORS = 2  # With so few multiprocessors, small tests fill the GPU several times over.
_CONTEXT_OF_DEVICE_0 = 0xC000


def _int(word: int) -> int:
    """Reads a C int from a machine word, whose upper half is undefined."""
    return ctypes.c_int(word).value


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _put_int(address: int, value: int) -> None:
    ctypes.c_int.from_address(address).value = value


def _put_pointer(address: int, value: int) -> None:
    ctypes.c_size_t.from_address(address).value = value


def _put_text(address: int, size: int, text: str) -> None:
    (ctypes.c_char * _int(size)).from_address(address).value = text.encode()


class Runtime:
    vendor: str
    library: Path
    _end_of_extras: int

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._handler = _Handler(self._dispatch)
        self._reasons: dict[int, ctypes.Array[ctypes.c_char]] = {}

    def answer(self, library: Path | None = None) -> None:
        """Loads the mock library, as importing torch loads the real one, and handles its calls."""
        mapped = ctypes.CDLL(str(library or self.library))
        slot = ctypes.c_void_p.in_dll(mapped, "opkiln_mock_handler")
        slot.value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def _dispatch(self, name: bytes, words: "ctypes._Pointer[ctypes.c_size_t]") -> int:
        try:
            self._machine.begin_call(name.decode())
            function = getattr(self, name.decode())
            return function(*words[: len(inspect.signature(function).parameters)]) or 0
        except Refusal as refusal:
            code, reason = refusal.code, str(refusal)
        except Exception:  # ctypes would print the exception and report success.
            code, reason = LAUNCH_FAILED, traceback.format_exc()
        self._reasons[code] = ctypes.create_string_buffer(reason.encode())
        self._machine.thread.last_error = code
        return code

    def _current_device(self) -> int:
        raise NotImplementedError

    def _init(self, flags: int) -> None:
        self._machine.count_devices()

    def _count_devices(self, count: int) -> None:
        _put_int(count, self._machine.count_devices())

    def _get_name(self, text: int, size: int, device: int) -> None:
        _put_text(text, size, self._machine.cards[_int(device)])

    def _get_pci_address(self, text: int, size: int, device: int) -> None:
        _put_text(text, size, self._machine.pci_addresses[_int(device)])

    def _load_module(self, module: int, image: int) -> None:
        _put_pointer(module, self._machine.load_module(self._current_device(), image))

    def _find_kernel(self, kernel: int, module: int, name: int) -> None:
        symbol = ctypes.string_at(name).decode()
        _put_pointer(kernel, self._machine.find_kernel(self._current_device(), module, symbol))

    def _launch(
        self,
        kernel: int,
        blocks: int,
        blocks_y: int,
        blocks_z: int,
        threads: int,
        threads_y: int,
        threads_z: int,
        shared_bytes: int,
        stream: int,
        parameters: int,
        extras: int,
    ) -> None:
        if [_int(each) for each in (blocks_y, blocks_z, threads_y, threads_z)] != [1, 1, 1, 1]:
            raise Refusal(INVALID_VALUE, "the mock has one dimension")
        self._machine.check_dynamic_shared(kernel, _int(shared_bytes))
        arguments = self._arguments(kernel, parameters, extras)
        grid = blocks & 0xFFFFFFFF, threads & 0xFFFFFFFF
        self._machine.launch(self._current_device(), kernel, stream, *grid, arguments)

    def _arguments(self, kernel: int, parameters: int, extras: int) -> bytes:
        """Returns the kernel's struct, from either of the two forms that a launch may take."""
        info = self._machine.kernel_info(kernel)
        if parameters and not extras:
            return ctypes.string_at(_word_at(parameters), info.argument_bytes)
        buffer_tag, buffer, size_tag, size, end = (ctypes.c_size_t * 5).from_address(extras)
        if parameters or (buffer_tag, size_tag, end) != (1, 2, self._end_of_extras):
            raise Refusal(INVALID_VALUE, "`extra` is malformed")
        return ctypes.string_at(buffer, _word_at(size))[info.argument_offset :]

    def _is_capturing(self, stream: int, status: int) -> None:
        self._current_device()
        _put_int(status, self._machine.is_capturing(stream))

    def _synchronize(self, stream: int) -> None:
        self._current_device()
        self._machine.synchronize(stream)

    def _exchange_capture_mode(self, mode: int) -> None:
        cell, thread = ctypes.c_int.from_address(mode), self._machine.thread
        cell.value, thread.capture_mode = thread.capture_mode, cell.value


class Hip(Runtime):
    vendor = "rocm"
    library = Path(__file__).with_name("libamdhip64.so.7")
    _end_of_extras = 3

    hipInit = Runtime._init
    hipGetDeviceCount = Runtime._count_devices
    hipDeviceGetName = Runtime._get_name
    hipDeviceGetPCIBusId = Runtime._get_pci_address
    hipModuleLoadData = Runtime._load_module
    hipModuleGetFunction = Runtime._find_kernel
    hipModuleLaunchKernel = Runtime._launch
    hipStreamIsCapturing = Runtime._is_capturing
    hipStreamSynchronize = Runtime._synchronize
    hipThreadExchangeStreamCaptureMode = Runtime._exchange_capture_mode

    def _current_device(self) -> int:
        return self._machine.thread.device

    def _properties(self, properties: int, device: int, size: int, name_offset: int) -> None:
        name = self._machine.gpu(_int(device)).encode() + b"\0"
        ctypes.memset(properties, ord("?"), size)
        ctypes.memmove(properties + name_offset, name, len(name))

    def hipGetDeviceProperties(self, properties: int, device: int) -> None:
        self._properties(properties, device, size=792, name_offset=396)

    def hipGetDevicePropertiesR0600(self, properties: int, device: int) -> None:
        self._properties(properties, device, size=1472, name_offset=1160)

    def hipDeviceGetAttribute(self, value: int, attribute: int, device: int) -> None:
        # From gfx10 on, ROCm counts pairs of compute units, unless its variable says not to.
        is_rdna = re.match(r"gfx\w{4}", self._machine.gpu(_int(device)))
        mode = os.environ.get("GPU_ENABLE_WGP_MODE", "true")
        counts_pairs = is_rdna and re.match(r"true$|\s*[-+]?0*[1-9]", mode)
        _put_int(value, {63: PROCESSORS // 2 if counts_pairs else PROCESSORS}[_int(attribute)])

    def hipRuntimeGetVersion(self, version: int) -> None:
        major, minor = self._machine.runtime_version
        _put_int(version, major * 10_000_000 + minor * 100_000 + 42134)

    def hipGetDevice(self, device: int) -> None:
        _put_int(device, self._machine.thread.device)

    def hipSetDevice(self, device: int) -> None:
        self._machine.gpu(_int(device))
        self._machine.thread.device = _int(device)

    def hipGetLastError(self) -> int:
        code, self._machine.thread.last_error = self._machine.thread.last_error, 0
        return code

    def hipGetErrorName(self, code: int) -> int:
        return ctypes.addressof(self._reasons[_int(code)])


class Cuda(Runtime):
    vendor = "cuda"
    library = Path(__file__).with_name("libcuda.so.1")
    _end_of_extras = 0

    cuInit = Runtime._init
    cuDeviceGetCount = Runtime._count_devices
    cuDeviceGetName = Runtime._get_name
    cuDeviceGetPCIBusId = Runtime._get_pci_address
    cuModuleLoadData = Runtime._load_module
    cuModuleGetFunction = Runtime._find_kernel
    cuLaunchKernel = Runtime._launch
    cuStreamIsCapturing = Runtime._is_capturing
    cuStreamSynchronize = Runtime._synchronize
    cuThreadExchangeStreamCaptureMode = Runtime._exchange_capture_mode

    def _current_device(self) -> int:
        if not self._machine.thread.contexts:
            raise Refusal(INVALID_CONTEXT, "this thread has no context")
        return self._machine.thread.contexts[-1] - _CONTEXT_OF_DEVICE_0

    def cuDriverGetVersion(self, version: int) -> None:
        major, minor = self._machine.runtime_version
        _put_int(version, major * 1000 + minor * 10)

    def cuDeviceGet(self, device: int, ordinal: int) -> None:
        self._machine.gpu(_int(ordinal))
        _put_int(device, _int(ordinal))

    def cuDeviceGetAttribute(self, value: int, attribute: int, device: int) -> None:
        major, minor = divmod(int(self._machine.gpu(_int(device)).removeprefix("sm_")), 10)
        _put_int(value, {16: PROCESSORS, 75: major, 76: minor}[_int(attribute)])

    def cuFuncSetAttribute(self, kernel: int, attribute: int, value: int) -> None:
        {8: self._machine.allow_dynamic_shared}[_int(attribute)](kernel, _int(value))

    def cuTensorMapEncodeTiled(
        self,
        tensor_map: int,
        dtype: int,
        rank: int,
        address: int,
        sizes: int,
        strides: int,
        box: int,
        steps: int,
        interleave: int,
        swizzle: int,
        promotion: int,
        fill: int,
    ) -> None:
        self._current_device()
        form = [_int(each) for each in (dtype, rank, interleave, fill)]
        if form != [1, 5, 0, 0] or list((ctypes.c_uint32 * 5).from_address(steps)) != [1] * 5:
            raise Refusal(INVALID_VALUE, "the mock has only plain tensors of five axes and 16 bits")
        if tensor_map % 64 or not 0 <= _int(promotion) <= 3:
            raise Refusal(INVALID_VALUE, "a tensor map is misaligned, or has no such L2 promotion")
        encoded = tensor_maps.encode(
            address,
            list((ctypes.c_uint64 * 5).from_address(sizes)),
            list((ctypes.c_uint64 * 4).from_address(strides)),
            list((ctypes.c_uint32 * 5).from_address(box)),
            _int(swizzle),
        )
        ctypes.memmove(tensor_map, encoded, len(encoded))

    def cuDevicePrimaryCtxRetain(self, context: int, device: int) -> None:
        _put_pointer(context, _CONTEXT_OF_DEVICE_0 + _int(device))

    def cuCtxGetCurrent(self, context: int) -> None:
        _put_pointer(context, (self._machine.thread.contexts or [0])[-1])

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self._machine.thread.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context: int) -> None:
        _put_pointer(context, self._machine.thread.contexts.pop())

    def cuGetErrorName(self, code: int, name: int) -> None:
        _put_pointer(name, ctypes.addressof(self._reasons[_int(code)]))
