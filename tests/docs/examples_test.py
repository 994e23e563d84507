"""Runs every Python example in the manual, as it is printed.

The recipes need a model, a data set and a config file, so tests/workflows/recipes_test.py runs
them instead.
"""

import re

import pytest
import torch.utils.cpp_extension

import opkiln.deepspeed
from tests.docs.manual import PAGES

EXAMPLES = [
    pytest.param(
        code,
        id=f"{page}-{number}",
        marks=[]
        if re.search(r"(step|backward|generate|quantize)\(", code)
        else pytest.mark.launches_nothing,
    )
    for page, text in PAGES.items()
    if page != "docs/recipes.md"
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
]
assert sum(example.id.startswith("README") for example in EXAMPLES) >= 2


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_takes_its_step_and_compiles_nothing(gpu, monkeypatch, code):
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    opkiln.deepspeed.enable()  # As opkiln.pth does in an install.
    names = {}
    exec(code, names)
    if "step()" in code:
        for param in names["model"].parameters():
            assert names["optimizer"].state[param]["exp_avg"].any()
            assert param.isfinite().all()
