from opkiln.bench import _workloads
from opkiln.bench._families import transformer


def test_the_bert_layer_is_checked_and_timed(tiny, settings, monkeypatch):
    monkeypatch.setattr(_workloads, "BERT_LARGE", [(2, 16, 64)])
    comparison, memory, *_ = transformer.bert_layer(settings("float16"))
    assert [each.contender for each in comparison.timings] == ["DeepSpeed on opkiln", "torch"]
    assert "MiB beyond the inputs" in memory
    assert "layer_norm_backward_float16" in {launch.kernel for launch in tiny.launches}
