"""A made-up computer for `opkiln report` to look at: its sysfs, devices, packages and variables."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import elftools
import msgpack
import pytest

import opkiln
from opkiln._code_objects import manifest
from opkiln.diagnosis import _facts, _report, _system

_TORCH: dict[str, Any] = {
    "version": "2.9.1+rocm6.4",
    "hip": "6.4.43484",
    "cuda": None,
    "architectures": ["gfx906", "gfx942", "gfx1030", "gfx1100", "gfx1102", "gfx1201"],
    "runtime_version": [6, 4],
    "on_import": "",
    "aborts_with": [],
    "hangs": False,
    "error": None,
    "fails_on": [],
    "fuses_attention_on": ["gfx942", "gfx1100", "gfx1201", "sm_80", "sm_90"],
    "refuses_code": False,
    "second_runtime": None,
}
CUDA_TORCH = {
    "version": "2.9.1+cu128",
    "hip": None,
    "cuda": "12.8",
    "architectures": ["sm_80", "sm_90"],
    "runtime_version": [12, 8],
}
CPU_TORCH = {"version": "2.9.1+cpu", "hip": None, "cuda": None, "architectures": []}


def _write(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Computer:
    def __init__(self, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        self.root, self.packages = folder / "root", folder / "site-packages"
        self.denied: set[str] = set()
        self._monkeypatch = monkeypatch
        self._cards: list[dict[str, Any]] = []
        self._torch: dict[str, Any] | None = dict(_TORCH)

        _write(self.root / "sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\n")
        _write(folder / "start/sitecustomize.py", "import _opkiln_autoload")
        self.packages.mkdir()
        for needed in (elftools, msgpack):  # The mock device imports these.
            (self.packages / needed.__name__).symlink_to(needed.__path__[0])
        standard = [path for path in sys.path if "site-packages" not in path]
        self.path = [str(self.packages), *standard]
        monkeypatch.setenv("PYTHONPATH", f"{folder / 'start'}:{Path(opkiln.__file__).parents[1]}")
        monkeypatch.setattr(_system, "ROOT", self.root)
        # The tests may run as root, whom no mode keeps out.
        monkeypatch.setattr(
            os, "access", lambda path, _: path.exists() and path.name not in self.denied
        )
        self.install_deepspeed("0.20.3")

    def add_card(
        self, chip: str, *, name: str = "", in_sysfs: bool = True, usable: bool = True
    ) -> None:
        number = len(self._cards) + 1
        name = name or f"Card {number}"
        pci = f"0000:{number:02x}:00.0"
        self._cards.append({"chip": chip, "name": name, "pci": pci, "usable": usable})
        if not in_sysfs:
            return
        is_amd = chip.startswith("gfx")
        _write(
            self.root / "sys/bus/pci/devices" / pci / "vendor", "0x1002\n" if is_amd else "0x10de\n"
        )
        _write(self.root / "sys/bus/pci/devices" / pci / "class", "0x030000\n")
        if not is_amd:
            _write(
                self.root / "proc/driver/nvidia/gpus" / pci / "information",
                f"Model: \t {name}\n",
            )
            _write(self.root / "dev/nvidiactl")
            return
        version = int(chip[3:-2]) * 10000 + int(chip[-2], 16) * 100 + int(chip[-1], 16)
        _write(
            self.root / f"sys/class/kfd/kfd/topology/nodes/{number}/properties",
            f"cpu_cores_count 0\nsimd_count 192\ngfx_target_version {version}\nvendor_id 4098\n"
            f"location_id {number << 8}\ndomain 0\ndrm_render_minor {127 + number}\n"
            "unique_id 8446744073709551615\n",
        )
        _write(self.root / "dev/kfd")
        if usable:
            _write(self.root / f"dev/dri/renderD{127 + number}")

    def touch(self, path: str) -> None:
        _write(self.root / path)

    def set_torch(self, **changes: object) -> None:
        self._torch = _TORCH | changes

    def set_amds_torch(self, extra: str, **changes: object) -> None:
        """AMD's own build lists every chip, and has code for that of its extra."""
        _write(self.packages / "rocm_sdk/__init__.py")
        chips = [name for name in manifest().architectures if name.startswith("gfx")]
        amds = {
            "version": "2.13.0+rocm7.14.0",
            "hip": "7.14.0",
            "runtime_version": [7, 14],
            "on_import": "import rocm_sdk",
            "architectures": chips,
            "fails_on": [chip for chip in chips if chip != extra],
        }
        self.set_torch(**amds | changes)

    def remove_torch(self) -> None:
        self._torch = None

    def remove_deepspeed(self) -> None:
        for folder in self.packages.glob("deepspeed*"):
            shutil.rmtree(folder)

    def install_deepspeed(self, version: str, on_import: str = "") -> None:
        self.remove_deepspeed()
        files = {
            f"deepspeed-{version}.dist-info/METADATA": f"Name: deepspeed\nVersion: {version}\n",
            "deepspeed/__init__.py": f"import torch\n{on_import}\n__version__ = {version!r}\n"
            "class get_accelerator: _name = 'cuda'",
            "deepspeed/ops/op_builder/builder.py": "class OpBuilder:\n"
            "  deepspeed_src_path = 0\n  def load(self): ...",
            "deepspeed/ops/op_builder/all_ops.py": "ALL_OPS = {'fused_adam': 0, 'gds': 0}",
        }
        for name, text in files.items():
            _write(self.packages / name, text)

    def facts(self, seconds: float = 60) -> _facts.Facts:
        if self._torch is not None:
            vendor = "gfx" if self._torch["hip"] else "sm_"
            cards = [card for card in self._cards if card["chip"].startswith(vendor)]
            _write(self.packages / "torch/spec.json", json.dumps(self._torch | {"cards": cards}))
            _write(
                self.packages / "torch/__init__.py",
                Path(__file__).with_name("posing_torch.py").read_text(),
            )
        with self._monkeypatch.context() as patch:
            patch.setattr(sys, "path", self.path)
            return _facts.gather(seconds)

    def report(self, seconds: float = 60) -> "Report":
        return Report(self.facts(seconds))

    def follow(self, commands: list[str]) -> None:
        """Does what a shell would with the report's advice."""
        for verb, *words in map(shlex.split, commands):
            assert verb in ("export", "unset")
            for word in words:
                if verb == "export":
                    self._monkeypatch.setenv(*word.split("="))
                else:
                    self._monkeypatch.delenv(word, raising=False)


class Report:
    def __init__(self, facts: _facts.Facts) -> None:
        self.json = json.loads(json.dumps(_report.as_json(facts), allow_nan=False))
        self.text = _report.as_text(facts)
        findings = self.json["findings"]
        assert all(finding["commands"] for finding in findings)
        self.problems = [finding["code"] for finding in findings if finding["needs_fixing"]]
        self.notes = [finding["code"] for finding in findings if not finding["needs_fixing"]]

    def commands(self, code: str, saying: str = "") -> list[str]:
        (finding,) = (each for each in self.json["findings"] if each["code"] == code)
        assert re.search(saying, finding["text"]), finding["text"]
        commands: list[str] = finding["commands"]
        assert all(f"\n    {command}\n" in self.text for command in commands)
        return commands

    def of_gpus(self, key: str) -> list[Any]:
        return [gpu[key] for gpu in self.json["gpus"]]
