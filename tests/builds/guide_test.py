"""Follows docs/adding-an-op.md in a clone."""

import re

import pytest

from tests.builds.checkouts import ROOT, Checkout


@pytest.mark.slow
def test_the_guides_op_builds_and_passes_its_test(source, tmp_path):
    guide = (ROOT / "docs/adding-an-op.md").read_text()
    with Checkout(source, tmp_path) as clone:
        for name, code in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", guide, re.S):
            clone.append(name, code)
        ((entry, name),) = re.findall(r"Add `(.*)` to the folders in `(.*)`", guide)
        listing = clone.path / name
        listing.write_text(listing.read_text().replace("_FOLDERS = [", f"_FOLDERS = [{entry}", 1))
        (command,) = re.findall(r"(?m)^tools/bazel (.*)", guide)
        assert clone.bazel(*command.split(), "--test_output=all").stdout.count("18 passed") == 2
