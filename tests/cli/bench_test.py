import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.utils.cpp_extension

import opkiln.optim
from opkiln.bench import (
    _attention,
    _copies,
    _files,
    _fp6,
    _gpu,
    _layers,
    _optimizers,
    _quantizers,
    _results,
    _settings,
    _table,
    _transformers,
    _workloads,
)
from opkiln.cli._main import main
from tests.mock_device.session import mock_gpus


class StoppedClock:
    """Runs the work on the mock, where time means nothing."""

    device = torch.device("cpu")

    def seconds_in_a_loop(self, work):
        work()
        return [1.0]

    seconds_from_idle = seconds_in_a_loop

    def seconds_once(self, work):
        return self.seconds_in_a_loop(work)[0]

    def peak_bytes(self, work):
        work()
        return 0

    def seconds_of_short_calls(self, work):
        work()
        return [(2e-6, 1e-6)]

    def seconds_replayed(self, work, period):
        return [1e4]

    def cache_bytes(self):
        return 20

    def copy_bandwidth(self):
        return 1.0


def settings(*dtypes):
    result = _settings.Settings({"tiny": [(10, 30), (700,)]}, {}, dtypes, threads=[2], repeats=1)
    result.gpu, result.matrices = StoppedClock(), [(6, 64)]
    return result


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(_optimizers, "_first_call_seconds", lambda: 1.0)
    monkeypatch.setattr(torch.utils.cpp_extension, "load", None)
    with mock_gpus("gfx1100") as machine:
        yield machine


