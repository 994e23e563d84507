from opkiln.bench import _workloads
from opkiln.bench._families import rope


def test_rope(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "ROPE", [(2, 3, 4, 16)])
    forward, _ = check_benchmark(rope.rope, "rope_halves_bfloat16", rows=2)
    assert forward.limit == 2 * 2 * (384 + 96) * 1e3
