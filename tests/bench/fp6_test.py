from opkiln.bench import _workloads
from opkiln.bench._families import fp6


def test_fp6(check_without_compiled_peers, monkeypatch):
    monkeypatch.setattr(_workloads, "WEIGHTS", [(256, 64)])
    check_without_compiled_peers(fp6.fp6, "fp6_decode_float16", contenders=2)
