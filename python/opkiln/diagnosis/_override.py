"""HSA_OVERRIDE_GFX_VERSION, with which an AMD GPU poses as another chip."""

import re
from collections.abc import Iterator

from opkiln.diagnosis._facts import Facts
from opkiln.diagnosis._finding import Finding
from opkiln.diagnosis._system import Gpu, chip_name

_VARIABLE = "HSA_OVERRIDE_GFX_VERSION"
# Chips that can run each other's code. The gfx11s differ in registers and in hardware faults that
# the compiler works around, so between their rows, code loads and then fails now and then.
_RELATIVES = [
    ("gfx900", "gfx902", "gfx909", "gfx90c"),
    ("gfx1010", "gfx1011", "gfx1012", "gfx1013"),
    tuple(f"gfx103{stepping}" for stepping in range(8)),
    ("gfx1100", "gfx1101"),
    ("gfx1102", "gfx1103"),
    ("gfx1150", "gfx1152", "gfx1153"),
    ("gfx1200", "gfx1201"),
]


def _parse(value: str) -> str | None:
    """As the runtime does, which finds no GPU at all if it cannot."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\.\s*([0-9]{1,9})\.\s*([0-9]{1,9})", value)
    if match is None:
        return None
    major, minor, stepping = map(int, match.groups())
    return chip_name(major, minor, stepping) if major < 64 and max(minor, stepping) < 256 else None


def _relatives(chip: str) -> tuple[str, ...]:
    return next((row for row in _RELATIVES if chip in row), (chip,))


def _variable_of(facts: Facts, gpu: Gpu) -> str:
    own = f"{_VARIABLE}_{gpu.node}"
    return own if own in facts.variables else _VARIABLE


def is_at_fault(facts: Facts) -> bool:
    return any(finding.needs_fixing for finding in findings(facts))


def stand_in(facts: Facts, gpu: Gpu) -> str | None:
    """Returns a chip that the GPU could pose as, if torch has code for that and not for its own."""
    if gpu.chip is None or gpu.chip in facts.torch.architectures:
        return None
    return next((each for each in _relatives(gpu.chip) if each in facts.torch.architectures), None)


def pose_as(facts: Facts, gpu: Gpu, chip: str) -> str:
    """Beside a different card, only this GPU's own variable will do."""
    is_alone = all(each.chip == gpu.chip for each in facts.gpus if each.node is not None)
    name = _variable_of(facts, gpu) if is_alone or gpu.node is None else f"{_VARIABLE}_{gpu.node}"
    return f"export {name}={int(chip[3:-2])}.{int(chip[-2], 16)}.{int(chip[-1], 16)}"


def _judge(facts: Facts, name: str, gpu: Gpu | None) -> Finding:
    setting, pretended = f"{name}={facts.variables[name]}", _parse(facts.variables[name])
    real = gpu.chip if gpu else None
    better = stand_in(facts, gpu) if gpu else None
    commands = [f"unset {name}", *([pose_as(facts, gpu, better)] if gpu and better else [])]
    if pretended is None:
        text = f"{setting} is malformed, so the runtime finds no GPU. It takes three numbers, such as 10.3.0."
        return Finding(
            "override-malformed",
            facts.torch.build != "cuda",
            f"{text} The real chip is {real}." if real else text,
            commands,
        )
    if real is None:
        text = f"{setting} would make an AMD GPU pose as {pretended}. No real chip is known here to compare with."
        return Finding("override-unchecked", False, text, commands)

    posing = f"{setting} makes a {real} pose as {pretended}"
    if real == pretended:
        return Finding("override-needless", False, f"{posing}, which it is. Remove it.", commands)
    if pretended not in _relatives(real):
        if real.startswith("gfx11") and pretended.startswith("gfx11"):
            text = f"{posing}. The two differ enough for page faults and hangs."
            has_way_out = bool(better) or real in facts.torch.architectures
            advice = (
                "Replace it."
                if better
                else "Remove it."
                if has_way_out
                else "Remove it once torch has code for this chip."
            )
            return Finding("override-risky", has_way_out, f"{text} {advice}", commands)
        return Finding(
            "override-wrong", True, f"{posing}, whose code it cannot run. Do not keep it.", commands
        )
    if real in facts.torch.architectures:
        return Finding(
            "override-needless",
            False,
            f"{posing}, but this torch has code for {real}. Remove it.",
            commands,
        )
    if facts.torch.build == "rocm" and pretended not in facts.torch.architectures:
        return Finding(
            "override-wrong",
            True,
            f"{posing}, for which this torch has no code either. Do not keep it.",
            commands,
        )
    text = f"{posing}, a close relative. Keep it while torch has no code for {real}."
    return Finding("override-right", False, text, [pose_as(facts, gpu, pretended)] if gpu else [])


def findings(facts: Facts) -> Iterator[Finding]:
    cards = [gpu for gpu in facts.gpus if gpu.vendor == "rocm" and gpu.chip]
    # A card that a visibility variable hides cannot come to harm.
    cards = [gpu for gpu in cards if gpu.index is not None] or cards
    for name in (each for each in facts.variables if each.startswith(_VARIABLE)):
        affected = {gpu.chip: gpu for gpu in cards if _variable_of(facts, gpu) == name}
        for gpu in [*affected.values()] or [None]:
            yield _judge(facts, name, gpu)
