import importlib.util

from opkiln.bench._families import lion


def test_lion(check_benchmark):
    check_benchmark(lion.lion, "lion_bfloat16", rows=2, dtypes=["float32", "bfloat16"])


def test_a_peer_that_is_not_installed_is_named(tiny, settings, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    *_, note = lion.lion(settings("float32"))
    assert note == "DeepSpeed is not installed, so it is not among the peers."
