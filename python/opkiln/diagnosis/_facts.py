"""Gathers the facts about this machine, and draws no conclusions.

This process never imports torch or touches a GPU: the probes do that in child processes. The fields
of the dataclasses here are the keys of `opkiln report --json`.
"""

import dataclasses
import os
import platform
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opkiln import _child, _code_objects, _variables
from opkiln.diagnosis import _system
from opkiln.diagnosis._privacy import anonymous
from opkiln.diagnosis._system import Gpu

VISIBILITY = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
_VARIABLES = re.compile(
    "|".join(
        [
            *VISIBILITY,
            r"HSA_OVERRIDE_GFX_VERSION(_\d+)?",
            "OPKILN_DEEPSPEED(_SKIP)?",
            "OPKILN_ENABLE",
            "OPKILN_IO_URING",
            "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
            "DS_ACCELERATOR",
            "LD_PRELOAD",
        ]
    )
)
_PROBES = "opkiln.diagnosis._probes"


@dataclasses.dataclass
class Wheel:
    version: str | None = None
    architectures: list[str] = dataclasses.field(default_factory=list)
    damaged: list[str] = dataclasses.field(default_factory=list)  # Paths within the package.
    native_failure: str | None = None


@dataclasses.dataclass
class Torch:
    installed: bool = False
    version: str | None = None  # This is None unless torch imports.
    build: str | None = None  # `rocm`, `cuda` or `cpu`.
    toolkit: str | None = None  # The version of ROCm or CUDA that it was built for.
    architectures: list[str] = dataclasses.field(default_factory=list)
    # AMD's own builds list every architecture, but have code only for the extras installed.
    is_amds: bool = False
    failure: str | None = None  # How the probe failed. `doing` says what it was doing then.
    doing: str | None = None


@dataclasses.dataclass
class Runtime:
    library: str | None = None  # The runtime library that opkiln calls.
    libraries: list[str] = dataclasses.field(default_factory=list)  # All copies in the process.
    version: str | None = None
    start_error: str | None = None


@dataclasses.dataclass
class DeepSpeed:
    installed: bool = False
    version: str | None = None
    autoloads: bool = False  # Whether Python ran opkiln.pth.
    hooked: bool = False
    accelerator: str | None = None
    ops: list[str] = dataclasses.field(default_factory=list)  # Those of its accelerator.
    absent_ops: list[str] = dataclasses.field(
        default_factory=list
    )  # Ours, that this release lacks.
    failure: str | None = None


@dataclasses.dataclass
class Files:
    engine: str  # `io_uring` or `threads`.
    why_no_io_uring: str | None
    memlock_bytes: int | None  # None, if there is no limit.


@dataclasses.dataclass
class Facts:
    python: str
    processor: str
    instruction_set: str | None
    system: _system.System
    variables: dict[str, str]
    misspelt: list[tuple[str, str]]  # A variable's name, and what is wrong with it.
    wheel: Wheel
    torch: Torch
    runtime: Runtime
    gpus: list[Gpu]
    deepspeed: DeepSpeed
    files: Files | None  # None, if the native module does not load.


def _wheel() -> Wheel:
    try:
        manifest = _code_objects.manifest()
    except _code_objects.NoCodeError:
        return Wheel(damaged=["_code/manifest.json"])
    built = manifest.families.values()
    names = [name for name in manifest.architectures if any(name in each for each in built)]
    wheel = Wheel(manifest.version, names)
    for code in (code for each in built for code in each.values()):
        try:
            _code_objects.read(code)
        except _code_objects.NoCodeError:
            wheel.damaged.append(f"_code/{code.path}")
    return wheel


def _scrubbed(value: Any, key: str = "") -> Any:
    """Anonymizes the messages and paths in a probe's results.

    Other values are left alone, because a user called `rocm` or `adam` would have them mangled.
    """
    if isinstance(value, dict):
        return {
            name: _scrubbed(each, key if key == "load_errors" else name)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_scrubbed(each, key) for each in value]
    is_free_text = re.search("error|failure|librar", key)
    return anonymous(value) if isinstance(value, str) and is_free_text else value


def _probe(name: str, seconds: float, env: dict[str, str] | None = None) -> dict[str, Any]:
    outcome = _child.run(f"{_PROBES}:{name}", seconds=seconds, env=env)
    told: dict[str, Any] = _scrubbed(outcome.told | {"failure": outcome.failure})
    return told


