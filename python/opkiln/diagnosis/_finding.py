"""A conclusion of the report."""

import dataclasses


@dataclasses.dataclass
class Finding:
    code: str  # Stays the same from release to release, for scripts.
    needs_fixing: bool
    text: str
    commands: list[str]


def problem(code: str, text: str, *commands: str) -> Finding:
    return Finding(code, True, text, [*commands])


def note(code: str, text: str, *commands: str) -> Finding:
    return Finding(code, False, text, [*commands])
