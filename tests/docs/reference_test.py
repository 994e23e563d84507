"""Holds docs/api.md to the docstrings, and each public docstring to its function."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch

import opkiln.optim
from tests.docs import reference

ROOT = Path(__file__).parents[2]
PUBLIC = {
    f"{package.__name__}.{entry.name}": entry.value
    for package in reference.packages()
    for entry in reference.entries(package)
}


def raised_directly(function):
    """Names the exceptions in the function's own `raise` statements."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    raised = [node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise) and node.exc]
    return {ast.unparse(each.func) for each in raised if isinstance(each, ast.Call)}


def faults(value):
    """Says what the docstring of a function or class lacks."""
    docstring = reference.parse(value)
    parameters = list(reference.signature(value).parameters)
    if inspect.isclass(value):
        # A dataclass checks its arguments in `__post_init__`, and torch's constructors are torch's.
        function, returns = getattr(value, "__post_init__", value.__init__), False
    else:
        function, returns = value, inspect.signature(value).return_annotation is not None
    is_torchs = function.__module__.startswith("torch.")
    has_source = not is_torchs and not function.__code__.co_filename.startswith("<")

    # A dataclass with no docstring is given its signature as one.
    if not docstring.paragraphs or docstring.paragraphs[0].startswith(f"{value.__name__}("):
        yield "has no docstring of its own"
    if [name for name, text in docstring.args.items() if text] != parameters:
        yield f"must describe under Args, in order: {', '.join(parameters)}"
    if returns != bool(docstring.returns):
        yield "needs Returns" if returns else "returns nothing"
    if parameters and not is_torchs and not docstring.raises:  # Every argument is checked.
        yield "needs Raises"
    if has_source and (unlisted := raised_directly(function) - docstring.raises.keys()):
        yield f"must list under Raises: {', '.join(sorted(unlisted))}"


def test_the_page_is_up_to_date():
    written = (ROOT / reference.PAGE).read_text(encoding="utf-8")
    assert written == reference.page(), f"{reference.PAGE} is stale; run `{reference.COMMAND}`."


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete(name):
    assert list(faults(PUBLIC[name])) == []


def test_functions_classes_and_methods_are_all_found():
    expected = ["deepspeed.enable", "ops.Quantized", "nn.FP6Linear.from_linear", "optim.step"]
    assert {f"opkiln.{name}" for name in expected} <= PUBLIC.keys()


def test_each_heading_has_an_anchor_of_its_own():
    headings = re.findall(r"(?m)^#+ (.*)", reference.page())
    anchors = [re.sub(r"[^\w -]", "", each).lower() for each in headings]
    assert len(set(anchors)) == len(anchors)


def test_making_an_optimizer_does_not_change_the_page():
    """torch replaces a class's `step` with a wrapper when the first instance is made."""
    before = reference.page()
    opkiln.optim.Lion([torch.zeros(1)])
    assert reference.page() == before


def test_the_command_writes_where_bazel_was_run(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))
    with pytest.raises(SystemExit, match="root of the repository"):
        reference.main()
    (tmp_path / "docs").mkdir()
    reference.main()
    assert (tmp_path / reference.PAGE).read_text(encoding="utf-8") == reference.page()


def test_an_incomplete_docstring_is_caught():
    def halve(count: int, exactly: bool) -> int:
        """Halves a count.

        Args:
            count: What to halve.
        """
        if exactly and count % 2:
            raise ValueError("count is odd.")
        return count // 2

    assert list(faults(halve)) == [
        "must describe under Args, in order: count, exactly",
        "needs Returns",
        "needs Raises",
        "must list under Raises: ValueError",
    ]


def test_an_inherited_docstring_does_not_count():
    class Norm(torch.nn.LayerNorm):
        def forward(self, input):
            return input

    assert "has no docstring of its own" in faults(Norm)
    assert "has no docstring of its own" in faults(Norm.forward)
