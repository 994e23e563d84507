"""Stands in for an op family, or one of DeepSpeed's ops, that a test does not list in `uses`.

`opkiln.ops` imports every family, so without this every test would depend on all of them. The hook
leaves an op to DeepSpeed if its adapter is missing, so without this a test could pass unawares.
"""

from typing import NoReturn

_PACKAGE, _, _MODULE = __name__.rpartition(".")
_PART = {
    "opkiln.ops": _MODULE.removeprefix("_"),
    "opkiln.ops._attention": "attention/api",
}.get(_PACKAGE, f"deepspeed/{_MODULE}")


class AbsentPart(BaseException):
    """This is no Exception, so that neither opkiln nor `pytest.raises` can swallow it."""


def _refuse(action: str) -> NoReturn:
    raise AbsentPart(f'The test {action}. Add "{_PART}" to `uses` in its BUILD.bazel.')


def __getattr__(name: str) -> type:
    """Gives a class, as that can also stand in an annotation such as `Groups | None`."""
    if name == "__all__":  # The hook reads this when DeepSpeed loads the op.
        _refuse(f"loads {_MODULE}")
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {"__new__": lambda *args, **kwargs: _refuse(f"calls {name}")})
