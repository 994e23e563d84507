import re
import subprocess
import sys

import pytest
import torch
import torch.utils.cpp_extension

import opkiln.optim
from opkiln.bench import _gpu, _optimizers, _report, _scaling, _settings, _workloads
from opkiln.cli._main import main
from tests.mock_device.session import mock_gpus


class StoppedClock:
    """Runs the work on the mock, where time means nothing."""

    device = torch.device("cpu")

    def seconds_in_a_loop(self, work):
        work()
        return [1.0]

    seconds_from_idle = seconds_in_a_loop

    def peak_bytes(self, work):
        work()
        return 0

    def copy_bandwidth(self):
        return 1.0


def settings(*dtypes):
    result = _settings.Settings(["tiny"], dtypes, threads=[2], repeats=1)
    result.gpu = StoppedClock()
    return result


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(_workloads.PARAMETERS, "tiny", [(10, 30), (700,)])
    monkeypatch.setattr(_optimizers, "_first_call_seconds", lambda: 1.0)
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    with mock_gpus("gfx1100") as machine:
        yield machine


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "usage: opkiln COMMAND"),
        (["benhc"], 2, "no command 'benhc'"),
        (["bench", "--help"], 0, "--workloads"),
        (["bench", "large"], 1, "takes only flags"),
        (["bench", "--workloads=huge"], 1, "large, many-small"),
        (["bench", "--dtypes="], 1, "float32, bfloat16"),
        (["bench", "--repeats=0"], 1, "positive"),
        (["bench", "--only=sgd"], 1, "adamw, clip"),
        (["bench", "--threads=2,none"], 1, "whole numbers"),
        (["bench"], 1, "sees no GPU"),
    ],
    ids=str,
)
def test_command_line(arguments, status, message):
    command = [sys.executable, "-m", "opkiln", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert message in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_the_workloads():
    sizes = {
        name: [torch.Size(s).numel() for s in each] for name, each in _workloads.PARAMETERS.items()
    }
    assert (len(sizes["large"]), sum(sizes["large"]) // 10**6) == (434, 774)
    assert len(sizes["many-small"]) == 4500


def test_a_peer_that_cannot_be_built_is_named_and_the_rest_compared(tiny):
    comparison, *notes = _optimizers.adamw(settings("bfloat16"))
    assert list(comparison.timings) == ["opkiln.optim", "torch fused", "DeepSpeed on opkiln"]
    assert comparison.least_seconds == 7 * 2 * 1000
    assert notes[0].startswith("DeepSpeed could not build its own fused_adam")
    assert [launch.kernel for launch in tiny.launches].count("adam_bfloat16") == 2 * 3 * 3


@pytest.mark.parametrize(
    ("name", "kernel", "rows"),
    [
        ("clip", "grad_squares_float32", 2),
        ("stochastic", "adam_bfloat16_stochastic", 1),
        ("lion", "lion_bfloat16", 2),
        ("adagrad", "adagrad_float32", 2),
        ("lamb", "lamb_apply_float32", 2),
    ],
)
def test_every_contender_passes_its_check(tiny, name, kernel, rows):
    results = getattr(_optimizers, name)(settings("float32", "bfloat16"))
    assert sum(isinstance(result, _report.Comparison) for result in results) == rows
    assert kernel in {launch.kernel for launch in tiny.launches}


def test_the_cpu_needs_no_gpu_and_gets_its_threads_back(monkeypatch):
    monkeypatch.setattr(_workloads, "OFFLOADED", [(1000,)])
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    before = torch.get_num_threads()
    chosen = _settings.Settings([], ["float32"], threads=[before + 1], repeats=1)
    comparison, description, _ = _optimizers.cpu_adamw(chosen)
    assert list(comparison.timings) == ["opkiln.optim", "torch fused", "DeepSpeed on opkiln"]
    assert re.search(rf"{before + 1} threads of .* with (avx512|avx2|baseline)", description)
    assert torch.get_num_threads() == before


def test_scaling_compares_two_models(tiny, monkeypatch):
    monkeypatch.setattr(_workloads, "TENFOLD", {"growth": ([(3,)], [(30,)])})
    lines = list(_scaling.scaling(settings()))
    assert len(lines) == 5
    assert lines[-1] == "LAMB, growth: 1000.00 to 1000.00 ms, 1.0x; temporaries of 0 to 0 bytes"


def test_a_wrong_result_is_not_timed(tiny, monkeypatch):
    monkeypatch.setattr(opkiln.optim.AdamW, "_try_step", lambda self: True)
    with pytest.raises(_report.BenchmarkError, match=r"opkiln\.optim took a wrong step"):
        list(_optimizers.adamw(settings("bfloat16")))


def test_the_command_prints_rows_as_they_come_and_explains_a_full_gpu(monkeypatch, capsys):
    def run(settings):
        yield _report.Comparison("first", 0.0005, {"ours": _report.Timings([0.001], [0.001])})
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    monkeypatch.setattr(_gpu.Gpu, "copy_bandwidth", lambda self: 2e12)
    monkeypatch.setattr(_optimizers, "adamw", run)
    monkeypatch.setattr(sys, "argv", ["opkiln", "bench"])
    with pytest.raises(SystemExit, match="memory is full"):
        main()
    assert re.search(
        r"(?s)Some Card.*2,000 GB/s.*first +ours +1.00 +50.0%", capsys.readouterr().out
    )


def test_the_table():
    timings = {
        "ours": _report.Timings([0.001, 0.001, 9.0], [0.002]),
        "theirs": _report.Timings([0.004], [0.005]),
    }
    comparison = _report.Comparison("work", 0.0005, timings)
    rows = [line.split() for line in _report.rows(comparison).splitlines()]
    assert rows == [
        ["work", "ours", "1.00", "50.0%", "1.00x", "2.00", "25.0%", "1.00x"],
        ["work", "theirs", "4.00", "12.5%", "4.00x", "5.00", "10.0%", "2.50x"],
    ]
