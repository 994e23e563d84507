import os
import weakref

import pytest
import torch

from opkiln.bench import _results, _workloads
from opkiln.bench._families import hybrid


@pytest.fixture(autouse=True)
def small_llama(monkeypatch):
    model = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    model |= {"num_attention_heads": 2, "initializer_range": 0.3}
    small = {"LLAMA_1B": model, "GENERATION_BATCHES": [2], "PROMPT_TOKENS": 5, "NEW_TOKENS": 3}
    for name, value in small.items():
        monkeypatch.setattr(_workloads, name, value)


def test_generation_is_checked_and_timed(tiny, settings):
    comparison, note, *_ = hybrid.hybrid(settings("bfloat16"))
    assert comparison.work == "hybrid 2x3 bfloat16"
    assert [each.contender for each in comparison.timings] == [
        "DeepSpeed on opkiln",
        "DeepSpeed on opkiln, graphs",
        "transformers",
    ]
    assert note.endswith("with enable_graph_capture, 0 of 2 layers replayed graphs.")
    # Two engines generate three times each, and two of the tokens pass through both layers.
    assert [launch.kernel for launch in tiny.launches].count("decode_bfloat16") == 2 * 3 * 2 * 2
    assert "LOCAL_RANK" not in os.environ


def test_later_benchmarks_get_the_engines_memory(tiny, settings, monkeypatch):
    weights, start = [], hybrid._engine

    def watched(model, options):
        weights.append(weakref.ref(model.lm_head.weight))
        return start(model, options)

    monkeypatch.setattr(hybrid, "_engine", watched)
    list(hybrid.hybrid(settings("bfloat16")))
    assert [each() is None for each in weights] == [True, True]


def test_wrong_text_is_not_timed(tiny, settings, monkeypatch):
    def spoilt(model, options):
        torch.nn.init.normal_(model.lm_head.weight)
        return start(model, options)

    start = hybrid._engine
    monkeypatch.setattr(hybrid, "_engine", spoilt)
    with pytest.raises(_results.BenchmarkError, match="DeepSpeed on opkiln gave a wrong result"):
        list(hybrid.hybrid(settings("bfloat16")))


def test_deepspeeds_own_engine_is_not_timed_as_opkilns(tiny, settings, monkeypatch):
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", "transformer_inference")
    with pytest.raises(_results.BenchmarkError, match="does not serve transformer_inference"):
        list(hybrid.hybrid(settings("bfloat16")))
