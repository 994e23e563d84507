import pytest

from opkiln.bench import _workloads
from opkiln.bench._families import training


@pytest.mark.parametrize(
    ("benchmark", "kernel"),
    [
        (training.step, "adam_bfloat16"),
        (training.step_unfused, "rope_halves_bfloat16"),
        (training.step_lora, "adam_float32"),
    ],
)
def test_each_step_is_checked_and_timed(check_benchmark, monkeypatch, benchmark, kernel):
    sizes = dict(zip(_workloads.LLAMA_1B, [50, 32, 32, 1, 2, 1], strict=True))
    tiny = {"LLAMA_1B": sizes, "STEP_BATCH": (2, 4), "LORA_BATCH": (1, 4), "LORA_RANK": 2}
    for name, value in tiny.items():
        monkeypatch.setattr(_workloads, name, value)
    (comparison,) = check_benchmark(benchmark, kernel, rows=1)
    assert [each.contender for each in comparison.timings] == ["opkiln", "transformers"]
