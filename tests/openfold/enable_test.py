"""opkiln's module takes the place of OpenFold's, whenever and however it is switched on."""

import os

import pytest

from tests.support import processes

STUB = """
def forward_(*_):
    raise RuntimeError("This is the stub.")

backward_ = forward_
"""
# Like OpenFold, it takes the module when it is imported, and looks up a function at each call.
FOLDING = """
import importlib, torch

extension = importlib.import_module("attn_core_inplace_cuda")

def run():
    x = torch.zeros(1, 2)
    extension.forward_(x, 1, 2)
    print(x.tolist(), end=" ")
    extension.backward_(x, torch.ones(1, 1), torch.tensor([[4.0], [0.0]]), 1, 2, 1)
    print(x.tolist())
"""
RESULTS = "[[0.5, 0.5]] [[1.0, -1.0]]\n"


@pytest.fixture
def run(tmp_path):
    def run(code, *, has_stub=True, **variables):
        (tmp_path / "folding.py").write_text(FOLDING)
        if has_stub:
            (tmp_path / "attn_core_inplace_cuda.py").write_text(STUB)
        path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
        # The first line is what opkiln.pth does in an install.
        code = f"import _opkiln_autoload\n{code}"
        return processes.python(code, env={"PYTHONPATH": path, **variables})

    return run


def test_before_the_import_with_nothing_built(run):
    child = run(
        "import importlib.util, sys, opkiln\n"
        "opkiln.openfold.enable()\n"
        "assert 'torch' not in sys.modules\n"
        "assert importlib.util.find_spec('attn_core_inplace_cuda')\n"
        "import folding\n"
        "opkiln.openfold.enable()\n"
        "folding.run()",
        has_stub=False,
    )
    assert child.stdout == RESULTS


def test_after_the_import_and_not_unasked(run):
    child = run(
        "import folding, opkiln.openfold\n"
        "try:\n"
        "    folding.run()\n"
        "except RuntimeError as error:\n"
        "    print(error)\n"
        "opkiln.openfold.enable()\n"
        "folding.run()"
    )
    assert child.stdout == f"This is the stub.\n{RESULTS}"


def test_the_variable_puts_it_ahead_of_the_stub(run):
    child = run("import folding\nfolding.run()", OPKILN_ENABLE="OpenFold")
    assert (child.stdout, child.stderr) == (RESULTS, "")
