from opkiln.bench import _workloads
from opkiln.bench._families import multi_tensor


def test_scaling_compares_two_models(tiny, settings, monkeypatch):
    monkeypatch.setattr(_workloads, "TENFOLD", {"growth": ([(3,)], [(30,)])})
    lines = list(multi_tensor.scaling(settings()))
    assert len(lines) == 5
    assert lines[-1] == "LAMB, growth: 1000.00 to 1000.00 ms, 1.0x; temporaries of 0 to 0 bytes"
