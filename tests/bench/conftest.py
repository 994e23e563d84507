# ruff: noqa: ANN001, ANN002, ANN201, ANN202
"""Fixtures that run a benchmark on the mock GPU, with tiny workloads and no real clock."""

import pytest
import torch
import torch.utils.cpp_extension

from opkiln.bench import _op_benchmark, _results, _settings
from tests.mock_device.session import mock_gpus


class StoppedClock:
    """Runs the work on the mock, where time means nothing."""

    device = torch.device("cpu")

    def seconds_in_a_loop(self, work):
        work()
        return [1.0]

    def seconds_from_idle(self, work):
        work()
        return [(1.0, 0.25)]

    def seconds_to_finish(self):
        return 0.125

    def seconds_on_gpu(self, work, on_host):
        return 5e-6

    def seconds_profiled(self, work):
        return 0.5

    def seconds_once(self, work):
        return self.seconds_in_a_loop(work)[0]

    def peak_bytes(self, work):
        work()
        return 0

    def seconds_of_calls(self, work):
        work()
        return [(2e-6, 1e-6)]

    def seconds_replayed(self, work, period):
        return [1e4]

    def cache_bytes(self):
        return 20

    def copy_bandwidth(self):
        return 1.0


@pytest.fixture
def settings(monkeypatch):
    """Returns a function that makes tiny settings for the given dtypes."""
    monkeypatch.setattr(_op_benchmark, "SHORT_CALLS", 1)

    def make(*dtypes):
        workloads = {"tiny": [(10, 30), (700,)]}
        result = _settings.Settings(workloads, {}, dtypes, threads=[2], repeats=1)
        result.gpu, result.matrices = StoppedClock(), [(6, 64)]
        return result

    return make


@pytest.fixture
def tiny(monkeypatch):
    """A mock GPU, on a machine where DeepSpeed cannot build its own ops."""
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    with mock_gpus("gfx1100") as machine:
        yield machine


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.fixture
def check_benchmark(tiny, no_compiler, settings):
    """Returns a function that asserts that every contender is timed, and that `kernel` ran."""

    def check(benchmark, kernel, rows, dtypes=("float16", "bfloat16")):
        results = list(benchmark(settings(*dtypes)))
        assert sum(isinstance(result, _results.Comparison) for result in results) == rows
        assert not [result for result in results if "left out" in str(result)]
        assert kernel in {launch.kernel for launch in tiny.launches}
        comparisons = [each for each in results if not isinstance(each, str)]
        assert all(t.on_host and t.on_gpu for each in comparisons for t in each.timings)
        return comparisons

    return check


@pytest.fixture
def check_without_compiled_peers(tiny, settings, monkeypatch):
    """Returns a function that asserts that only peers from torch.compile are left out."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *_, **__: 1 / 0)

    def check(benchmark, kernel, contenders):
        results = list(benchmark(settings("float16", "bfloat16")))
        assert {len(each.timings) for each in results if not isinstance(each, str)} == {contenders}
        assert all("ZeroDivision" in each for each in results if "left out" in str(each))
        assert kernel in {launch.kernel for launch in tiny.launches}

    return check
