import pytest

from opkiln.bench import _results, _workloads
from opkiln.bench._families import fastgen


def test_generation_is_checked_and_timed(tiny, settings, monkeypatch):
    model = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model |= {"num_attention_heads": 2, "initializer_range": 0.3}
    small = {"LLAMA_1B": model, "PROMPT_LENGTHS": [3, 9, 6], "TOKENS_IN_PUT": 10, "NEW_TOKENS": 3}
    for name, value in small.items():
        monkeypatch.setattr(_workloads, name, value)
    comparison, note, *_ = fastgen.fastgen(settings("float16"))
    assert len(comparison.timings) == 2
    assert note.endswith("new tokens a second: DeepSpeed on opkiln 9, transformers 9.")
    assert "ragged_append_streamed" in {launch.kernel for launch in tiny.launches}

    generate = fastgen._with_fastgen
    monkeypatch.setattr(fastgen, "_with_fastgen", lambda *args: (generate(*args) + 1) % 50)
    with pytest.raises(_results.BenchmarkError, match="DeepSpeed on opkiln gave a wrong result"):
        list(fastgen.fastgen(settings("float16")))
