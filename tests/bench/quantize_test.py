from types import SimpleNamespace

from opkiln.bench._families import quantize
from opkiln.deepspeed._ops import fp_quantizer


def test_integers(check_benchmark):
    check_benchmark(quantize.integers, "decode_int4_float16", rows=4)


def test_floats(check_benchmark):
    check_benchmark(quantize.floats, "encode_fp6_bfloat16", rows=8)


def test_deepspeeds_last_block_has_room_for_its_eight_rows(tiny, settings, monkeypatch):
    tensors = []

    def noting(stored, values, *options):
        tensors.extend([stored, values])
        return fp_quantizer.quantize(stored, values, *options)

    own = SimpleNamespace(quantize=noting, dequantize=fp_quantizer.dequantize)
    modules = {"DeepSpeed on opkiln": fp_quantizer, "DeepSpeed": own}
    monkeypatch.setattr(quantize._peers, "modules", lambda *_: modules)
    chosen = settings("bfloat16")
    chosen.matrices = [(1, 1536)]  # Its float quantizer takes no wider rows.
    list(quantize.floats(chosen))
    assert min(each.untyped_storage().nbytes() / each.nbytes for each in tensors) >= 8
