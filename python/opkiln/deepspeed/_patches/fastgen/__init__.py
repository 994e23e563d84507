"""Patches FastGen, which is `deepspeed.inference.v2`. docs/fastgen.md says what users gain."""

import sys
from types import ModuleType
from typing import Any

from opkiln.deepspeed._patches.fastgen import cpu_accelerator, engine, fp6, limits

PACKAGE = "deepspeed.inference.v2"


def modules() -> list[ModuleType]:
    """The package imports all of its modules, so they are there once it is."""
    return [each for name, each in sys.modules.copy().items() if name.startswith(f"{PACKAGE}.")]


def patch(package: Any) -> None:
    limits.patch(package, modules())
    fp6.patch(package)
    cpu_accelerator.patch(package, modules())
    engine.patch(package)
