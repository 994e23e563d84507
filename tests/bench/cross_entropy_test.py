from opkiln.bench import _workloads
from opkiln.bench._families import cross_entropy


def test_cross_entropy(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "LOGITS", [(6, 101)])
    kernel = "cross_entropy_backward_bfloat16"
    forward, both = check_benchmark(cross_entropy.cross_entropy, kernel, rows=2)
    assert (forward.limit, both.limit) == (2 * 606 * 1e3, 6 * 606 * 1e3)


def test_linear_cross_entropy(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "HEAD", [(300, 16, 50)])
    check_benchmark(cross_entropy.linear_cross_entropy, "rescale_streamed", rows=1)
