"""The shell commands that findings suggest as fixes."""

import re
from collections.abc import Iterable

from opkiln import _requirements
from opkiln.diagnosis._facts import VISIBILITY, Facts
from opkiln.diagnosis._system import Gpu

INSTALL_NVIDIA_DRIVER = "sudo ubuntu-drivers install"
WAIT_LONGER = "opkiln report --timeout=600"

# These are the newest ROCm release that torch is built for, and the chips of that build.
ROCM_BUILD = (7, 2)
ROCM_BUILD_CHIPS = re.compile(r"gfx(90[068a]|942|950|1030|110[012]|115[01]|120[01])")


def open_page(url: str) -> str:
    return f"python -m webbrowser {url}"


def install_wheel() -> str:
    return f"{_requirements.installer()} --force-reinstall --no-deps bazel-bin/wheel/opkiln-*.whl"


def install_deepspeed() -> str:
    isolation = " --use-pep517" if _requirements.has_pip() else ""  # uv always isolates.
    return f"{_requirements.installer()}{isolation} deepspeed=={_requirements.TESTED_DEEPSPEED[-1]}"


def install_torch(vendor: str, chip: str | None = None) -> list[str]:
    """Returns commands that use uv, which can find each torch build and works in pip's venvs."""
    backends = {"rocm": f"rocm{_requirements.dotted(ROCM_BUILD)}", "cuda": "auto", "cpu": "cpu"}
    # uv's `auto` looks only at the driver, and torch's builds after cu126 have dropped the V100.
    backend = "cu126" if chip == "sm_70" else backends[vendor]
    install = f"uv pip install --reinstall-package torch torch --torch-backend={backend}"
    if _requirements.has_pip():
        return ["python -m pip install uv", f"python -m {install}"]
    return [install]


def show_only(facts: Facts, gpus: Iterable[Gpu]) -> list[str]:
    """Returns the commands that hide every GPU but `gpus` from the runtime."""
    gpus = list(gpus)
    if any(gpu.rocr_index is None for gpu in gpus):  # ROCr numbers no NVIDIA or WSL2 GPU.
        name = "HIP_VISIBLE_DEVICES" if facts.torch.build == "rocm" else "CUDA_VISIBLE_DEVICES"
        # The runtime's indices count only the GPUs that are visible now.
        visible = facts.variables.get(name, "").split(",")
        names = (dict(enumerate(visible)).get(gpu.index or 0) or str(gpu.index) for gpu in gpus)
        return [f"export {name}={','.join(names)}"]
    # The other variables select among the GPUs that ROCR_VISIBLE_DEVICES leaves, so together they
    # could leave none.
    others = [name for name in VISIBILITY[1:] if name in facts.variables]
    indices = ",".join(str(gpu.rocr_index) for gpu in gpus)
    return [f"unset {' '.join(others)}"] * bool(others) + [f"export ROCR_VISIBLE_DEVICES={indices}"]
