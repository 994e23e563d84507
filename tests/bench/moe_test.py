from opkiln.bench import _workloads
from opkiln.bench._families import moe


def test_routing(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "ROUTED_TOKENS", [(5, 32)])
    check_benchmark(moe.routing, "moe_gather_bfloat16", rows=1)
