"""Writes docs/api.md from the docstrings of every name in the public packages' `__all__`.

Docstrings are in Google's style: Markdown prose in which an indented paragraph is a formula, and
then the sections Args, Returns and Raises. The page shows no annotation and nothing that a class
inherits from torch, so it is the same under every release of torch and Python.
"""

import importlib
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import opkiln

PAGE = "docs/api.md"
COMMAND = "tools/bazel run //tests/docs:reference"

_WIDTH = 100
_SUBMODULES = ["flash_attn.bert_padding", "flash_attn.layers.rotary"]


class Docstring(NamedTuple):
    paragraphs: list[str]
    args: dict[str, str]
    returns: str
    raises: dict[str, str]


class Entry(NamedTuple):
    """A public function, class or method."""

    name: str
    value: Any
    owners: tuple[str, ...] = ()  # The public classes that have this method.


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _items(section: str) -> dict[str, str]:
    """Reads `name: text` items, each of which may continue on lines that are indented further."""
    _, *parts = re.split(r"(?m)^    (\w+): ", section)
    return dict(zip(parts[::2], map(_one_line, parts[1::2]), strict=True))


def parse(value: Any) -> Docstring:
    """Reads the object's own docstring, where `inspect.getdoc` would fall back on a base's."""
    text = inspect.cleandoc(value.__doc__ or "")
    prose, *parts = re.split(r"(?m)^(Args|Returns|Raises):\n", text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    return Docstring(
        [each for each in prose.rstrip().split("\n\n") if each],
        _items(sections.get("Args", "")),
        _one_line(sections.get("Returns", "")),
        _items(sections.get("Raises", "")),
    )


def is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "opkiln"


def signature(value: Callable[..., Any]) -> inspect.Signature:
    """Returns the parameters that a caller passes, without their annotations."""
    parameters = inspect.signature(value).parameters.values()
    passed = [each for each in parameters if each.name not in ("self", "cls")]
    return inspect.Signature([each.replace(annotation=each.empty) for each in passed])


def _methods(kind: type) -> Iterator[tuple[str, Any]]:
    """Yields the public methods that opkiln defines, on the class or on a private base."""
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(names):
        if not name.startswith("_") and callable(method := getattr(kind, name)):
            # torch wraps each class's `step` when the first optimizer of that class is made.
            yield name, inspect.unwrap(getattr(method, "__func__", method))


def packages() -> list[ModuleType]:
    names = sorted([*opkiln.__all__, *_SUBMODULES])
    return [importlib.import_module(f"opkiln.{name}") for name in names]


def entries(package: ModuleType) -> list[Entry]:
    """Lists each name, followed by its methods. Methods that classes share come once, last."""
    values = {name: getattr(package, name) for name in sorted(package.__all__)}
    owners: dict[tuple[str, Any], list[str]] = {}
    for name, value in values.items():
        for method in _methods(value) if inspect.isclass(value) else ():
            owners.setdefault(method, []).append(name)
    methods = [Entry(name, value, tuple(classes)) for (name, value), classes in owners.items()]

    listed = []
    for name, value in values.items():
        listed.append(Entry(name, value))
        listed += [
            each._replace(name=f"{name}.{each.name}") for each in methods if each.owners == (name,)
        ]
    for method in (each for each in methods if len(each.owners) > 1):
        is_taken = any(each.name == method.name for each in listed)
        listed.append(
            method._replace(name=f"{method.owners[0]}.{method.name}") if is_taken else method
        )
    return listed


def _call(package: ModuleType, entry: Entry) -> str:
    """Returns the signature, over several lines if it is long."""
    name = entry.name if entry.owners else f"{package.__name__}.{entry.name}"
    if inspect.isclass(entry.value):
        name = f"class {name}"
        if not is_ours(entry.value.__init__):
            return f"{name}(...)"
    parameters = str(signature(entry.value))[1:-1]
    if len(f"{name}({parameters})") <= _WIDTH:
        return f"{name}({parameters})"
    # Lines may break only before a parameter, and not within a default such as `(0.9, 0.999)`.
    words = [each.replace(" ", "\0") for each in re.split(r"(?<=,) (?=\*|\w+[=,])", parameters)]
    lines = textwrap.indent(textwrap.fill(" ".join(words), _WIDTH - 4), "    ")
    return f"{name}(\n{lines}\n)".replace("\0", " ")


def _linked(text: str) -> str:
    """Turns the path of a page of the manual into a link from docs/api.md."""
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", text)


def _blocks(value: Any) -> Iterator[str]:
    """Yields a docstring as blocks of Markdown."""
    docstring = parse(value)
    for paragraph in docstring.paragraphs:
        is_formula = paragraph.startswith(" ")
        yield f"```text\n{textwrap.dedent(paragraph)}\n```" if is_formula else _linked(paragraph)
    if docstring.args:
        yield _table("Argument", "Meaning", docstring.args)
    if docstring.returns:
        yield f"**Returns:** {_linked(docstring.returns)}"
    if docstring.raises:
        yield _table("Raises", "When", docstring.raises)


def _table(left: str, right: str, items: dict[str, str]) -> str:
    cells = {name: _linked(text).replace("|", r"\|") for name, text in items.items()}
    rows = [f"| `{name}` | {text} |" for name, text in cells.items()]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *rows])


def _link(heading: str) -> str:
    anchor = re.sub(r"[^\w-]", "", heading).lower()
    return f"[`{heading}`](#{anchor})"


def _heading(package: ModuleType, entry: Entry) -> str:
    """A name that an earlier package has too is qualified, to have an anchor of its own."""
    earlier = packages()[: packages().index(package)]
    is_taken = any(entry.name in each.__all__ for each in earlier)
    return f"{package.__name__}.{entry.name}" if is_taken else entry.name


def _contents(package: ModuleType) -> str:
    lines = [f"- {_link(package.__name__)}"]
    for entry in entries(package):
        indent = "    " if len(entry.owners) == 1 else "  "
        summary = "".join(parse(entry.value).paragraphs[:1])
        lines.append(f"{indent}- {_link(_heading(package, entry))}: {_one_line(summary)}")
    return "\n".join(lines)


def _section(package: ModuleType) -> Iterator[str]:
    yield f"## `{package.__name__}`"
    yield from _blocks(package)
    for entry in entries(package):
        yield f"{'####' if len(entry.owners) == 1 else '###'} `{_heading(package, entry)}`"
        yield f"```py\n{_call(package, entry)}\n```"
        if len(entry.owners) > 1:
            yield f"A method of {', '.join(map(_link, entry.owners))}."
        yield from _blocks(entry.value)


def page() -> str:
    """Returns the text of docs/api.md."""
    blocks = [
        f"<!-- Generated from the docstrings by `{COMMAND}`. Edit those, not this page. -->",
        "# API reference",
        *_blocks(opkiln),
        "## Contents",
        "\n".join(map(_contents, packages())),
        *(block for package in packages() for block in _section(package)),
    ]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    root = Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    if not (root / PAGE).parent.is_dir():
        raise SystemExit(f"Run `{COMMAND}` from the root of the repository.")
    (root / PAGE).write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
