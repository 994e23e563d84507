"""The commands find a self-test and benchmarks for every op, in the order that was released.

They pass over an op whose module is missing, so this test needs the whole package.
"""

import importlib
import subprocess
import sys

import pytest

from opkiln import _catalog
from opkiln.bench import _discovery, _results
from opkiln.selftest import _rows

RELEASED_ROWS = (
    "adam lamb lion adagrad quantize norm activation tokens attention decode transfers fp6"
)
RELEASED_BENCHMARKS = """
    adamw clip stochastic scaling lamb lion cpu-adamw adagrad cpu-adagrad cpu-lion integers floats
    norms softmax activations backward small-calls spatial tokens evoformer block-sparse generate
    bert-layer disk disk-memory all-reduce fp6
"""


@pytest.mark.parametrize("op", _catalog.OPS, ids=lambda op: op.deepspeed_name)
def test_an_op_has_its_selftest_and_its_benchmarks(op):
    assert op.family in _rows.families()
    module = importlib.import_module(f"opkiln.selftest._families.{op.family}")
    assert callable(getattr(module, op.deepspeed_name))
    assert set(op.benchmarks) <= _discovery.find().keys()


def test_every_benchmark_has_its_function():
    assert all(callable(each.load()) for each in _discovery.find().values())


def test_the_released_order_is_kept():
    for found, released in [
        (_rows.families(), RELEASED_ROWS.split()),
        (_discovery.find(), RELEASED_BENCHMARKS.split()),
    ]:
        assert [name for name in found if name in released] == released


def test_the_commands_find_their_work_without_torch(tmp_path):
    (tmp_path / "saved.json").write_text(_results.Results("opkiln bench", ["A card"]).to_json())
    code = """
import sys
from opkiln.cli import _main, _selftest
assert _selftest._rows.families()
assert _main._run(["bench", "--help"]) == _main._run(["bench", "--load=" + sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved.json"], check=True)
