"""SmolLM2 gives eager attention's logits, gradients and text. It downloads 270 MB."""

import pytest
import torch
import transformers

import opkiln.transformers
from tests.transformers.models import Trio, assert_generates, moved, padded, step

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The kiln is fired for three days, and then", "Paris is the capital of", "Hello"]


@pytest.fixture
def rows():
    return transformers.AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]


def load(implementation, **options):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(NAME, attn_implementation=implementation, **options)


def test_logits_gradients_and_generation(place, rows):
    trio = Trio(load("eager", dtype=torch.float32), *place)
    for each in (trio.ours, trio.eager, trio.exact):
        # The gradients of the lowest layer have come through every attention.
        each.requires_grad_(False).model.layers[0].requires_grad_(True)
    for side in ("left", "right"):
        trio.assert_close(step(padded(side, rows)))
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])
    trio.assert_close(step({**packed, "labels": None, "use_cache": False}))
    for cache in ("dynamic", "static"):
        options = {"cache_implementation": cache, "disable_compile": True}
        assert_generates(trio, padded("left", rows), steps=4, **options)


def test_it_loads_with_the_name_and_knows_where_paris_is(place, rows):
    opkiln.transformers.enable()
    model = load("opkiln", dtype=place[1]).to(place[0])
    made = model.generate(**moved(padded("left", rows), model), max_new_tokens=1, do_sample=False)
    assert transformers.AutoTokenizer.from_pretrained(NAME).decode(made[1, -1]) == " France"
