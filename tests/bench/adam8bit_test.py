from opkiln.bench import _workloads
from opkiln.bench._families import adam8bit


def test_the_limit_is_ten_bytes_an_element(check_benchmark, monkeypatch):
    monkeypatch.setattr(_workloads, "SQUARE_WEIGHTS", [(64, 64)])
    (comparison,) = check_benchmark(adam8bit.adamw_8bit, "adam8bit_bfloat16_state_uint8", rows=1)
    assert comparison.limit == 10 * 4096 * 1e3
