from opkiln.bench._families import activation


def test_activations(check_benchmark):
    check_benchmark(activation.activations, "gate_pairs_bfloat16", rows=4)


def test_spatial(check_benchmark):
    check_benchmark(activation.spatial, "biased_sum_float16", rows=1)
