"""The instructions of an AMD code object, as the toolchain's disassembler prints them.

As a program, this takes the disassembler, a code object and an archive to write. A test that has
that archive need not run the disassembler, which takes longer than most kernels do.
"""

import functools
import hashlib
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_RUNFILES = Path(__file__).parents[4]
_FUNCTION = re.compile(r"\n\n\w+ <(.+)>:")
_INSTRUCTION = re.compile(r"\n\t([^/\n]+)// (\w+):((?: \w{8})+)")
_CHARACTERS_FOR_A_WORD = len(" BF810000")


class Instruction(NamedTuple):
    address: int
    size: int
    text: str

    @property
    def mnemonic(self) -> str:
        return self.text.partition(" ")[0]


@functools.cache
def tool(name: str) -> Path:
    """Returns one of the programs of the LLVM that compiled the kernels."""
    (path,) = _RUNFILES.glob(f"*packages*llvm/bin/{name}")
    return path


def _disassemble(disassembler: Path, image: bytes, names: Iterable[str] = ()) -> dict[str, str]:
    chosen = ",".join(names)
    option = f"--disassemble-symbols={chosen}" if chosen else "--disassemble"
    text = subprocess.check_output([disassembler, option, "-"], input=image).decode()
    _, *pieces = _FUNCTION.split(text)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@functools.lru_cache(maxsize=64)
def _digest(image: bytes) -> bytes:
    return hashlib.sha256(image).hexdigest().encode()


@functools.cache
def _archives() -> dict[bytes, Path]:
    """Returns the archives that the build has made, by the digests of their code objects."""
    found = {}
    for path in Path(__file__).with_name("listings").glob("*/*.zip"):
        with zipfile.ZipFile(path) as archive:
            found[archive.comment] = path
    return found


def is_archived(image: bytes) -> bool:
    """Any other code object, such as one that a test has patched, is disassembled on the spot."""
    return _digest(image) in _archives()


def listings(image: bytes, names: Iterable[str] | None = None) -> dict[str, str]:
    """Returns the text of the functions with those names or, without any, of all of them."""
    if not is_archived(image):
        return _disassemble(tool("llvm-objdump"), image, names or ())
    with zipfile.ZipFile(_archives()[_digest(image)]) as archive:
        return {name: archive.read(name).decode() for name in names or archive.namelist()}


def instructions(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), len(words) // _CHARACTERS_FOR_A_WORD * 4, text.rstrip())
        for text, address, words in _INSTRUCTION.findall(listing)
    ]


def functions(image: bytes) -> dict[str, list[Instruction]]:
    """Returns the instructions of each kernel, and of each function that kernels call."""
    return {name: instructions(listing) for name, listing in listings(image).items()}


def main() -> None:
    disassembler, code_object, output = map(Path, sys.argv[1:])
    image = code_object.read_bytes()
    with zipfile.ZipFile(output, "w") as archive:
        archive.comment = _digest(image)
        for name, listing in _disassemble(disassembler, image).items():
            # A bare entry has no date, so the same code object gives the same archive.
            archive.writestr(zipfile.ZipInfo(name), listing, zipfile.ZIP_DEFLATED, compresslevel=1)


if __name__ == "__main__":
    main()
