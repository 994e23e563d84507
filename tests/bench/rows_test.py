from opkiln.bench._families import rows


def test_small_calls(check_benchmark):
    check_benchmark(rows.small_calls, "gate_bfloat16", rows=5)
