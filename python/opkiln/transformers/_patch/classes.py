"""Makes the subclass that replaces each of transformers' classes."""

import functools
from types import ModuleType
from typing import Any

from opkiln.transformers._patch import attention, backbone, families, hub, layer, loss, mlp, norm

# Each of these modules has `WHAT` for the report, `methods` for the subclass, and `stages` for the
# comparison.
_BY_ROLE = {
    "Attention": attention,
    "DecoderLayer": layer,
    "MLP": mlp,
    "RMSNorm": norm,
    "backbone": backbone,
}


def replacement_for(kind: type) -> ModuleType | None:
    """Returns None for a class that is not of a known family."""
    return _BY_ROLE.get(families.role_of(kind) or "")


@functools.cache
def subclass_of(original: Any) -> type:
    """It has the name of the original, by which checkpoints, FSDP and DeepSpeed know a class."""
    methods = (replacement_for(original) or loss).methods(original)
    functools.update_wrapper(methods["forward"], original.forward)  # The Trainer reads it.

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return unpickle, (original,), *original.__reduce_ex__(self, max(protocol, 2))[2:]

    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    marks = {"_is_opkilns": True, "__reduce_ex__": __reduce_ex__} | hub.opt_out(original)
    made: type = type(original)(original.__name__, (original,), names | marks | methods)
    return made


def unpickle(original: type) -> Any:
    """Pickles of patched models name this function, so it must keep its name and its place."""
    return object.__new__(subclass_of(original))
