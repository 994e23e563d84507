from opkiln.bench._families import softmax


def test_softmax(check_benchmark):
    check_benchmark(softmax.softmax, "softmax_bfloat16", rows=1)
