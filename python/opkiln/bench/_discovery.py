"""Finds the benchmarks in `_families`.

The modules are parsed and not imported, so that `--help` and `--load` need no torch.
"""

import ast
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _catalog
from opkiln.bench import _families

_LISTS = "ON_GPU", "ON_CPU"


class Benchmark(NamedTuple):
    name: str  # As `--ops` spells it.
    family: str
    needs_gpu: bool

    def load(self) -> Callable[..., Any]:
        """Imports the family's module, and with it torch, and returns the function."""
        module = importlib.import_module(f"{_families.__name__}.{self.family}")
        function: Callable[..., Any] = getattr(module, self.name.replace("-", "_"))
        return function


def _declared_in(path: Path) -> Iterator[Benchmark]:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=target)], value=names) if target in _LISTS:
                for name in ast.literal_eval(names):
                    yield Benchmark(name, path.stem, needs_gpu=target == "ON_GPU")


def find() -> dict[str, Benchmark]:
    """Returns them by name: those in the catalog in its order, then the rest by family."""
    found: dict[str, Benchmark] = {}
    for path in sorted(Path(_families.__file__).parent.glob("[!_.]*.py")):
        for each in _declared_in(path):
            if (first := found.setdefault(each.name, each)) is not each:
                raise ValueError(f"{first.family} and {each.family} both declare {each.name!r}.")
    listed = [name for op in _catalog.OPS for name in op.benchmarks if name in found]
    return {name: found[name] for name in [*listed, *found]}
