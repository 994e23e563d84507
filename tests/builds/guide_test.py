"""Follows docs/adding-an-op.md in a clone."""

import re

from tests.builds.checkouts import ROOT, Checkout, run

GUIDE = (ROOT / "docs/adding-an-op.md").read_text()
# A path on a line of its own, and the blocks of code that follow it.
FILES = re.findall(r"(?ms)^`([\w/.]+)`:\n((?:\n```\w+\n.*?^```\n)+?)(?!\n```)", GUIDE)


def apply(diff, path):
    lines = diff.splitlines(keepends=True)
    before = "\n" + "".join(line[1:] for line in lines if not line.startswith("+"))
    text = path.read_text()
    assert text.count(before) == 1, f"{path.name} should hold, once:{before}"
    path.write_text(text.replace(before, "\n" + "".join(line[1:] for line in lines)))


def test_the_guides_op_is_new_files_and_three_edits_and_passes_every_check(source, tmp_path):
    with Checkout(source, tmp_path) as clone:
        for name, blocks in FILES:
            for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", blocks):
                if language == "diff":
                    apply(code, clone.path / name)
                else:
                    assert not (clone.path / name).exists()
                    clone.append(name, code)
        for command in re.findall(r"(?m)^tools/bazel (.*)", GUIDE):
            clone.bazel(*command.split())
        run(clone.path / "tools/lint")

        edited = run("git", "diff", "--name-only", cwd=clone.path).stdout.split()
        assert edited == ["docs/api.md", "python/opkiln/ops/__init__.py", "tests/api/surface.txt"]
        logs = clone.path / "bazel-testlogs/tests/ops/leaky"
        assert "54 passed" in (logs / "leaky_test/test.log").read_text()  # 18 on each of 3 mocks.
        assert "1 passed" in (logs / "leaky_selftest/test.log").read_text()
        route = "somepath(//tests:bundle, //tests/ops/leaky:leaky_test.py)"
        bundled = clone.bazel("cquery", route)
        assert "leaky_test.py" in bundled.stdout
