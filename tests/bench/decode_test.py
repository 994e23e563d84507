import deepspeed
import pytest
import torch

from opkiln.bench import _results, _workloads
from opkiln.bench._families import decode


def test_generation_is_checked_and_timed(tiny, settings, monkeypatch):
    small = {"GPT2_LARGE": {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 50}}
    small["GPT2_LARGE"]["initializer_range"] = 0.3
    for name, value in (small | {"GENERATION_BATCHES": [2], "NEW_TOKENS": 3}).items():
        monkeypatch.setattr(_workloads, name, value)
    dtypes = "accelerator.cpu_accelerator.CPU_Accelerator.supported_dtypes"
    monkeypatch.setattr(f"deepspeed.{dtypes}", lambda _: [torch.float16])
    comparison, note, checks, *_ = decode.generate(settings("float16"))
    assert note == "generate 2x3 float16: 0 of opkiln's 2 layers replayed graphs."
    assert [each.contender for each in comparison.timings] == [
        "DeepSpeed on opkiln",
        "transformers",
    ]
    assert [launch.kernel for launch in tiny.launches].count("decode_float16") == 3 * 2 * 2
    # The host's time leaves out the wait for each of the three tokens.
    assert {(each.on_host, each.on_gpu) for each in comparison.timings} == {(1000 - 3 * 125, 500)}
    assert [each.contender for each in checks.timings] == ["DeepSpeed on opkiln"]

    engine = deepspeed.InferenceEngine
    generate = engine._generate
    monkeypatch.setattr(engine, "_generate", lambda *a, **k: (generate(*a, **k) + 1) % 50)
    with pytest.raises(_results.BenchmarkError, match="DeepSpeed on opkiln gave a wrong result"):
        list(decode.generate(settings("float16")))
