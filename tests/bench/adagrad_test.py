from opkiln.bench._families import adagrad


def test_adagrad(check_benchmark):
    check_benchmark(adagrad.adagrad, "adagrad_float32", rows=2, dtypes=["float32", "bfloat16"])
