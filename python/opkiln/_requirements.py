"""The versions of torch, DeepSpeed and the drivers that opkiln needs, and its switches."""

import functools
import importlib.util
import re
import unicodedata
from collections.abc import Mapping

from opkiln import _catalog

OLDEST_TORCH = (2, 4)
OLDEST_DEEPSPEED = (0, 14)
OLDEST_ROCM = (5, 7)  # opkiln's code objects are of version 5, which ROCm 5.7 launches.
OLDEST_CUDA_DRIVER = (12, 0)  # A CUDA 12.0 driver loads the cubins of any CUDA 12.
TESTED_DEEPSPEED = ("0.14.5", "0.17.5", "0.20.3")

OFF = "0", "false", "f", "no", "n", "off", "disable", "disabled", "none"
ON = "1", "true", "t", "yes", "y", "on", "enable", "enabled"

OPTIONAL_PARTS = "sdpa", "transformers", "openfold"  # What OPKILN_ENABLE can name.

_HOW_TO_INSTALL = (
    "Install the build that suits your GPU. `pip install torch` gives NVIDIA's; for AMD, choose "
    "ROCm at https://pytorch.org/get-started/locally/ and run the command shown there."
)


def release(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a version such as `2.9.1+rocm6.4`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def has_pip() -> bool:
    return importlib.util.find_spec("pip") is not None


def installer() -> str:
    """Returns the install command. An environment without pip is most likely uv's."""
    return "python -m pip install" if has_pip() else "uv pip install"


def setting(name: str, variables: Mapping[str, str]) -> str:
    """Returns a switch's value in lower case. Docker's `--env-file` leaves quotes around it."""
    return variables.get(name, "").strip().strip("\"'").strip().lower()


def is_turned_off(name: str, variables: Mapping[str, str]) -> bool:
    return setting(name, variables) in OFF


def is_hook_turned_off(variables: Mapping[str, str]) -> bool:
    return is_turned_off("OPKILN_DEEPSPEED", variables)


def with_partners(ops: set[str]) -> set[str]:
    """Adds the ops that must be left to DeepSpeed together with any of `ops`.

    DeepSpeed's builds of `async_io`, `pin_memory` and `gds` share a registry of pinned memory
    through a C++ symbol, so they cannot be mixed with opkiln's.
    """
    return ops | {"async_io", "pin_memory"} if ops & {"async_io", "pin_memory", "gds"} else ops


@functools.lru_cache(maxsize=1)  # The hook asks again at each call of some ops.
def named_ops(text: str) -> tuple[tuple[str, str | None], ...]:
    """Returns each word in a list of ops, with the name of the op that it stands for or None."""
    words = re.findall(r"[\w*]+(?:[.-][\w*]+)*", text)
    return tuple((word, None if "*" in word else _catalog.name_of(word)) for word in words)


def skipped_ops(variables: Mapping[str, str]) -> set[str]:
    named = named_ops(variables.get("OPKILN_DEEPSPEED_SKIP", ""))
    return with_partners({op for _, op in named if op is not None})


def named_parts(variables: Mapping[str, str]) -> list[tuple[str, str | None]]:
    """Returns each word of OPKILN_ENABLE, with the part that it stands for or None.

    A sign stays in its word, so that `-sdpa` and `sdpa=0` switch nothing on.
    """
    text = unicodedata.normalize("NFKC", variables.get("OPKILN_ENABLE", ""))
    words = re.findall(r"[!~-]*[\w*](?:[\w*.=-]*[\w*])?", text)
    parts = {prefix + part: part for part in OPTIONAL_PARTS for prefix in ("", "opkiln.")}
    return [(word, parts.get(word.lower())) for word in words]


def enabled_parts(variables: Mapping[str, str]) -> set[str]:
    return {part for _, part in named_parts(variables) if part is not None}


def require_torch() -> None:
    """Raises an ImportError that says how to install torch, if it is missing or too old.

    The wheel does not depend on torch, because pip would pick NVIDIA's build for everyone.
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"opkiln needs torch. {_HOW_TO_INSTALL}", name="torch") from None
    if release(torch.__version__) < OLDEST_TORCH:
        raise ImportError(
            f"opkiln needs torch {dotted(OLDEST_TORCH)} or newer, not {torch.__version__}. "
            + _HOW_TO_INSTALL
        )