def test_the_workloads():
    sizes = {
        name: [torch.Size(s).numel() for s in each] for name, each in _workloads.PARAMETERS.items()
    }
    assert (len(sizes["large"]), sum(sizes["large"]) // 10**6) == (434, 774)
    assert len(sizes["many-small"]) == 4500


def test_a_peer_that_cannot_be_built_is_named_and_the_rest_compared(tiny):
    comparison, *notes = _optimizers.adamw(settings("bfloat16"))
    assert [timing.contender for timing in comparison.timings] == [
        "opkiln.optim",
        "torch fused",
        "DeepSpeed on opkiln",
    ]
    assert comparison.limit == 7 * 2 * 1000 * 1e3
    assert notes[1].startswith("DeepSpeed could not build its own fused_adam")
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
    assert sum(isinstance(result, _results.Comparison) for result in results) == rows
    assert kernel in {launch.kernel for launch in tiny.launches}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize(
    ("run", "kernel", "rows"),
    [
        (_layers.norms, "norm_of_sum_bfloat16", 3),
        (_layers.softmax, "softmax_bfloat16", 1),
        (_layers.activations, "gate_pairs_bfloat16", 4),
        (_layers.backward, "layer_norm_backward_bfloat16", 2),
        (_layers.small_calls, "gate_bfloat16", 5),
        (_layers.spatial, "biased_sum_float16", 1),
        (_quantizers.integers, "decode_int4_float16", 4),
        (_quantizers.floats, "encode_fp6_bfloat16", 8),
        (_copies.tokens, "move_tokens_streamed", 1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_function_passes_its_check(tiny, no_compiler, run, kernel, rows):
    results = list(run(settings("float16", "bfloat16")))
    assert sum(isinstance(result, _results.Comparison) for result in results) == rows
    assert not [result for result in results if "left out" in str(result)]
    assert kernel in {launch.kernel for launch in tiny.launches}


@pytest.mark.parametrize(
    ("run", "kernel", "contenders"),
    [
        (_attention.evoformer, "attention_pair_grads_bfloat16_32", 4),
        (_attention.block_sparse, "attention_list_visits", 2),
        (_fp6.fp6, "fp6_decode_float16", 2),
    ],
    ids=["evoformer", "block-sparse", "fp6"],
)
def test_the_kernels_on_tiles_pass_their_checks(tiny, monkeypatch, run, kernel, contenders):
    monkeypatch.setattr(_workloads, "EVOFORMER", [(2, 20, 2, 32)])
    monkeypatch.setattr(_workloads, "BLOCK_SPARSE", [(1, 2, 128, 16)])
    monkeypatch.setattr(_workloads, "WEIGHTS", [(256, 64)])
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *_, **__: 1 / 0)
    results = list(run(settings("float16", "bfloat16")))
    assert {len(each.timings) for each in results if not isinstance(each, str)} == {contenders}
    assert all("ZeroDivision" in each for each in results if "left out" in str(each))
    assert kernel in {launch.kernel for launch in tiny.launches}


def test_a_short_call_has_its_share_from_the_graph_and_a_table_of_its_own(tiny, no_compiler):
    comparison, note = _layers.softmax(settings("float32"))
    assert note == "Liger is not installed, so it is not among the peers."
    results = _results.from_json("saved", SAVED)
    results.comparisons.append(comparison)
    lines = _table.whole(_results.from_json("saved", results.to_json())).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[9:12:2]] == [
        ["Work", "Contender", "us", "Of limit", "Vs best peer", "Host us"],
        ["softmax 6x64 float32", "opkiln.ops", "2.0", f"{6 * 64 * 8 / 1e4:.1%}", "1.00x", "1.0"],
    ]


def test_a_wrong_function_is_not_timed(tiny, no_compiler, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: lambda x: 1 / 0)
    note, comparison, _ = _layers.softmax(settings("bfloat16"))
    assert "torch.compile failed (ZeroDivisionError" in note
    assert [timing.contender for timing in comparison.timings] == ["opkiln.ops", "torch"]
    monkeypatch.setattr("opkiln.ops.softmax", lambda x, dim: x.softmax(0))
    with pytest.raises(_results.BenchmarkError, match=r"opkiln\.ops gave a wrong result"):
        list(_layers.softmax(settings("bfloat16")))


def test_a_peer_cannot_pass_on_the_result_that_another_left_behind(tiny, monkeypatch):
    left = []
    monkeypatch.setattr("opkiln.ops.softmax", lambda x, dim: left.append(x.softmax(dim)) or left[0])
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: lambda x: left[0])
    note, *_ = _layers.softmax(settings("bfloat16"))
    assert "torch.compile gave a wrong result" in note


def test_scaling_compares_two_models(tiny, monkeypatch):
    monkeypatch.setattr(_workloads, "TENFOLD", {"growth": ([(3,)], [(30,)])})
    lines = list(_optimizers.scaling(settings()))
    assert len(lines) == 5
    assert lines[-1] == "LAMB, growth: 1000.00 to 1000.00 ms, 1.0x; temporaries of 0 to 0 bytes"


def test_a_wrong_result_is_not_timed(tiny, monkeypatch):
    monkeypatch.setattr(opkiln.optim.AdamW, "_try_step", lambda self: True)
    with pytest.raises(_results.BenchmarkError, match=r"opkiln\.optim took a wrong step"):
        list(_optimizers.adamw(settings("bfloat16")))


def test_a_peer_with_a_wrong_result_costs_only_its_own_row(tiny, monkeypatch):
    monkeypatch.setattr(_optimizers, "_TORCH_ADAMW", lambda params, **_: torch.optim.SGD(params))
    note, comparison = _optimizers.stochastic(settings("bfloat16"))
    assert note.startswith("stochastic tiny bfloat16: torch fused, nearest took a wrong step")
    assert [timing.contender for timing in comparison.timings] == ["opkiln.optim"]


def bench(monkeypatch, capfd, *arguments):
    monkeypatch.setattr(sys, "argv", ["opkiln", "bench", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code, *capfd.readouterr()


def test_with_no_gpu_the_cpu_is_timed_and_the_json_is_all_that_is_printed(tmp_path):
    # The ranks of the all-reduce are new processes, which must not compile either.
    (tmp_path / "sitecustomize.py").write_text("import torch.utils.cpp_extension as c; c.load = 0")
    flags = ["--shapes=30X20:2, 7", "--dtypes=float32", "--threads=3", "--repeats=1"]
    chart = tmp_path / "a chart $(x).svg"
    (tmp_path / "a folder: $(x)").mkdir()
    flags.append(f"--folder={tmp_path}/a folder: $(x)")
    child = subprocess.run(
        [sys.executable, "-m", "opkiln", "bench", *flags, "--json", f"--chart={chart}"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    results = json.loads(child.stdout)
    adamw, adagrad, lion, *disk, all_reduce = (
        [timing["contender"] for timing in each["timings"]] for each in results["comparisons"]
    )
    assert adamw == adagrad == ["opkiln.optim", "torch fused", "DeepSpeed on opkiln"]
    assert lion == ["opkiln.optim", "DeepSpeed on opkiln"]
    assert disk == [["opkiln", "opkiln on threads", *["fio"] * bool(shutil.which("fio"))]] * 4
    assert all_reduce == ["opkiln", "opkiln's torch op", "gloo"]
    assert sum("MiB more memory" in note for note in results["notes"]) == 4
    assert list((tmp_path / "a folder: $(x)").iterdir()) == []
    assert results["notes"][0] == "torch sees no GPU, so only the CPU was timed."
    assert "s] CPU AdamW 3 threads float32\n" in child.stderr
    assert "CPU AdamW 3 threads float32" in chart.read_text()


def test_a_handle_that_loses_bytes_is_not_timed(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr("opkiln.offload._request.Request.start", lambda *_: None)
    chosen = _settings.Settings({}, {}, [], [1], 1, own_elements=1000)
    monkeypatch.setattr("opkiln.offload._open_file.OpenFile.check_size", lambda *_, **__: None)
    monkeypatch.setattr(torch, "from_file", lambda *_, size, dtype: torch.zeros(size, dtype=dtype))
    with pytest.raises(_results.BenchmarkError, match="opkiln gave wrong bytes"):
        list(_files.disk(chosen))


def test_a_peer_that_is_not_installed_is_named(tiny, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    *_, note = _optimizers.lion(settings("float32"))
    assert note == "DeepSpeed is not installed, so it is not among the peers."


def test_rows_are_kept_when_the_memory_fills(monkeypatch, capfd):
    def adamw(settings):
        yield _results.Comparison("first", 0.5, [_results.Timing("opkiln", 1.0, 2.0)])
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    monkeypatch.setattr(_gpu.Gpu, "copy_bandwidth", lambda self: 2e12)
    monkeypatch.setattr(_optimizers, "adamw", adamw)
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
    ids=lambda value: value[:20],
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


def test_generation_is_checked_and_timed(tiny, monkeypatch):
    small = {"GPT2_LARGE": {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 50}}
    small["GPT2_LARGE"]["initializer_range"] = 0.3
    for name, value in (small | {"GENERATION_BATCHES": [2], "NEW_TOKENS": 3}).items():
        monkeypatch.setattr(_workloads, name, value)
    dtypes = "accelerator.cpu_accelerator.CPU_Accelerator.supported_dtypes"
    monkeypatch.setattr(f"deepspeed.{dtypes}", lambda _: [torch.float16])
    comparison, *_ = _transformers.generate(settings("float16"))
    assert [each.contender for each in comparison.timings] == [
        "DeepSpeed on opkiln",
        "transformers",
    ]
    assert [launch.kernel for launch in tiny.launches].count("decode_float16") == 2 * 2 * 2

    monkeypatch.setattr(
        "opkiln.ops._decode.kernels.attend", lambda _, token, *__: token[..., :32] * 9
    )
    with pytest.raises(_results.BenchmarkError, match="DeepSpeed on opkiln gave a wrong result"):
        list(_transformers.generate(settings("float16")))


def test_the_bert_layer_is_checked_and_timed(tiny, monkeypatch):
    monkeypatch.setattr(_workloads, "BERT_LARGE", [(2, 16, 64)])
    comparison, memory, *_ = _transformers.bert_layer(settings("float16"))
    assert [each.contender for each in comparison.timings] == ["DeepSpeed on opkiln", "torch"]
    assert "MiB beyond the inputs" in memory
    assert "layer_norm_backward_float16" in {launch.kernel for launch in tiny.launches}
