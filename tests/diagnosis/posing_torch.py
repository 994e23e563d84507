"""Installed as `torch` by computer.py: all of it that the report asks about, over the mock runtime.

As the real runtime does, it applies the variables that hide GPUs and that make them pose.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tests.mock_device import runtimes
from tests.mock_device.machine import Machine

_spec = json.loads(Path(__file__).with_name("spec.json").read_text())
exec(_spec["on_import"])
__version__ = _spec["version"]
version = SimpleNamespace(hip=_spec["hip"], cuda=_spec["cuda"])
_C = SimpleNamespace(_cuda_getArchFlags=lambda: " ".join(_spec["architectures"]))


def _visible_cards() -> list[dict[str, Any]]:
    cards = [card | {"posing": card["chip"]} for card in _spec["cards"] if card["usable"]]
    for node, card in enumerate(cards, start=1):
        override = os.environ.get("HSA_OVERRIDE_GFX_VERSION")
        override = os.environ.get(f"HSA_OVERRIDE_GFX_VERSION_{node}", override)
        if override is not None and _spec["hip"]:
            numbers = override.split(".")
            if len(numbers) != 3 or not all(map(str.isdigit, numbers)):
                return []
            card["posing"] = "gfx{}{:x}{:x}".format(*map(int, numbers))
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if name in os.environ:
            indices = [int(each) for each in os.environ[name].split(",") if each.isdigit()]
            cards = [cards[index] for index in indices if index < len(cards)]
    return cards


_cards = _visible_cards()
_machine = Machine([card["posing"] for card in _cards])
_machine.cards = [card["name"] for card in _cards]
_machine.pci_addresses = [card["pci"] for card in _cards]
_machine.runtime_version = tuple(_spec["runtime_version"])
if _spec["refuses_code"]:
    _machine.fail_next("hipModuleLoadData" if _spec["hip"] else "cuModuleLoadData", 200)
if _spec["hip"] or _spec["cuda"]:
    _runtime = (runtimes.Hip if _spec["hip"] else runtimes.Cuda)(_machine)
    _runtime.answer()
if _spec["second_runtime"]:
    ctypes.CDLL(_spec["second_runtime"])


def _start() -> None:
    chips = {card["chip"] for card in _cards}
    if _spec["aborts_with"] and chips >= set(_spec["aborts_with"]):
        print("hip_code_object.cpp:1152: Assertion `err == hipSuccess' failed.", file=sys.stderr)
        os.abort()
    if _spec["hangs"] and len(_cards) >= _spec["hangs"]:
        time.sleep(600)
    if not _cards:
        raise RuntimeError("No GPUs are available")


def ones(size: int, device: str) -> SimpleNamespace:
    if _spec["error"]:
        raise RuntimeError(_spec["error"])
    chip = _machine.gpus[int(device.removeprefix("cuda:"))]
    if chip not in _spec["architectures"] or chip in _spec["fails_on"]:
        raise RuntimeError("invalid device function\nCompile with `TORCH_USE_HIP_DSA`")
    return SimpleNamespace(item=lambda: 1.0)


def empty(shape: tuple[int, ...], dtype: str, device: str) -> SimpleNamespace:
    return SimpleNamespace(chip=_machine.gpus[int(device.removeprefix("cuda:"))])


def _fused_sdp_choice(query: SimpleNamespace, *others: object, is_causal: bool) -> int:
    return int(query.chip in _spec["fuses_attention_on"])


float16 = "float16"
cuda = SimpleNamespace(init=_start)
