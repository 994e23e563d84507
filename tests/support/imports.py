"""Cuts what importing torch, DeepSpeed and transformers costs a test's process."""

import gc
import inspect
import sys

_MANY_MODULES = 20
_frozen_modules = 0
_search_for_module = inspect.getmodule


def module_of(value, _filename=None):
    """Stands in for `inspect.getmodule`, which resolves every module's path to place a frame."""
    if inspect.isframe(value):
        module = sys.modules.get(value.f_globals.get("__name__"))
        if getattr(module, "__file__", None) == value.f_code.co_filename:
            return module
    return _search_for_module(value, _filename)


def freeze():
    """What has been imported lasts, so this hides it from the collector once there is much more."""
    global _frozen_modules
    if len(sys.modules) >= _frozen_modules + _MANY_MODULES:
        if _frozen_modules:  # A test has run, and its garbage would stay for good.
            gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)
