"""The probes that `opkiln report` runs in child processes.

A probe reports each risky step before taking it, so that a crash can be traced to that step.
"""

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from opkiln import _catalog, _child, _code_objects
from opkiln._child import Tell

_LIBRARIES = {"rocm": "libamdhip64", "cuda": "libcuda"}
_PREFIXES = {"rocm": "hip", "cuda": "cu"}


def native(tell: Tell) -> None:
    tell(autoloads="_opkiln_autoload" in sys.modules)
    from opkiln import _cpu

    tell(instruction_set=_cpu.BEST.instruction_set)


def files(tell: Tell) -> None:
    from opkiln.offload import _engines

    tell(why_no_io_uring=_engines.why_no_io_uring())


def _mapped(vendor: str) -> list[str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(rf" (/.*/{_LIBRARIES[vendor]}(?:-\w+)?\.so[^/\s]*)", maps)))


def _runtime_version(vendor: str, library: ctypes.CDLL) -> str | None:
    number = ctypes.c_int()
    function = "hipRuntimeGetVersion" if vendor == "rocm" else "cuDriverGetVersion"
    if getattr(library, function)(ctypes.byref(number)) != 0:
        return None
    major, minor = (10**7, 10**5) if vendor == "rocm" else (1000, 10)
    return f"{number.value // major}.{number.value % major // minor}"


def _text_of(library: ctypes.CDLL, function: str, device: int) -> str | None:
    text = ctypes.create_string_buffer(256)
    failed = getattr(library, function)(text, len(text) - 1, device)
    return None if failed else text.value.decode(errors="replace").strip() or None


def _load_errors(vendor: str, index: int) -> dict[str, str]:
    """Returns the runtime's errors on loading each family. Missing or damaged code is left out."""
    from opkiln import _devices

    device, errors = _devices.device(vendor, index), {}
    with contextlib.suppress(_code_objects.NoCodeError):
        for family in _code_objects.manifest().families:
            try:
                device.module(family)
            except _code_objects.NoCodeError:
                continue
            except RuntimeError as error:
                errors[family] = str(error)
    return errors


def _fuses_attention(torch: Any, index: int) -> bool | None:
    """Asks for torch's choice of kernel, in which 0 is its math path, and launches nothing."""
    try:
        query = torch.empty((1, 4, 128, 64), dtype=torch.float16, device=f"cuda:{index}")
        return bool(torch._fused_sdp_choice(query, query, query, is_causal=True) != 0)
    except (AttributeError, RuntimeError):
        return None


def _probe_runtime(tell: Tell, torch: Any, vendor: str) -> None:
    tell(doing="starting the GPU runtime", libraries=_mapped(vendor))
    try:
        torch.cuda.init()
    except Exception as error:  # torch also raises when there is no GPU.
        tell(start_error=_child.describe(error))
    tell(libraries=(libraries := _mapped(vendor)))
    if not libraries:
        return
    from opkiln import _devices

    tell(runtime_version=_runtime_version(vendor, ctypes.CDLL(libraries[0])))
    try:
        driver = _devices.driver(vendor)
        library = ctypes.CDLL(driver.library_path)
        tell(library=driver.library_path, runtime_version=_runtime_version(vendor, library))
        count = driver.device_count()
    except RuntimeError as error:
        tell(start_error=str(error))
        return

    gpus: list[dict[str, Any]] = [
        {
            "name": _text_of(library, f"{_PREFIXES[vendor]}DeviceGetName", index),
            "pci": _text_of(library, f"{_PREFIXES[vendor]}DeviceGetPCIBusId", index),
            "runtime_chip": _devices.device(vendor, index).architecture,
        }
        for index in range(count)
    ]
    for index, gpu in enumerate(gpus):
        tell(doing=f"using GPU {index}", gpus=gpus)
        gpu["load_errors"] = _load_errors(vendor, index)
        try:
            gpu["torch_runs"] = torch.ones(1, device=f"cuda:{index}").item() == 1
        except RuntimeError as error:
            gpu |= {"torch_runs": False, "torch_error": _child.describe(error)}
        else:
            gpu["torch_fuses_attention"] = _fuses_attention(torch, index)
    tell(gpus=gpus)


def torch_and_gpus(tell: Tell) -> None:
    if importlib.util.find_spec("torch") is None:
        return
    # AMD's own builds take ROCm from that package.
    tell(installed=True, is_amds=importlib.util.find_spec("rocm_sdk") is not None)
    tell(doing="importing torch")
    torch = importlib.import_module("torch")
    hip, cuda = getattr(torch.version, "hip", None), torch.version.cuda
    build = "rocm" if hip else "cuda" if cuda else "cpu"
    # Unlike torch.cuda.get_arch_list, this function does not start the runtime.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    architectures = [flag.partition(":")[0] for flag in flags.split()]
    tell(
        version=str(torch.__version__),
        build=build,
        toolkit=hip or cuda,
        architectures=architectures,
        is_amds=build == "rocm" and "rocm_sdk" in sys.modules,
    )
    if build != "cpu":
        _probe_runtime(tell, torch, build)


def _absent_ops(builders: Path) -> list[str]:
    """Reads the source, as DeepSpeed lists only the ops of the accelerator that it has chosen."""
    source = "".join(path.read_text(errors="replace") for path in builders.rglob("*.py"))
    absent = [op.deepspeed_name for op in _catalog.OPS if f"class {op.builder}(" not in source]
    return absent if len(absent) < len(_catalog.OPS) else []  # The source may not be installed.


def deepspeed(tell: Tell) -> None:
    if importlib.util.find_spec("deepspeed") is None:
        return
    tell(installed=True)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        tell(version=importlib.metadata.version("deepspeed"))
    module = importlib.import_module("deepspeed")
    builder = importlib.import_module("deepspeed.ops.op_builder.builder")
    tell(version=module.__version__, hooked=getattr(builder.OpBuilder.load, "serves_opkiln", False))
    tell(absent_ops=_absent_ops(Path(str(builder.__file__)).parent))
    names = importlib.import_module("deepspeed.ops.op_builder.all_ops").ALL_OPS
    tell(
        accelerator=module.get_accelerator()._name,
        ops=sorted({*names} - {"deepspeed_not_implemented"}),
    )
