"""Lets transformers' own code run on an object with a few attributes swapped."""

from typing import Any


class StandIn:
    """Reads and writes as `real` does, but for the attributes that are given.

    The real object never changes, so other threads and other models that share it see nothing.
    """

    def __init__(self, real: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._real, name)
