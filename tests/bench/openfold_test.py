import pytest

from opkiln.bench import _results, _workloads
from opkiln.bench._families import openfold


@pytest.fixture(autouse=True)
def small_scores(monkeypatch):
    monkeypatch.setattr(_workloads, "OPENFOLD_SCORES", [(2, 2, 5, 16), (1, 2, 7, 7)])


def test_both_passes(check_benchmark, tiny):
    for comparison in check_benchmark(openfold.openfold, "softmax_bfloat16", rows=4):
        assert [each.contender for each in comparison.timings] == ["opkiln.openfold", "torch"]
    launched = {launch.kernel for launch in tiny.launches}
    assert {"softmax_backward_bfloat16", "softmax_backward_streamed"} <= launched


@pytest.mark.parametrize("function", ["forward_", "backward_"])
def test_a_pass_that_writes_nothing_is_not_timed(tiny, settings, monkeypatch, function):
    monkeypatch.setattr(f"opkiln.openfold._extension.{function}", lambda *_: None)
    with pytest.raises(_results.BenchmarkError, match=r"opkiln\.openfold gave a wrong result"):
        list(openfold.openfold(settings("bfloat16")))
