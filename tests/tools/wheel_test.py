import base64
import csv
import hashlib
import io
import re
import zipfile

import pytest
from elftools.elf.elffile import ELFFile
from packaging.metadata import Metadata
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from tests.support import wheels

PATH = wheels.path()
WHEEL = zipfile.ZipFile(PATH)
NAME, VERSION, _, TAGS = parse_wheel_filename(PATH.name)
INFO = f"{NAME}-{VERSION}.dist-info"
MODULES = [f"opkiln/_native.cpython-3{minor}-x86_64-linux-gnu.so" for minor in range(10, 16)]
GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "ld-linux-x86-64.so.2"}


def test_size_and_tags():
    assert PATH.stat().st_size < 60e6
    assert VERSION.local is None
    for minor in range(10, 16):
        assert Tag(f"cp3{minor}", f"cp3{minor}", "manylinux_2_28_x86_64") in TAGS
    lines = WHEEL.read(f"{INFO}/WHEEL").decode().splitlines()
    assert {line[5:] for line in lines if line.startswith("Tag: ")} == set(map(str, TAGS))


def test_torch_is_only_an_extra():
    metadata = Metadata.from_email(WHEEL.read(f"{INFO}/METADATA"))
    assert metadata.version == VERSION
    assert [each.name for each in metadata.requires_dist if each.marker is None] == ["absl-py"]
    assert metadata.provides_extra == ["chart", "torch"]
    assert metadata.description_content_type == "text/markdown"


def test_pip_show_has_a_summary_to_print():
    summary = Metadata.from_email(WHEEL.read(f"{INFO}/METADATA")).summary
    assert re.fullmatch(r"Precompiled .*AMD and NVIDIA.*DeepSpeed", summary)


def test_the_notice_names_each_licence_and_each_is_there():
    named = set(re.findall(r"^\S+\.txt", WHEEL.read(f"{INFO}/licenses/NOTICE").decode(), re.M))
    holders = {
        "cpython.txt": "Python Software Foundation",
        "cuda.txt": "NVIDIA",
        "gcc-runtime.txt": "GCC RUNTIME LIBRARY EXCEPTION",
        "pybind11.txt": "Wenzel Jakob",
        "rocm-device-libs.txt": "Advanced Micro Devices",
    }
    assert named == holders.keys()
    for name, holder in holders.items():
        assert holder.encode() in WHEEL.read(f"{INFO}/licenses/{name}")


def test_the_record_is_true():
    record = list(csv.reader(WHEEL.read(f"{INFO}/RECORD").decode().splitlines()))
    assert [name for name, _, _ in record] == WHEEL.namelist()
    for name, digest, size in record[:-1]:
        content = WHEEL.read(name)
        assert base64.urlsafe_b64decode(digest[7:] + "=") == hashlib.sha256(content).digest()
        assert int(size) == len(content)


@pytest.mark.parametrize("name", ["opkiln/libopkiln.so", *MODULES])
def test_native_code_needs_only_glibc_2_28(name):
    elf = ELFFile(io.BytesIO(WHEEL.read(name)))
    dynamic = elf.get_section_by_name(".dynamic")
    assert {tag.needed for tag in dynamic.iter_tags("DT_NEEDED")} <= GLIBC | {"libopkiln.so"}
    assert {tag.runpath for tag in dynamic.iter_tags("DT_RUNPATH")} <= {"$ORIGIN"}
    for _, versions in elf.get_section_by_name(".gnu.version_r").iter_versions():
        for version in versions:
            assert tuple(map(int, version.name.removeprefix("GLIBC_").split("."))) <= (2, 28)

    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert not [each for each in exported if "opkiln" not in each and each != "PyInit__native"]
