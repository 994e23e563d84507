"""Findings about the device files through which a runtime reaches a GPU."""

import grp
from collections.abc import Iterator

from opkiln.diagnosis import _advice, _verdict
from opkiln.diagnosis._facts import Facts
from opkiln.diagnosis._finding import Finding, problem
from opkiln.diagnosis._system import System


def _group_name(number: int) -> str:
    """Returns a standard GPU group's name, or else the number: a name could identify a person."""
    try:
        name = grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
    return name if name in ("render", "video") else str(number)


def _amd_cause_and_fix(system: System) -> tuple[str, str]:
    device = "/dev/dri/renderD*" if system.kfd == "usable" else "/dev/kfd"
    needed = f"{device}, through which ROCm reaches the GPU"
    groups = [number for number in system.denied_groups if number != 0]
    if system.container:
        # Groups are given by number, as the container's `render` group need not be the host's.
        flags = "".join(f" --group-add={number}" for number in groups)
        return (
            f"This container may not use {needed}. Start it with these flags.",
            f"docker run --device=/dev/kfd --device=/dev/dri{flags} ...",
        )
    if system.denied_groups and system.kfd != "missing":
        names = ",".join(map(_group_name, groups)) or "render,video"
        return (
            f"You may not open {needed}. Join its group, and log in again.",
            f'sudo usermod -aG {names} "$USER"',
        )
    return (
        f"{device} is missing, so the amdgpu driver is not loaded or does not support this card.",
        "sudo modprobe amdgpu",
    )


def _amd(facts: Facts) -> Iterator[Finding]:
    system, cards = facts.system, [gpu for gpu in facts.gpus if gpu.vendor == "rocm"]
    is_reachable = system.kfd == "usable" and any(gpu.rocr_index is not None for gpu in cards)
    if cards and not is_reachable:
        text, command = _amd_cause_and_fix(system)
        is_problem = any(_verdict.is_meant_for_use(facts, gpu) for gpu in cards)
        yield Finding("device-access", is_problem, text, [command])


def _nvidia(facts: Facts) -> Iterator[Finding]:
    cards = [gpu for gpu in facts.gpus if gpu.vendor == "cuda"]
    if facts.torch.build != "cuda" or not cards or any(gpu.has_driver for gpu in cards):
        return
    if facts.system.container:
        text = "This container has not been given the NVIDIA GPU. Start it with this flag."
        yield problem("device-access", text, "docker run --gpus=all ...")
    else:
        text = "/dev/nvidiactl is missing, so NVIDIA's driver is not loaded. On Ubuntu:"
        yield problem("device-access", text, _advice.INSTALL_NVIDIA_DRIVER)


def _wsl(facts: Facts) -> Finding:
    """Advises for every vendor, because WSL2 does not tell Linux which card it has."""
    text = (
        "torch finds no GPU under WSL2. Any card needs its driver on Windows. An AMD card also "
        "needs a ROCm build of torch, and AMD's bridge to that driver."
    )
    bridge = _advice.open_page("https://github.com/ROCm/librocdxg")
    return Finding("wsl-no-gpu", facts.torch.build == "rocm", text, [bridge])


def findings(facts: Facts) -> Iterator[Finding]:
    if any(gpu.runtime_chip for gpu in facts.gpus):
        return
    if not facts.system.wsl:
        yield from _amd(facts)
        yield from _nvidia(facts)
    elif facts.torch.version and not facts.torch.failure:
        yield _wsl(facts)
