import pytest

from opkiln.bench._families import reflow
from opkiln.bench._results import BenchmarkError
from opkiln.deepspeed._ops import reflow_cpu_adam


@pytest.fixture
def small(tiny, settings, monkeypatch):
    monkeypatch.setattr(reflow, "_BUCKET", 3000)
    monkeypatch.setattr(reflow, "_SLICE", 2048)
    result = settings("float32", "bfloat16")
    result.cpu_workloads = {"tiny": [(100, 70), (5,)]}
    return result


@pytest.mark.parametrize(
    ("benchmark_of", "title"), [(reflow.reflow, "Reflow"), (reflow.cpu_reflow, "CPU Reflow")]
)
def test_both_rules_are_timed(small, benchmark_of, title):
    results = list(benchmark_of(small))
    rows = [each for each in results if not isinstance(each, str)]
    assert {row.work: [timing.contender for timing in row.timings] for row in rows} == {
        f"{title} {rule} 2 threads bfloat16": ["DeepSpeed on opkiln"] for rule in ("AdamW", "Lion")
    }
    assert any("could not build its own reflow_cpu_adam" in str(each) for each in results)


def test_a_step_without_its_first_pass_is_not_timed(small, monkeypatch):
    monkeypatch.setattr(reflow_cpu_adam, "reflow_adam_update_params_halfgrad", lambda *_: 0)
    with pytest.raises(BenchmarkError, match="took a wrong step"):
        list(reflow.cpu_reflow(small))
