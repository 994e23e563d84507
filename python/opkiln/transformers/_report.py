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
    """What `patch` did to a model. It prints as a summary.

    Args:
        changed: What was replaced in each module, by its name in `model.named_modules()`.
        left: Why each of the others that `patch` looked at was left as it is, by the same names.

    Raises:
        TypeError: `changed` or `left` is not a dict.
    """

    changed: dict[str, str]
    left: dict[str, str]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, dict):
                raise TypeError(f"{name} must be a dict, not {type(value).__name__}.")

    def __str__(self) -> str:
        lines = ["opkiln changed:", *_grouped(self.changed)]
        lines = lines if self.changed else ["opkiln changed nothing."]
        return "\n".join([*lines, *(["It left:", *_grouped(self.left)] if self.left else [])])


Report.__module__ = "opkiln.transformers"  # A pickled report names its class by this.
