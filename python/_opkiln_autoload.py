"""Calls `opkiln.deepspeed.enable()` when DeepSpeed is imported, and acts on `OPKILN_ENABLE`.

opkiln.pth runs this in every interpreter of the environment, so it imports nothing that start-up
has not already imported.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would take milliseconds.
if TYPE_CHECKING:
    from typing import Any


class _DeepSpeedWatcher:
    """An import finder that watches for `import deepspeed`, and never finds a module itself."""

    _seen = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "deepspeed" or self._seen:
            return
        self._seen = True
        try:
            from opkiln import _requirements, _variables

            _variables.warn()
            if not _requirements.is_hook_turned_off(os.environ):
                from opkiln.deepspeed import enable

                enable()
        except Exception as error:  # DeepSpeed must import whatever state opkiln is in.
            print(f"opkiln: not serving DeepSpeed: {error!r}", file=sys.stderr)


def _switch_on_what_is_named() -> None:
    from opkiln import _after_import, _requirements, _variables

    _variables.warn()
    named = _requirements.enabled_parts(os.environ)
    if "sdpa" in named:
        from opkiln import sdpa

        _after_import.install({"torch": lambda _: sdpa.enable()})
    if "transformers" in named:
        from opkiln import transformers
        from opkiln.transformers import _loading

        transformers.enable()
        _after_import.install(_loading.BY_MODULE)
    if "openfold" in named:
        from opkiln import openfold

        openfold.enable()


class _TorchWatcher:
    """An import finder that reads `OPKILN_ENABLE` as late as it can, since a program may set it.

    transformers and OpenFold import torch before any module that opkiln changes or supplies.
    """

    _seen = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != "torch" or self._seen:
            return None
        # A misspelt name counts too, so that it gets its warning.
        if not any(each.startswith("OP") and "ENAB" in each for each in map(str.upper, os.environ)):
            return None
        self._seen = True
        try:
            _switch_on_what_is_named()
        except Exception as error:  # torch must import whatever state opkiln is in.
            print(f"opkiln: ignoring OPKILN_ENABLE: {error!r}", file=sys.stderr)
            return None
        import importlib.util

        # The search starts again, as it is already past the finder that has just been put first.
        return importlib.util.find_spec(name)


sys.meta_path[:0] = _DeepSpeedWatcher(), _TorchWatcher()
