"""Tells the user, once, what opkiln has left undone."""

import functools
import sys


@functools.cache
def say_once(message: str) -> None:
    print(f"opkiln: {message}", file=sys.stderr)
