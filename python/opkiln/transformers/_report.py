"""What `patch` did to a model."""

import dataclasses
import re
from collections.abc import Iterator


def _grouped(entries: dict[str, str]) -> Iterator[str]:
    """Yields one line for the modules of all the layers that have the same entry."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, text in entries.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", path), text), []).append(path)
    for (pattern, text), paths in groups.items():
        where = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "the model"
        yield f"  {where}: {text}"


@dataclasses.dataclass
class Report:
    """Both dicts are keyed by the names in `model.named_modules()`."""

    changed: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = ["opkiln changed:", *_grouped(self.changed)]
        lines = lines if self.changed else ["opkiln changed nothing."]
        return "\n".join([*lines, *(["It left:", *_grouped(self.left)] if self.left else [])])
