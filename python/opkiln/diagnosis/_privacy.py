"""Takes out of other programs' text whatever could tell who or where the user is."""

import contextlib
import getpass
import os
import re
import socket

_PATH = re.compile(r"(?<![\w>.~:/])/[^\s'\"`:;,()\[\]]+|(?<=:)/(?!/)[^\s'\"`:;,()\[\]]+")
_COMMON_PATH = re.compile(
    r"/(dev|sys|proc|lib(64)?|opt/rocm[\d.-]*|usr/(local/)?(lib|cuda)[^/]*)(/|$)"
)
_SERIAL = re.compile(r"\b(GPU|MIG)-[0-9a-f][0-9a-f-]+", re.IGNORECASE)


def _shorten(match: re.Match[str]) -> str:
    path = match[0]
    if inside := re.search(r"/(?:site|dist)-packages(/.*|$)", path):
        return f"<site-packages>{inside[1]}"
    if _COMMON_PATH.match(path):
        return path
    name = path.rpartition("/")[2]  # A folder's name could be a person's or a project's.
    return f"<path>/{name}" if re.search(r"\.(so[\d.]*|py|c|cc|cpp|h|hpp)$", name) else "<path>"


def anonymous(text: str) -> str:
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = text.replace(home, "/home")  # It may have spaces, which would end a path.
    text = _SERIAL.sub(r"\1-<serial>", _PATH.sub(_shorten, text))
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if len(name) > 1 and name not in ("root", "user", "localhost"):
            text = re.sub(rf"(?<![a-z<]){re.escape(name)}(?![a-z])", stand_in, text, flags=re.I)
    return text
