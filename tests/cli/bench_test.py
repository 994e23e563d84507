"""The benchmarks' harness and the command, on the families adam and softmax."""

import json
import sys

import pytest
import torch

import opkiln.optim
from opkiln.bench import _gpu, _harness, _results, _table, _workloads
from opkiln.bench._families import adam, softmax
from opkiln.cli._main import main
from tests.bench import conftest

no_compiler, settings, tiny = conftest.no_compiler, conftest.settings, conftest.tiny


def test_the_workloads():
    sizes = {
        name: [torch.Size(s).numel() for s in each] for name, each in _workloads.PARAMETERS.items()
    }
    assert (len(sizes["large"]), sum(sizes["large"]) // 10**6) == (434, 774)
    assert len(sizes["many-small"]) == 4500


def test_a_short_call_has_its_share_from_the_graph_and_a_table_of_its_own(
    tiny, settings, no_compiler
):
    comparison, note = softmax.softmax(settings("float32"))
    assert note == "Liger is not installed, so it is not among the peers."
    results = _results.from_json("saved", SAVED)
    results.comparisons.append(comparison)
    lines = _table.whole(_results.from_json("saved", results.to_json())).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[9:12:2]] == [
        ["Work", "Contender", "us", "Of limit", "Vs best peer", "Host us", "GPU us"],
        ["softmax 6x64 float32", "opkiln.ops", "2.0", "30.7%", "1.00x", "1.0", "5.0"],
    ]


def cells(results):
    lines = _table.whole(_results.from_json("saved", results.to_json())).splitlines()
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in [lines[2], *lines[4:]]]


def test_a_step_is_in_milliseconds_with_the_hosts_time_and_the_gpus():
    timing = _results.Timing("opkiln.optim", 4.0, 5.0, on_host=1.0, on_gpu=3.0)
    assert cells(
        _results.Results("", ["A card"], [_results.Comparison("step", 2.0, [timing])])
    ) == [
        ["Contender", "ms", "Of limit", "Vs best peer", "Idle ms", "Host ms", "GPU ms"],
        ["opkiln.optim", "4.00", "50.0%", "-", "5.00", "1.00", "3.00"],
    ]


def test_the_floor_has_a_row_and_a_ratio_but_is_no_peer():
    ours = _results.Timing("opkiln.ops", 0.3, None, 0.01, 0.3, 0.02)
    peer = _results.Timing("torch", 0.6, None, 0.01, 0.6, 0.02)
    floor = _results.Timing("empty Function", 0.2, None, on_host=0.2)
    results = _results.Results(
        "", ["A card"], [_results.Comparison("w", None, [ours, peer], floor)]
    )
    assert cells(results) == [
        ["Contender", "us", "Over floor", "Vs best peer", "Host us", "GPU us"],
        ["opkiln.ops", "300.0", "1.50x", "2.00x", "300.0", "20.0"],
        ["torch", "600.0", "3.00x", "1.00x", "600.0", "20.0"],
        ["empty Function", "200.0", "1.00x", "-", "200.0", "-"],
    ]
    # A reader of release 0.1.0 would take anything else in `timings` for a peer.
    (saved,) = json.loads(results.to_json())["comparisons"]
    assert [each["contender"] for each in saved["timings"]] == ["opkiln.ops", "torch"]


def test_a_wrong_function_is_not_timed(tiny, settings, no_compiler, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: lambda x: 1 / 0)
    note, comparison, _ = softmax.softmax(settings("bfloat16"))
    assert "torch.compile failed (ZeroDivisionError" in note
    assert [timing.contender for timing in comparison.timings] == ["opkiln.ops", "torch"]
    monkeypatch.setattr("opkiln.ops.softmax", lambda x, dim: x.softmax(0))
    with pytest.raises(_results.BenchmarkError, match=r"opkiln\.ops gave a wrong result"):
        list(softmax.softmax(settings("bfloat16")))


def test_a_peer_cannot_pass_on_the_result_that_another_left_behind(tiny, settings, monkeypatch):
    left = []
    monkeypatch.setattr("opkiln.ops.softmax", lambda x, dim: left.append(x.softmax(dim)) or left[0])
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: lambda x: left[0])
    note, *_ = softmax.softmax(settings("bfloat16"))
    assert "torch.compile gave a wrong result" in note


def test_a_wrong_result_is_not_timed(tiny, settings, monkeypatch):
    monkeypatch.setattr(opkiln.optim.AdamW, "_try_step", lambda self: True)
    with pytest.raises(_results.BenchmarkError, match=r"opkiln\.optim took a wrong step"):
        list(adam.adamw(settings("bfloat16")))


def test_a_peer_with_a_wrong_result_costs_only_its_own_row(tiny, settings, monkeypatch):
    monkeypatch.setattr(adam, "_TORCH_ADAMW", lambda params, **_: torch.optim.SGD(params))
    note, comparison = adam.stochastic(settings("bfloat16"))
    assert note.startswith("stochastic tiny bfloat16: torch fused, nearest took a wrong step")
    assert [timing.contender for timing in comparison.timings] == ["opkiln.optim"]


