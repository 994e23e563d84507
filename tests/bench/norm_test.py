from opkiln.bench._families import norm


def test_norms(check_benchmark):
    check_benchmark(norm.norms, "norm_of_sum_bfloat16", rows=3)


def test_backward(check_benchmark):
    check_benchmark(norm.backward, "layer_norm_backward_bfloat16", rows=2)
