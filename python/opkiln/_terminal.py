"""Colours and wraps the commands' output, but only when it goes to a terminal."""

import os
import shutil
import sys


def width() -> int:
    return min(max(shutil.get_terminal_size().columns, 40), 100) if sys.stdout.isatty() else 10**6


def _coloured(code: int, text: str) -> str:
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{code}m{text}\x1b[0m" if is_wanted and sys.stdout.isatty() else text


def bad(text: str) -> str:
    return _coloured(31, text)


def good(text: str) -> str:
    return _coloured(32, text)
