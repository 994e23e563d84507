import functools

import pytest
import torch

from opkiln.bench import _results, _workloads
from opkiln.bench._families import flash


@pytest.fixture
def run(tiny, settings, monkeypatch):
    """Returns a function that gives each row's contenders by its name, and the notes."""
    monkeypatch.setattr(flash, "_ROWS", 16)
    monkeypatch.setattr(_workloads, "FLASH", [(2, 20, 1, 16)])

    def run(benchmark):
        results = list(benchmark(settings("float16", "bfloat16")))
        rows = [each for each in results if isinstance(each, _results.Comparison)]
        assert tiny.launches
        names = {row.work: [each.contender for each in row.timings] for row in rows}
        return names, [each for each in results if isinstance(each, str)]

    return run


def test_dense(run):
    rows, notes = run(flash.flash)
    names = "full", "full+backward", "causal", "causal+backward"
    assert rows == {f"{x} 2x20x1x16 bfloat16": ["opkiln.ops", "FlashAttention-2"] for x in names}
    assert ["TFLOP/s" in each for each in notes] == [True] * 4


def test_packed_windowed_and_capped(run, monkeypatch):
    """The clock gives every call one time, so a share of the rate is a share of the tiles."""
    monkeypatch.setattr(_workloads, "PACKED_LENGTHS", [3, 66, 1])
    monkeypatch.setattr(_workloads, "WINDOW", 5)
    # FlexAttention has no backward pass for the CPU, so the formula takes its place.
    monkeypatch.setattr(
        flash, "_flex", lambda *given: flash.Contender(functools.partial(flash._formula, *given))
    )
    rows, notes = run(flash.flash_packed)
    assert len(rows) == 8
    assert rows["soft cap 50+backward 2x20x1x16 bfloat16"] == ["opkiln", "FlexAttention"]
    assert [each.partition(" of the causal")[0] for each in notes if "causal rate" in each] == [
        "packed, heads of 16: 250%",
        "window 5, heads of 16: 150%",
        "soft cap 50, heads of 16: 100%",
    ]


@pytest.mark.parametrize("window", [1, 2, 64, 65, 66, 999])
def test_the_needed_tiles_are_those_with_a_visible_key(window):
    is_seen = torch.zeros(320, 320)
    is_seen[:300, :300] = torch.ones(300, 300).tril().triu(1 - window)
    tiles = is_seen.view(5, 64, 5, 64).amax((1, 3)).sum()
    assert flash._needed_pairs([300], window) == tiles * 64**2


def test_decoding(run, monkeypatch):
    monkeypatch.setattr(_workloads, "DECODING", [(2, 48, 2, 16)])
    monkeypatch.setattr(_workloads, "DECODING_HEADS", 4)
    monkeypatch.setattr(_workloads, "PAGE_SIZE", 16)
    ours = ["opkiln.ops", "opkiln, dense cache", "opkiln, paged cache"]
    rows, notes = run(flash.flash_decode)
    assert (rows, notes) == ({"decode 2x48x2x16 bfloat16": [*ours, "FlashAttention-2"]}, [])
