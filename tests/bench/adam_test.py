import pytest

from opkiln.bench._families import adam
from opkiln.bench._results import Timing


@pytest.fixture(autouse=True)
def no_first_call(monkeypatch):
    """The first call is timed in a new process, which would have no mock GPU."""
    monkeypatch.setattr(adam, "_first_call_seconds", lambda: 1.0)


def test_a_peer_that_cannot_be_built_is_named_and_the_rest_compared(tiny, settings):
    comparison, *notes = adam.adamw(settings("bfloat16"))
    assert [timing.contender for timing in comparison.timings] == [
        "opkiln.optim",
        "torch fused",
        "DeepSpeed on opkiln",
    ]
    assert comparison.limit == 7 * 2 * 1000 * 1e3
    assert comparison.timings[0] == Timing("opkiln.optim", 1000, 1000, on_host=250, on_gpu=0.005)
    assert notes[1].startswith("DeepSpeed could not build its own fused_adam")
    # Both of opkiln's contenders take a step to be verified, and three in each of three rounds,
    # and one before the GPU's time is taken.
    assert [launch.kernel for launch in tiny.launches].count("adam_bfloat16") == 2 * (1 + 3 * 3 + 1)


def test_clip(check_benchmark):
    check_benchmark(adam.clip, "grad_squares_float32", rows=2, dtypes=["float32", "bfloat16"])


def test_stochastic(check_benchmark):
    check_benchmark(
        adam.stochastic, "adam_bfloat16_stochastic", rows=1, dtypes=["float32", "bfloat16"]
    )
