"""An import hook that patches a module as soon as the module has been imported."""

import importlib.abc
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        patch(module)
    except Exception as error:  # A release that has changed this module must still import.
        print(f"opkiln: leaving {module.__name__} as it is: {error!r}", file=sys.stderr)


class _PatchingLoader(importlib.abc.Loader):
    """Wraps a module's real loader, and applies the patch once the module has executed."""

    def __init__(self, loader: importlib.abc.Loader, patch: Patch) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # Tools that find a package's files go by the type of its loader.
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(self._patch, module)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """Lets the other finders locate a module, and wraps its loader if the module has a patch."""

    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self.patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader, self.patches[name])
                return spec
        return None


def install(patches: Mapping[str, Patch]) -> None:
    """Patches the modules that are already imported, and each of the others when it is imported."""
    if any(isinstance(each, _PatchingFinder) and each.patches is patches for each in sys.meta_path):
        return
    sys.meta_path.insert(0, _PatchingFinder(patches))
    for name, patch in patches.items():
        if name in sys.modules:
            _apply(patch, sys.modules[name])
