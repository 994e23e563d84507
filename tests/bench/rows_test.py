import pytest

from opkiln import ops
from opkiln.bench import _workloads
from opkiln.bench._families import rows


@pytest.fixture(autouse=True)
def short_lengths(monkeypatch):
    monkeypatch.setattr(_workloads, "LONGEST", (5, 64))


def test_small_calls(check_benchmark):
    check_benchmark(rows.small_calls, "gate_bfloat16", rows=6)


def test_small_backward_has_a_floor_that_is_not_a_peer(check_benchmark):
    for comparison in check_benchmark(rows.small_backward, "softmax_backward_bfloat16", rows=6):
        assert (comparison.floor.contender, comparison.floor.on_gpu) == ("empty Function", None)
        assert [each.contender for each in comparison.timings] == ["opkiln.ops", "torch"]


def test_changing_lengths_differ_at_each_call(check_benchmark, monkeypatch):
    shapes, rms_norm = [], ops.rms_norm
    monkeypatch.setattr(
        ops, "rms_norm", lambda x, *rest: shapes.append(x.shape) or rms_norm(x, *rest)
    )
    check_benchmark(rows.small_calls, "gate_bfloat16", rows=6)
    verified, *timed = [length for length, width in shapes if width == 64]
    assert (verified, len(timed), len(set(timed))) == (5, 3, 3)


def test_a_replayed_graph_holds_every_length(tiny, no_compiler, settings):
    chosen, periods = settings("bfloat16"), []
    chosen.gpu.seconds_replayed = lambda work, period: periods.append(period) or [1.0]
    list(rows.small_calls(chosen))
    assert (periods[0], periods[-1]) == (1, 5)
