"""Findings about the GPUs, and each one's verdict."""

import grp
from collections.abc import Iterator

from opkiln import _code_objects
from opkiln.diagnosis import _override
from opkiln.diagnosis._facts import VISIBILITY, Facts
from opkiln.diagnosis._finding import Finding, install_torch, show_only
from opkiln.diagnosis._system import Gpu

BUILD_NAMES = {"rocm": "ROCm", "cuda": "NVIDIA", "cpu": "CPU"}
_DOCKER = "docker run --device=/dev/kfd --device=/dev/dri"


def _wheel_lacks(facts: Facts, gpu: Gpu) -> bool:
    chip = gpu.runtime_chip or gpu.chip
    if chip is None or facts.wheel.version is None:
        return False
    return not set(_code_objects.runnable_on(chip)) & set(facts.wheel.architectures)


def _torch_lacks(facts: Facts, gpu: Gpu) -> bool:
    chip, listed = gpu.runtime_chip or gpu.chip, facts.torch.architectures
    return bool(
        not gpu.torch_runs
        and facts.torch.build == gpu.vendor
        and chip
        and listed
        and chip not in listed
    )


def obstacle(facts: Facts, gpu: Gpu) -> str | None:
    """Returns the first thing that keeps opkiln from this GPU."""
    if facts.torch.build != gpu.vendor:
        build = facts.torch.build
        return f"torch is the {BUILD_NAMES[build]} build" if build else "there is no working torch"
    reasons = {
        "torch has no code for it": _torch_lacks(facts, gpu),
        "this wheel has no code for it": _wheel_lacks(facts, gpu),
        "the runtime fails on it": gpu.failure,
        "the runtime failed": facts.torch.failure and gpu.torch_runs is None,
        "the runtime does not list it": gpu.runtime_chip is None,
        "torch fails on it": not gpu.torch_runs,
        "the runtime does not load opkiln's code": gpu.load_errors,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_meant_for_use(facts: Facts, gpu: Gpu) -> bool:
    """A laptop's graphics, or a card that the host has kept from a container, may be of no interest."""
    return facts.torch.build == gpu.vendor or (gpu.has_driver and not gpu.is_integrated)


def _wrong_build(facts: Facts) -> Iterator[Finding]:
    build = facts.torch.build
    if build is None or any(
        gpu.vendor == build and gpu.has_driver and not gpu.is_integrated for gpu in facts.gpus
    ):
        return
    others = sorted(
        (gpu for gpu in facts.gpus if gpu.vendor != build),
        key=lambda gpu: not _is_meant_for_use(facts, gpu),
    )
    for gpu in others[:1]:
        text = (
            f"torch {facts.torch.version} is the {BUILD_NAMES[build]} build, which cannot use "
            f"{gpu.label}. Install the {BUILD_NAMES[gpu.vendor]} build."
        )
        is_problem = _is_meant_for_use(facts, gpu) and not any(
            each.torch_runs for each in facts.gpus
        )
        yield Finding("torch-build", is_problem, text, install_torch(gpu.vendor))


def _group_name(number: int) -> str:
    """Any other name could be a person's."""
    try:
        name = grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
    return name if name in ("render", "video") else str(number)


def _access(facts: Facts) -> Iterator[Finding]:
    system, cards = facts.system, [gpu for gpu in facts.gpus if gpu.vendor == "rocm"]
    if system.wsl or not cards or any(gpu.runtime_chip for gpu in facts.gpus):
        return
    if system.kfd == "usable" and any(gpu.rocr_index is not None for gpu in cards):
        return
    is_problem = any(_is_meant_for_use(facts, gpu) for gpu in cards)
    device = "/dev/dri/renderD*" if system.kfd == "usable" else "/dev/kfd"
    groups = [number for number in system.denied_groups if number != 0]
    if system.container:
        # By number, as the container's own `render` group need not be the host's.
        flags = "".join(f" --group-add={number}" for number in groups)
        text = f"This container may not use {device}, through which ROCm reaches the GPU. Start it with these flags."
        yield Finding("device-access", is_problem, text, [f"{_DOCKER}{flags} ..."])
    elif system.denied_groups and system.kfd != "missing":
        names = ",".join(map(_group_name, groups)) or "render,video"
        text = f"You may not open {device}, through which ROCm reaches the GPU. Join its group, and log in again."
        yield Finding("device-access", is_problem, text, [f'sudo usermod -aG {names} "$USER"'])
    else:
        text = f"{device} is missing, so the amdgpu driver is not loaded or does not support this card."
        yield Finding("device-access", is_problem, text, ["sudo modprobe amdgpu"])


def _crash(facts: Facts, usable: list[Gpu]) -> Iterator[Finding]:
    if not facts.torch.failure or facts.torch.version is None or facts.wheel.native_failure:
        return
    text = f"While {facts.torch.doing}, the probe {facts.torch.failure}"
    survivors = usable or [gpu for gpu in facts.gpus if gpu.torch_runs and not gpu.failure]
    if survivors and all(gpu.rocr_index is not None for gpu in survivors):
        if all(gpu in survivors for gpu in facts.gpus if gpu.rocr_index is not None):
            survivors = [max(survivors, key=lambda gpu: not gpu.is_integrated)]  # They only clash.
        chips = ", ".join(dict.fromkeys(gpu.chip or "card" for gpu in survivors))
        advice = f"On its own, the {chips} works. Hide the rest."
        yield Finding("runtime-crash", True, f"{text}. {advice}", show_only(facts, survivors))
    else:
        log = "AMD_LOG_LEVEL=3 " * (facts.torch.build == "rocm")
        command = f"{log}python -c \"import torch; print(torch.ones(1, device='cuda'))\""
        yield Finding("runtime-crash", True, f"{text}. This repeats it without opkiln.", [command])


def _lack_of_code(facts: Facts, gpu: Gpu) -> Iterator[Finding]:
    chip = gpu.runtime_chip or gpu.chip or ""
    if _torch_lacks(facts, gpu):
        text = f"torch {facts.torch.version} has no code for {chip}, only for {' '.join(facts.torch.architectures)}."
        if relative := _override.stand_in(facts, gpu):
            yield Finding(
                "torch-no-code",
                True,
                f"{text} The card can pose as {relative}.",
                [_override.pose_as(facts, gpu, relative)],
            )
            gpu, chip = Gpu(gpu.vendor, chip=relative), relative
        else:
            yield Finding(
                "torch-no-code",
                True,
                f"{text} Install a build that has.",
                install_torch(gpu.vendor),
            )
    if _wheel_lacks(facts, gpu):
        text = f"opkiln {facts.wheel.version} has no code for {chip}."
        others = [each.runtime_chip for each in facts.gpus if each.runtime_chip and each.torch_runs]
        if _code_objects.runnable_on(chip):
            commands = [
                _code_objects.build_command([chip, *others]),
                "python -m pip install --force-reinstall --no-deps bazel-bin/wheel/opkiln-*.whl",
            ]
            yield Finding("wheel-no-code", True, f"{text} Build a wheel that has.", commands)
        else:
            yield Finding(
                "wheel-no-code",
                True,
                f"{text} It cannot be built for that chip; please report this.",
                ["opkiln report --json"],
            )


def _unusable(facts: Facts, gpu: Gpu) -> Iterator[Finding]:
    if lacks := list(_lack_of_code(facts, gpu)):
        yield from lacks
    elif gpu.torch_runs is False:
        yield Finding(
            "torch-fails",
            True,
            f"torch fails on {gpu.label}: {gpu.torch_error or 'a wrong result'}",
            install_torch(gpu.vendor),
        )
    elif gpu.load_errors:
        version = facts.runtime.version
        text = f"Runtime {version} does not load opkiln's code on {gpu.label}, and may be too old for it: {next(iter(gpu.load_errors.values()))}"
        upgrade = install_torch("rocm") if gpu.vendor == "rocm" else ["sudo ubuntu-drivers install"]
        yield Finding("load-fails", True, text, upgrade)


def _integrated_beside_card(facts: Facts, gpu: Gpu, cards: list[Gpu]) -> Finding:
    is_first = gpu.index == 0
    text = f"{gpu.label} is the processor's own graphics"
    text += (
        ", and comes before the real card, so programs will take it."
        if is_first
        else ", and DeepSpeed's launcher would start a rank on it."
    )
    commands = show_only(facts, cards)
    if any(card.rocr_index is None for card in cards):
        commands = [f"export HIP_VISIBLE_DEVICES={','.join(str(card.index) for card in cards)}"]
    return Finding("integrated-gpu", is_first, f"{text} Hide it.", commands)


def _none_listed(facts: Facts) -> Iterator[Finding]:
    if variables := [name for name in VISIBILITY if name in facts.variables]:
        text = f"The runtime lists no GPU. {' and '.join(variables)} may be hiding them."
        is_deliberate = any(facts.variables[name].strip() in ("", "-1") for name in variables)
        yield Finding("gpus-hidden", not is_deliberate, text, [f"unset {' '.join(variables)}"])
    else:
        text = f"Linux has a GPU, but the runtime lists none: {facts.runtime.start_error or 'it gave no reason'}"
        command = (
            "nvidia-smi" if facts.torch.build == "cuda" else "sudo dmesg | grep -i -e amdgpu -e kfd"
        )
        yield Finding("runtime-no-gpu", True, text, [command])


def findings(facts: Facts) -> Iterator[Finding]:
    yield from _wrong_build(facts)
    yield from (access := list(_access(facts)))
    yield from _override.findings(facts)
    usable = [gpu for gpu in facts.gpus if obstacle(facts, gpu) is None]
    yield from _crash(facts, usable)
    if (
        (facts.torch.failure and usable)
        or _override.is_at_fault(facts)
        or facts.wheel.native_failure
    ):
        return  # What is left may go away with these.

    own = [gpu for gpu in facts.gpus if gpu.vendor == facts.torch.build and gpu.has_driver]
    listed = [gpu for gpu in own if gpu.runtime_chip]
    if own and not listed and not access and not facts.torch.failure:
        yield from _none_listed(facts)
    cards = [gpu for gpu in listed if not gpu.is_integrated]
    for gpu in listed or own * bool(facts.torch.failure):
        if gpu.is_integrated and cards:
            yield _integrated_beside_card(facts, gpu, cards)
        else:
            yield from _unusable(facts, gpu)