def _fields(kind: Any, told: dict[str, Any]) -> dict[str, Any]:
    return {
        field.name: told[field.name] for field in dataclasses.fields(kind) if field.name in told
    }


def _fill_in(gpu: Gpu, told: dict[str, Any]) -> None:
    vars(gpu).update(
        {key: value for key, value in told.items() if value is not None and key != "pci"}
    )
    if gpu.vendor == "cuda":  # Only AMD's runtime can be made to report another chip.
        gpu.chip = gpu.runtime_chip


def _merge_runtime_gpus(gpus: list[Gpu], vendor: str, listed: list[dict[str, Any]]) -> None:
    """Merges the GPUs that the runtime lists into those that Linux lists, by PCI address."""
    for index, told in enumerate(listed):
        address = _system.pci_address(told["pci"] or "")
        # A partitioned card has several identical GPUs at one address.
        unclaimed = (gpu for gpu in gpus if gpu.index is None and gpu.pci == address)
        if (gpu := next(unclaimed, None)) is None:
            gpus.append(gpu := Gpu(vendor, address or None))
        _fill_in(gpu, told | {"index": index, "has_driver": True})
    gpus.sort(key=lambda gpu: (gpu.index is None, gpu.index))


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    """Returns the AMD GPUs that the visibility variables leave. The others may be another job's."""
    left = [gpu for gpu in gpus if gpu.rocr_index is not None]
    # ROCr applies ROCR_VISIBLE_DEVICES first, and HIP then applies one variable of its own.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    for name in ("ROCR_VISIBLE_DEVICES", hip):
        if name in os.environ:
            numbered = {str(index): gpu for index, gpu in enumerate(left)}
            wanted = map(str.strip, os.environ[name].split(","))
            left = [numbered[each] for each in wanted if each in numbered]
    return left


def _try_alone(gpu: Gpu, seconds: float) -> None:
    env = {name: value for name, value in os.environ.items() if name not in VISIBILITY}
    told = _probe("torch_and_gpus", seconds, env | {"ROCR_VISIBLE_DEVICES": str(gpu.rocr_index)})
    for listed in told.get("gpus", [])[:1]:
        _fill_in(gpu, listed)
    gpu.was_tried_alone, gpu.failure = True, told["failure"]


def _files(told: dict[str, Any]) -> Files:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    reason = told.get("why_no_io_uring")
    if told["failure"]:  # A sandbox may kill a process for trying.
        reason = f"a trial of io_uring {told['failure']}; set OPKILN_IO_URING=0"
    return Files(
        "threads" if reason else "io_uring",
        reason,
        None if limit == resource.RLIM_INFINITY else limit,
    )


def gather(seconds: float, *, with_deepspeed: bool = True) -> Facts:
    """Runs the probes in parallel, and gives each child process `seconds` to answer."""
    gpus = _system.gpus()
    with ThreadPoolExecutor(8) as pool:
        try:
            names = ["native", "files", "torch_and_gpus", *["deepspeed"] * with_deepspeed]
            native, files, told, *deepspeed = pool.map(lambda name: _probe(name, seconds), names)
            _merge_runtime_gpus(gpus, told.get("build", ""), told.get("gpus", []))
            # One unsupported card can crash the runtime for all, so each card is then tried alone.
            suspects = _visible(gpus)
            if told["failure"] and told.get("build") == "rocm" and len(suspects) > 1:
                list(pool.map(lambda gpu: _try_alone(gpu, seconds), suspects))
        finally:
            _child.kill_all()

    if not told["failure"]:
        told.pop("doing", None)
    return Facts(
        python=f"{platform.python_version()} on Linux {platform.release().partition('-')[0]}",
        processor=_system.processor(),
        instruction_set=native.get("instruction_set"),
        system=_system.system(),
        variables={
            name: anonymous(value)
            for name, value in sorted(os.environ.items())
            if _VARIABLES.fullmatch(name)
        },
        misspelt=[(name, anonymous(text)) for name, text in _variables.mistakes(os.environ)],
        wheel=dataclasses.replace(_wheel(), native_failure=native["failure"]),
        torch=Torch(**_fields(Torch, told)),
        runtime=Runtime(**_fields(Runtime, told | {"version": told.get("runtime_version")})),
        gpus=gpus,
        deepspeed=DeepSpeed(
            autoloads=native.get("autoloads", False),
            **_fields(DeepSpeed, deepspeed[0] if deepspeed else {}),
        ),
        files=None if native["failure"] else _files(files),
    )
