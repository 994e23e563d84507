"""Serves opkiln's ops to an unmodified DeepSpeed."""

from opkiln.deepspeed import _patches
from opkiln.deepspeed._hook import after_import

__all__ = ["enable"]


def enable() -> None:
    """Makes DeepSpeed load opkiln's ops in place of compiling its own.

    An installed wheel does this by itself when DeepSpeed is imported. Call it where Python runs no
    `.pth` file: from `PYTHONPATH`, or after `pip install --target`. It may be called more than
    once, before or after `import deepspeed`, and holds for this process only.
    """
    after_import.install(_patches.BY_MODULE)
