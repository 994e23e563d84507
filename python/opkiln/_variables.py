"""Names the mistakes in opkiln's environment variables, which would otherwise just do nothing."""

import difflib
import os
import re
import sys
from collections.abc import Iterator, Mapping

from opkiln import _catalog, _requirements, _spelling

_PREFIX = "OPKILN"
_SWITCHES = "OPKILN_DEEPSPEED", "OPKILN_IO_URING"
_SKIP = "OPKILN_DEEPSPEED_SKIP"
_ENABLE = "OPKILN_ENABLE"
# The wheel does not read these, but whoever builds it or runs its tests has them set.
_OF_THE_BUILD = [f"{_PREFIX}_{name}" for name in ("CACHE_DIR", "CONDA_CHANNEL", "DEBIAN_MIRROR")]
_OF_THE_TESTS = rf"{_PREFIX}_(CALLER|KERNEL_FILES|MACHINE_CODE|\w+_PYTHON|(MOCK|TEST)_\w+)"
_NAMES = [*_SWITCHES, _SKIP, _ENABLE, *_OF_THE_BUILD]

_said: set[str] = set()


def _is_meant_for_opkiln(name: str) -> bool:
    """Whether a variable is one of opkiln's or a misspelling of one, even within the prefix."""
    if re.fullmatch(_OF_THE_TESTS, name):
        return False
    start = _spelling.folded(name)[: len(_PREFIX)].upper()
    return difflib.SequenceMatcher(None, start, _PREFIX).ratio() > 0.8


def _unknown_name(name: str) -> str:
    # The prefix is left out, as it would make any two names look alike.
    endings = {each[len(_PREFIX) :]: each for each in _NAMES}
    typed = _spelling.folded(name)[len(_PREFIX) :]
    # The variable for skipping is so like the hook's own that its last word has to decide.
    meant = _SKIP if "skip" in typed else endings.get(_spelling.nearest(typed, endings) or "")
    if meant:
        return f"{name} is set, but opkiln has no such variable. Did you mean {meant}?"
    return f"{name} is set, but opkiln reads only {', '.join(_SWITCHES)}, {_SKIP} and {_ENABLE}."


def _unknown_op(word: str) -> str:
    hint = _spelling.suggestion(word, _catalog.SPELLINGS)
    if word.lower() in ("all", "*", *_requirements.ON):
        hint = " To leave every op to DeepSpeed, set OPKILN_DEEPSPEED=0."
    return f"{_SKIP} has {word!r}, which names no op that opkiln serves.{hint}"


def _unknown_part(word: str) -> str:
    parts = _requirements.OPTIONAL_PARTS
    hint = _spelling.suggestion(word, parts) if word.isalnum() else ""
    listed = f"{', '.join(parts[:-1])} and {parts[-1]}"
    return f"{_ENABLE} has {word!r}, but can name only {listed}.{hint}"


def mistakes(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name of a variable and a message, for each thing that opkiln has to ignore."""
    for name in sorted(variables):
        if name not in _NAMES and _is_meant_for_opkiln(name):
            yield name, _unknown_name(name)
    for name in _SWITCHES:
        if _requirements.setting(name, variables) not in (
            "",
            *_requirements.ON,
            *_requirements.OFF,
        ):
            yield name, f"{name}={variables[name]!r} is neither 0 nor 1, so it counts as 1."
    for word, op in _requirements.named_ops(variables.get(_SKIP, "")):
        if op is None and word.lower() not in _requirements.OFF:
            yield _SKIP, _unknown_op(word)
    for word, part in _requirements.named_parts(variables):
        if part is None and word.lower() not in _requirements.OFF:
            yield _ENABLE, _unknown_part(word)


def warn() -> None:
    """Prints each mistake in the environment, once in the life of the process."""
    for _, message in mistakes(os.environ):
        if message not in _said:
            _said.add(message)
            print(f"opkiln: {message}", file=sys.stderr)
