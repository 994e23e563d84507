"""The pretrained SmolLM2 gives transformers' greedy text. It downloads 270 MB."""

import re
from pathlib import Path

import torch
import transformers

from tests.fastgen import models
from tests.mock_device.session import mock_gpus

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The kiln is fired for three days, and then", "Paris is the capital of", "1, 2, 3,"]
NEW_TOKENS = 12


def greedy(model, prompts):
    with mock_gpus("gfx942") as machine:
        engine, texts, new = models.engine(model), prompts, prompts
        for _ in range(NEW_TOKENS):
            new = engine.put(range(len(texts)), new).argmax(-1, keepdim=True).tolist()
            texts = [text + token for text, token in zip(texts, new, strict=True)]
    assert machine.launches
    return texts


@torch.no_grad()
def test_the_greedy_text_is_the_same(tmp_path):
    prompts = transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]
    exact = transformers.AutoModelForCausalLM.from_pretrained(NAME).half()
    exact.save_pretrained(tmp_path)
    exact.float()
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [exact.generate(torch.tensor([each]), **options)[0].tolist() for each in prompts]
    assert greedy(tmp_path, prompts) == expected

    # As published, it is in bfloat16, whose logits near 20 are 0.125 apart. Two that are closer
    # than that may swap, as they do in transformers.
    for text in map(torch.tensor, greedy(NAME, prompts)):
        logits = exact(text[None, :-1]).logits[0, -NEW_TOKENS:]
        assert (logits.amax(1) - logits.gather(1, text[-NEW_TOKENS:, None])[:, 0]).max() < 0.125


def test_the_example_in_the_manual(capsys):
    example, *_ = re.findall(r"^```py\n(.*?)^```", Path("docs/fastgen.md").read_text(), re.M | re.S)
    with mock_gpus("gfx942"):
        exec(example, {})
    printed = capsys.readouterr().out
    assert "capital of France" in printed
    assert "1, 2, 3, 4, 5" in printed
