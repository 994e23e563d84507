"""One conclusion of the report: a problem or a note, with the commands that act on it."""

import dataclasses


@dataclasses.dataclass
class Finding:
    code: str  # Scripts match on the code, so it stays the same from release to release.
    needs_fixing: bool
    text: str
    commands: list[str]


def problem(code: str, text: str, *commands: str) -> Finding:
    return Finding(code, True, text, [*commands])


def note(code: str, text: str, *commands: str) -> Finding:
    return Finding(code, False, text, [*commands])
