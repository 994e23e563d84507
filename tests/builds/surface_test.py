"""What scripts and other projects may rely on in the build. No line of surface.txt may ever go."""

import ast
import re
import sys

from tests.builds.checkouts import ROOT, run

LISTED = (ROOT / "tests/builds/surface.txt").read_text().splitlines()


def listed(kind):
    values = [line.removeprefix(f"{kind} ") for line in LISTED if line.startswith(f"{kind} ")]
    assert values
    return values


def test_every_line_is_checked_here():
    kinds = {"target", "config", "flag", "macro", "tool", "variable", "kernel"}
    assert {line.split()[0] for line in LISTED} == kinds


def test_the_targets(plain):
    found = plain.bazel("query", " + ".join(listed("target"))).stdout
    assert sorted(found.split()) == sorted(listed("target"))


def test_the_configs_and_flags():
    text = (ROOT / ".bazelrc").read_text()
    assert set(re.findall(r"(?m)^\w+:(\w+)", text)) == set(listed("config"))
    assert set(re.findall(r"--flag_alias=(\S+)", text)) == set(listed("flag"))


def test_the_macros():
    exported = re.findall(r"(?m)^(\w+) = ", (ROOT / "toolchains/defs.bzl").read_text())
    signatures = {
        f"{node.name}({ast.unparse(node.args)})"
        for path in (ROOT / "toolchains").glob("*.bzl")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name in exported
    }
    assert signatures == set(listed("macro"))


def test_the_tools():
    for line in listed("tool"):
        tool, *flags = line.split()
        assert (ROOT / tool).stat().st_mode & 0o100
        if flags:
            assert set(flags) <= set(run(sys.executable, ROOT / tool, "--help").stdout.split())


def test_the_variables():
    sources = "".join(path.read_text() for path in (ROOT / "toolchains/packages").glob("*.*"))
    assert [name for name in listed("variable") if f'"{name}"' not in sources] == []


def test_the_names_that_kernels_use(plain):
    lines = []
    for line in listed("kernel"):
        header, *names = line.split()
        lines += [f'#include "kernels/portable/{header}"']
        lines += [
            f"#ifndef {name}\n#error {name}\n#endif" if name.isupper() else f"using opkiln::{name};"
            for name in names
        ]
    plain.append("surface/names.cu", "\n".join([*lines, ""]))
    rule = 'gpu_kernel(name = "names", src = "names.cu")'
    plain.append("surface/BUILD.bazel", f'load("//toolchains:defs.bzl", "gpu_kernel")\n{rule}')
    plain.bazel("build", "//surface:names", "--config=rocm", "--gfx=gfx1100")
    assert (plain.path / "bazel-bin/surface/gfx1100/names.hsaco").is_file()
