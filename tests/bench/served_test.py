import importlib.util

from opkiln.bench import _workloads
from opkiln.bench._families import served


def test_only_deepspeeds_interface_is_timed(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "SMALL", (4, 64))
    comparisons = check_benchmark(served.small_served, "biased_sum_float16", rows=20)
    assert {t.contender for each in comparisons for t in each.timings} == {"DeepSpeed on opkiln"}


def test_without_deepspeed_it_says_so(tiny, settings, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    first, _ = served.small_served(settings("float16"))
    assert first == "DeepSpeed is not installed, so it is not among the peers."
