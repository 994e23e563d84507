"""The pretrained SmolLM2 gives transformers' greedy text. It downloads 270 MB."""

import torch
import transformers

from tests.fastgen import models
from tests.mock_device.session import mock_gpus

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The kiln is fired for three days, and then", "Paris is the capital of", "1, 2, 3,"]
NEW_TOKENS = 12


def test_the_greedy_text_is_the_same():
    prompts = transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]
    with mock_gpus("gfx942") as machine:
        engine, texts, new = models.engine(NAME), [[*each] for each in prompts], prompts
        for _ in range(NEW_TOKENS):
            new = engine.put(range(len(texts)), new).argmax(-1, keepdim=True).tolist()
            texts = [text + token for text, token in zip(texts, new, strict=True)]
    assert machine.launches

    exact = transformers.AutoModelForCausalLM.from_pretrained(NAME).float()
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    assert texts == [exact.generate(torch.tensor([each]), **options)[0].tolist() for each in prompts]
