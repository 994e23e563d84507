"""Stands in for an op family that a test does not list in `uses`.

`opkiln.ops` imports every family, so without this every test would depend on all of them.
"""

from typing import NoReturn


class AbsentFamily(BaseException):
    """This is no Exception, so that neither opkiln nor `pytest.raises` can swallow it."""


def __getattr__(name: str) -> type:
    """Gives a class, as that can also stand in an annotation such as `Groups | None`."""
    if name.startswith("__"):
        raise AttributeError(name)
    family = __name__.rpartition("._")[2]

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise AbsentFamily(f'The test calls {name}. Add "{family}" to `uses` in its BUILD.bazel.')

    return type(name, (), {"__new__": refuse})
