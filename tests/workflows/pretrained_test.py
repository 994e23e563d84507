"""Pretrained models give the same logits and text with kernel injection. It downloads 1.1 GB."""

import pytest
import torch
import transformers

from tests.support import processes
from tests.workflows.injecting import assert_same_logits, greedy, inject, padded

TEXTS = ["The kiln is fired for three days, and then", "Paris is the capital of", "Hello"]


def load(name, head):
    """Returns the model, and the tokens of TEXTS."""
    model = head.from_pretrained(name).float().eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]


@pytest.fixture
def gpu(calls):
    from tests.mock_device.session import mock_gpus

    with mock_gpus("gfx942") as machine:
        yield
    assert machine.launches


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_decoder(gpu, name):
    original, rows = load(name, transformers.AutoModelForCausalLM)
    engine = inject(original)
    for side in ("right", "left"):
        inputs = padded(rows, side, "cpu")
        assert_same_logits(engine, original, inputs)
    assert torch.equal(greedy(engine, inputs, 8), greedy(original, inputs, 8))


def test_an_encoder(gpu):
    original, rows = load("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM)
    engine = inject(original)
    for side in ("right", "left"):
        assert_same_logits(engine, original, padded(rows, side, "cpu"))


def test_again_on_an_older_transformers(tmp_path):
    processes.pytest_on_releases({"transformers": "4.52.4"}, tmp_path, __file__, "-k", "coder")
