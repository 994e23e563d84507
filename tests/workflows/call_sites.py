"""Reads a release of DeepSpeed, without importing it, for the calls that it makes on its ops."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# It takes an op's function first, and passes that a chunk size in the function's place.
_APPLIER = "multi_tensor_applier"


class Call(NamedTuple):
    op: str
    function: str
    positional: int | None  # None if they are unpacked from a sequence.
    keywords: tuple[str | None, ...]


class _Value(NamedTuple):
    """A loaded op, or one of its functions."""

    op: str
    function: str | None = None


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


class Release:
    """Follows each `SomeBuilder().load()` through assignments, to the calls on its result."""

    def __init__(self, package: Path) -> None:
        self._nodes: dict[type, list[tuple[Path, ast.AST]]] = defaultdict(list)
        for path in sorted(package.rglob("*.py")):
            # These name the ops, and implement some for other accelerators. They use none.
            provides_ops = {"op_builder", "accelerator"} & set(path.relative_to(package).parts)
            wanted = ast.ClassDef if provides_ops else ast.Assign | ast.Call
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, wanted):
                    self._nodes[type(node)].append((path, node))
        self._builders = dict(self._builder_names())
        self._variables: dict[tuple[Path, str], _Value] = {}
        self._attributes: dict[str, dict[Path, _Value]] = defaultdict(dict)
        while self._follow_assignments():
            pass

    def _builder_names(self) -> Iterator[tuple[str, str]]:
        for _, builder in self._nodes[ast.ClassDef]:
            for statement in builder.body:
                match statement:
                    case ast.Assign([ast.Name("NAME")], ast.Constant(str(op))):
                        yield builder.name, op

    def _value(self, path: Path, node: ast.AST) -> _Value | None:
        match node:
            case ast.Call(ast.Attribute(ast.Call(builder), "load")):
                op = self._builders.get(_last_name(builder))
                return _Value(op) if op else None
            case ast.Name(name):
                return self._variables.get((path, name))
            case ast.Attribute(owner, name):
                if (value := self._value(path, owner)) and value.function is None:
                    return _Value(value.op, name)
                # Different ops go by one attribute name, so the nearest file that sets it decides.
                if setters := self._attributes.get(name):
                    return setters[max(setters, key=lambda at: len(os.path.commonpath([at, path])))]
        return None

    def _follow_assignments(self) -> bool:
        """Returns whether anything new was learned."""
        learned = False
        for path, assignment in self._nodes[ast.Assign]:
            if not (value := self._value(path, assignment.value)):
                continue
            for target in assignment.targets:
                match target:
                    case ast.Name(name):
                        table, key = self._variables, (path, name)
                    case ast.Attribute(attr=name):
                        table, key = self._attributes[name], path
                    case _:
                        continue
                learned |= key not in table
                table.setdefault(key, value)
        return learned

    def calls(self) -> set[Call]:
        found = set()
        for path, call in self._nodes[ast.Call]:
            callee = call.args[0] if _last_name(call.func) == _APPLIER else call.func
            value = self._value(path, callee)
            if value and value.function:
                unpacks = any(isinstance(argument, ast.Starred) for argument in call.args)
                keywords = tuple(keyword.arg for keyword in call.keywords)
                found.add(Call(*value, None if unpacks else len(call.args), keywords))
        return found

    def unfollowed(self) -> set[tuple[str, str]]:
        """Returns the op and place of each builder whose op is neither assigned nor called."""
        followed = {
            part
            for kind, field in ((ast.Assign, "value"), (ast.Call, "func"))
            for path, node in self._nodes[kind]
            if self._value(path, getattr(node, field))
            for part in ast.walk(getattr(node, field))
        }
        return {
            (op, f"{path.name}:{call.lineno}")
            for path, call in self._nodes[ast.Call]
            if (op := self._builders.get(_last_name(call.func))) and call not in followed
        }