@pytest.mark.parametrize(("alternates", "order"), [(False, "ababab"), (True, "baabba")])
def test_contenders_take_turns_and_each_gets_the_median_of_all_rounds(alternates, order):
    turns, seconds = [], {"a": [[1, 2], [9], [3, 4]], "b": [[5], [7], [6]]}

    def sample(name):
        turns.append(name)
        return _harness.Samples(seconds[name].pop(), on_host=[0.5] if name == "b" else [])

    comparison = _harness.compare("work", {"a": "a", "b": "b"}, sample, alternates=alternates)
    assert "".join(turns) == order
    assert comparison.timings == [
        _results.Timing("a", 3000, None),
        _results.Timing("b", 6000, None, on_host=500),
    ]


def bench(monkeypatch, capfd, *arguments):
    monkeypatch.setattr(sys, "argv", ["opkiln", "bench", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code, *capfd.readouterr()


def test_rows_are_kept_when_the_memory_fills(monkeypatch, capfd):
    def adamw(settings):
        yield _results.Comparison("first", 0.5, [_results.Timing("opkiln", 1.0, 2.0)])
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    monkeypatch.setattr(_gpu.Gpu, "copy_bandwidth", lambda self: 2e12)
    monkeypatch.setattr(adam, "adamw", adamw)
    status, out, err = bench(monkeypatch, capfd, "--json")
    results = json.loads(out)
    assert (status, len(results["comparisons"]), results["notes"]) == (
        1,
        1,
        ["The run stopped early."],
    )
    assert results["machine"][0] == "Some Card, which copies at 2,000 GB/s"
    assert "memory is full" in err


TIMINGS = [
    ("opkiln.optim", 1.0, 2.0),
    ("slow", 8.0, None),
    ("fast", 4.0, 5.0),
    ("DeepSpeed on opkiln", 2.0, 3.0),
]
SAVED = _results.Results(
    "opkiln bench",
    ["A card"],
    [_results.Comparison("$work", 0.5, [_results.Timing(*each) for each in TIMINGS])],
    ["A note."],
).to_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_give_the_table_and_the_chart(monkeypatch, capfd, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(SAVED, encoding)
    status, out, _ = bench(
        monkeypatch, capfd, f"--load={tmp_path}/saved.json", f"--chart={tmp_path}/chart.svg"
    )
    assert status == 0
    assert [[cell.strip() for cell in line.split("|")[2:-1]] for line in out.splitlines()[4:8]] == [
        ["opkiln.optim", "1.00", "50.0%", "4.00x", "2.00"],
        ["slow", "8.00", "6.2%", "0.50x", "-"],
        ["fast", "4.00", "12.5%", "1.00x", "5.00"],
        ["DeepSpeed on opkiln", "2.00", "25.0%", "2.00x", "3.00"],
    ]
    assert "4.00x: 1.0 ms; fast, 4.0 ms" in (tmp_path / "chart.svg").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chart.svg", "saved.json"]


@pytest.mark.parametrize(
    ("content", "chart", "message"),
    [
        ("", "a.svg", "is not the output of"),
        ("[" * 100_000, "a.svg", "is not the output of"),
        ('{"format": 1, "rows": []}', "a.svg", "it lacks 'command'"),
        (SAVED.replace('"format": 1', '"format": 2'), "a.svg", "its format is 2"),
        (SAVED.replace("8.0", '"n/a"'), "a.svg", "'n/a' is no time"),
        (SAVED.replace("8.0", "0"), "a.svg", "0 is no time"),
        (SAVED.replace("8.0", "9" * 400), "a.svg", "9 is no time"),
        (SAVED, "nowhere/a.svg", "cannot be written"),
    ],
    ids=["empty", "deep", "keys", "format", "text", "zero", "huge", "folder"],
)
def test_bad_files_are_refused(monkeypatch, capfd, tmp_path, content, chart, message):
    (tmp_path / "saved.json").write_text(content)
    status, _, err = bench(
        monkeypatch, capfd, f"--load={tmp_path}/saved.json", f"--chart={tmp_path / chart}"
    )
    assert status == 1
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]


def test_work_that_takes_none_of_the_dtypes_says_so(monkeypatch, capfd):
    _, out, err = bench(monkeypatch, capfd, "--ops=cpu-adamw", "--dtypes=float16")
    assert "cpu-adamw takes none of the chosen dtypes" in out
    assert "building" not in err


def test_asking_for_the_gpu_without_one(monkeypatch, capfd):
    status, out, err = bench(monkeypatch, capfd, "--ops=adamw", "--json")
    assert (status, out) == (1, "")
    assert "sees no GPU" in err


@pytest.mark.parametrize(
    "typed",
    [
        ["--ops=CPU_AdamW", "--dtypes=FP16", "--threads=1,", "--shapes=4X8,2"],
        ["--ops", " cpu-adamw, ", "--dtypes=torch.float16", "--threads= 1", "--shapes=4*8; 2,"],
    ],
)
def test_lists_are_read_as_people_type_them(monkeypatch, capfd, typed):
    seen = []
    monkeypatch.setattr(adam, "cpu_adamw", lambda settings: seen.append(settings) or [])
    status, out, _ = bench(monkeypatch, capfd, "--json", *typed)
    (settings,) = seen
    assert (status, settings.dtypes, settings.threads) == (0, ["float16"], [1])
    assert list(settings.cpu_workloads.values()) == [[(4, 8), (2,)]]
    assert "--ops=cpu-adamw " in json.loads(out)["command"]


def test_a_misspelt_name_gets_the_nearest(monkeypatch, capfd):
    status, _, err = bench(monkeypatch, capfd, "--ops=softmax,adamv")
    assert status == 2
    assert "'adamv' is unknown. Did you mean adamw?" in err
