"""The GPUs that Linux knows of, and who may use them. No runtime is asked, as it might crash."""

import dataclasses
import os
import re
from pathlib import Path

ROOT = Path("/")
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

_PCI_VENDORS = {"0x1002": "rocm", "0x10de": "cuda"}
# The PCI classes of displays, and of accelerators such as the MI300.
_PCI_CLASSES = ("0x03", "0x12")
_INTEGRATED = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115\w)")


@dataclasses.dataclass
class Gpu:
    vendor: str  # `rocm` or `cuda`.
    pci: str | None = None  # Domain, bus and device.
    name: str | None = None
    chip: str | None = None  # The real architecture, whatever an override tells the runtime.
    has_driver: bool = False
    # An AMD GPU's number in ROCR_VISIBLE_DEVICES, and in HSA_OVERRIDE_GFX_VERSION_<node>.
    rocr_index: int | None = None
    node: int | None = None

    # The remaining fields come from the probes of the runtime.
    index: int | None = None
    runtime_chip: str | None = None
    was_tried_alone: bool = False
    failure: str | None = None  # How the probe of this GPU alone failed.
    torch_runs: bool | None = None
    torch_error: str | None = None
    torch_fuses_attention: bool | None = None  # For causal float16 heads of 64.
    load_errors: dict[str, str] = dataclasses.field(default_factory=dict)  # By kernel family.

    @property
    def target(self) -> str | None:
        """The chip that code must be compiled for."""
        return self.runtime_chip or self.chip

    @property
    def is_integrated(self) -> bool:
        return bool(_INTEGRATED.fullmatch(self.chip or self.runtime_chip or ""))

    @property
    def label(self) -> str:
        what = self.chip or self.runtime_chip or {"rocm": "AMD", "cuda": "NVIDIA"}[self.vendor]
        if self.index is not None:
            return f"GPU {self.index} ({what})"
        return f"the {what} GPU" + (f" at {self.pci}" if self.pci else "")


@dataclasses.dataclass
class System:
    container: bool
    wsl: bool
    kfd: str  # /dev/kfd is `usable`, `missing` or `denied`.
    # The groups that own the GPU device files which this user may not open.
    denied_groups: list[int]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # The kernel refuses the nodes of GPUs that a container has not been given.
        return ""


def _may_open(path: Path) -> bool:
    return os.access(path, os.R_OK | os.W_OK)


def _chip_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def chip_of_override(value: str) -> str | None:
    """Returns the chip that a value of `OVERRIDE` names, or None if the runtime would reject it and
    list no GPU.
    """
    match = re.fullmatch(r"\s*([0-9]{1,9})\.\s*([0-9]{1,9})\.\s*([0-9]{1,9})", value)
    if match is None:
        return None
    major, minor, stepping = map(int, match.groups())
    return _chip_name(major, minor, stepping) if major < 64 and max(minor, stepping) < 256 else None


def _kfd_gpus() -> list[Gpu]:
    gpus: list[Gpu] = []
    usable_nodes = 0  # The runtime numbers only the nodes whose render device it can open.
    folders = (ROOT / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for folder in sorted(folders, key=lambda each: (len(each.name), each.name)):
        pairs = re.findall(r"^(\w+) (\d+)$", _read(folder / "properties"), re.MULTILINE)
        properties = {name: int(value) for name, value in pairs}
        if not properties.get("simd_count"):
            usable_nodes += bool(properties)
            continue
        version, location = (
            properties.get(key, 0) for key in ("gfx_target_version", "location_id")
        )
        render = f"renderD{properties.get('drm_render_minor')}"
        gpu = Gpu(
            "rocm",
            pci=f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}",
            name=_read(ROOT / "sys/class/drm" / render / "device/product_name") or None,
            chip=_chip_name(version // 10000, version // 100 % 100, version % 100)
            if version
            else None,
            has_driver=True,
        )
        if _may_open(ROOT / "dev/dri" / render):
            gpu.rocr_index = sum(each.rocr_index is not None for each in gpus)
            gpu.node, usable_nodes = usable_nodes, usable_nodes + 1
        gpus.append(gpu)
    return gpus


def pci_address(text: str) -> str:
    return text.lower().partition(".")[0][-10:]


def gpus() -> list[Gpu]:
    found = _kfd_gpus()
    for folder in sorted((ROOT / "proc/driver/nvidia/gpus").glob("*")):
        model = re.search(r"^Model:\s*(.+)", _read(folder / "information"), re.MULTILINE)
        given = (ROOT / "dev/nvidiactl").exists()  # A container sees the host's list regardless.
        found.append(
            Gpu("cuda", pci_address(folder.name), model[1] if model else None, None, given)
        )
    for folder in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        vendor, address = _PCI_VENDORS.get(_read(folder / "vendor")), pci_address(folder.name)
        is_gpu = _read(folder / "class").startswith(_PCI_CLASSES)
        if vendor and is_gpu and address not in {gpu.pci for gpu in found}:
            found.append(Gpu(vendor, address))
    return found


def system() -> System:
    kfd = ROOT / "dev/kfd"
    devices = [path for path in (kfd, *(ROOT / "dev/dri").glob("renderD*")) if path.exists()]
    marks = (".dockerenv", "run/.containerenv", ".singularity.d", "run/secrets/kubernetes.io")
    return System(
        container=any(os.path.exists(ROOT / mark) for mark in marks),
        wsl=(ROOT / "dev/dxg").exists(),
        kfd="usable" if _may_open(kfd) else "denied" if kfd.exists() else "missing",
        denied_groups=sorted({path.stat().st_gid for path in devices if not _may_open(path)}),
    )


def processor() -> str:
    model = re.search(r"^model name\s*: (.+)", _read(ROOT / "proc/cpuinfo"), re.MULTILINE)
    return model[1] if model else "an unknown processor"
