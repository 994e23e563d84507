"""Removes user names, host names, paths and serial numbers from other programs' messages."""

import contextlib
import getpass
import os
import re
import socket
import sys

_LONGEST = 500
_DELIMITERS = r"\s'\"`:;,=()\[\]"
_HAS_SLASH = re.compile(rf"(?<![^{_DELIMITERS}])[^{_DELIMITERS}/]*/[^{_DELIMITERS}]*")
_IMPERSONAL = re.compile(
    r"/(dev(?!/shm)|sys|proc|lib(64)?|opt/rocm[\d.-]*|usr/(local/)?(lib|cuda|nvidia)[^/]*)(/.*)?"
    r"|I/O|N/A|and/or|read/write|tools/bazel|//|//pytorch\.org/.*"
)
_ADDRESS = re.compile(r"\b(\d{1,3}(\.\d{1,3}){3}|[a-z][\w-]*(\.[\w-]+){2,}):\d+\b", re.IGNORECASE)
_SERIAL = re.compile(r"\b(GPU|MIG)-[0-9a-f][0-9a-f-]+", re.IGNORECASE)


def _shorten(match: re.Match[str]) -> str:
    path = match[0]
    if inside := re.search(r"/(?:site|dist)-packages(/.*|$)", path):
        return f"<site-packages>{inside[1]}"
    if _IMPERSONAL.fullmatch(path):
        return path
    name = path.rpartition("/")[2]  # A folder's name could be a person's or a project's.
    return f"<path>/{name}" if re.search(r"\.(so[\d.]*|py|c|cc|cpp|h|hpp)$", name) else "<path>"


def _join_paths_with_spaces(text: str) -> str:
    """Removes the spaces inside paths, each of which would end a match and expose the rest."""
    known = [os.path.expanduser("~"), sys.prefix, *sys.path]
    with contextlib.suppress(OSError):  # The working directory may have been deleted.
        known.append(os.getcwd())
    for folder in sorted((each for each in known if " " in each), key=len, reverse=True):
        text = text.replace(folder, folder.replace(" ", "_"))
    # Any other folder with spaces is recognised by a slash that follows within a few words.
    return re.sub(rf"(?<=/)([^{_DELIMITERS}/]+ ){{1,3}}\w[^{_DELIMITERS}/]*(?=/)", "folder", text)


def anonymous(text: str) -> str:
    text = _HAS_SLASH.sub(_shorten, _join_paths_with_spaces(text))
    text = _SERIAL.sub(r"\1-<serial>", _ADDRESS.sub("<address>", text))
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if len(name) > 1 and name not in ("root", "user", "localhost"):
            text = re.sub(rf"(?<![a-z<]){re.escape(name)}(?![a-z])", stand_in, text, flags=re.I)
    # Shortening comes last, because a path that was cut in two would not be recognised.
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}...{text[-_LONGEST // 2 :]}"
