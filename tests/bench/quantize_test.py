from opkiln.bench._families import quantize


def test_integers(check_benchmark):
    check_benchmark(quantize.integers, "decode_int4_float16", rows=4)


def test_floats(check_benchmark):
    check_benchmark(quantize.floats, "encode_fp6_bfloat16", rows=8)
