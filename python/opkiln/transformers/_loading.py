"""For `OPKILN_ENABLE=transformers`: patches each model that `from_pretrained` returns."""

import functools
from types import ModuleType
from typing import Any

from opkiln import _notices


def _patch(model: Any) -> None:
    name = type(model).__name__
    try:
        from opkiln.transformers._patch import patch

        report = patch(model)
    except Exception as error:  # A program that has not asked for this call must still load.
        _notices.say_once(f"leaving {name} as it is: {error!r}")
        return
    _notices.say_once(
        f"patched {len(report.changed)} modules of {name}, and left {len(report.left)}. "
        "opkiln.transformers.patch() returns the reasons."
    )


def _wrap_loader(module: ModuleType) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        _patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # It may add what it found.
        return loaded

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


BY_MODULE = {"transformers.modeling_utils": _wrap_loader}
