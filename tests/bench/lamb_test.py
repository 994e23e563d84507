from opkiln.bench._families import lamb


def test_lamb(check_benchmark):
    check_benchmark(lamb.lamb, "lamb_apply_float32", rows=2, dtypes=["float32", "bfloat16"])
