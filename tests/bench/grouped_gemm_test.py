from opkiln.bench import _workloads
from opkiln.bench._families import grouped_gemm


def test_grouped_gemm(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "EXPERTS", [(3, 16, 24)])
    monkeypatch.setattr(_workloads, "ROWS_OF_AN_EXPERT", [1, 20])
    check_benchmark(grouped_gemm.grouped_gemm, "grouped_gemm_medium_bfloat16", rows=2)
