"""`init_inference` with kernel injection gives what the model gave before. Older releases of
DeepSpeed and of transformers run these too.
"""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
import transformers

from opkiln import _code_objects
from opkiln.nn import FP6Linear
from tests.support.tensors import assert_launched
from tests.workflows.injecting import (
    DECODERS,
    ENCODERS,
    TOLERANCES,
    VOCABULARY,
    assert_same_logits,
    greedy,
    inject,
    new_model,
    prompts,
)

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoders_logits_and_text(gpu, name, side):
    original, inputs = new_model(name).to(gpu.device), prompts(gpu.device, side)
    engine = inject(original)
    assert_same_logits(engine, original, inputs)
    assert torch.equal(greedy(engine, inputs, 5), greedy(original, inputs, 5))
    assert_launched(gpu, "decode_float32")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_logits(gpu, name, side):
    original = new_model(name).to(gpu.device)
    engine = inject(original)
    for lengths in [(9, 4, 1), (1,), (1, 1), (5, 5)]:
        assert_same_logits(engine, original, prompts(gpu.device, side, lengths))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_sixteen_bits_are_as_near_to_float32_as_the_models_own(gpu, name, dtype):
    exact, inputs = new_model(name).to(gpu.device), prompts(gpu.device)
    tokens = greedy(exact, inputs, 1)[:, -1:]
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(tokens)], 1)

    @torch.no_grad()
    def logits(model):
        prompt = model(**inputs, use_cache=True)
        token = model(tokens, attention_mask=mask, past_key_values=prompt.past_key_values)
        return torch.cat([prompt.logits, token.logits], 1)[mask == 1].float()

    ours, theirs = (
        (logits(model) - logits(exact)).norm()
        for model in (inject(exact, dtype), copy.deepcopy(exact).to(dtype))
    )
    assert 0 < ours < 1.5 * theirs


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_long_prompt(gpu, name):
    original, inputs = new_model(name).to(gpu.device), prompts(gpu.device, lengths=(1301, 1100))
    engine = inject(original, max_out_tokens=1304)
    assert torch.equal(greedy(engine, inputs, 3), greedy(original, inputs, 3))


def test_the_limit_is_named_and_the_engine_goes_on(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device)
    engine = inject(original, max_out_tokens=12)
    with pytest.raises(RuntimeError, match="13 tokens, and max_out_tokens is 12"):
        greedy(engine, inputs, 5)
    assert torch.equal(greedy(engine, inputs, 4), greedy(original, inputs, 4))


def test_engines_and_conversations_take_turns_and_each_has_its_own_cache(gpu):
    originals = [new_model(name).to(gpu.device) for name in ("gpt2", "llama", "gpt2")]
    pairs = [(inject(each, max_out_tokens=10**12), each) for each in originals]
    pairs.append(pairs[0])
    texts = [torch.randint(2, VOCABULARY, (batch, 7), device=gpu.device) for batch in (1, 3, 2, 5)]
    pasts = [None] * len(pairs)
    for start, end in [(0, 1), (1, 2), (2, 5), (5, 6), (6, 7)]:
        for index, ((engine, original), text) in enumerate(zip(pairs, texts, strict=True)):
            with torch.no_grad():
                output = engine(text[:, start:end], past_key_values=pasts[index], use_cache=True)
                expected = original(text[:, :end]).logits[:, start:]
            pasts[index] = output.past_key_values
            torch.testing.assert_close(output.logits, expected, **TOLERANCES)


def test_the_cache_ends_with_its_generation(gpu, monkeypatch):
    from opkiln.ops._decode import kv_cache

    allocate, storages = kv_cache.allocate_cache, []

    def noting(*arguments):
        cache = allocate(*arguments)
        storages.append(weakref.ref(cache.keys.untyped_storage()))
        return cache

    monkeypatch.setattr(kv_cache, "allocate_cache", noting)
    engine = inject(new_model("gpt2").to(gpu.device))
    greedy(engine, prompts(gpu.device), 4)
    gc.collect()
    assert [each() for each in storages] == [None, None]  # One for each layer, and no copies.


def test_beams_and_no_cache(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device)
    model = inject(original).module  # The engine's own `generate` refuses beams.
    for options in ({"num_beams": 2}, {"use_cache": False}):
        assert torch.equal(
            greedy(model, inputs, 4, **options), greedy(original, inputs, 4, **options)
        )


def test_a_cache_that_is_copied_or_cut_back(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device, lengths=(9,))
    engine, expected = inject(original), greedy(original, inputs, 8)
    with torch.no_grad():
        start = inputs["input_ids"][:, :5]
        prefix = engine(start, past_key_values=transformers.DynamicCache()).past_key_values
    for cache in (copy.deepcopy(prefix), prefix):
        assert torch.equal(greedy(engine, inputs, 8, past_key_values=cache), expected)
    assistant = new_model("gpt2").to(gpu.device)  # Its guesses are wrong, and are taken back.
    assert torch.equal(greedy(engine, inputs, 8, assistant_model=assistant), expected)


def test_hidden_states_are_kept(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device, lengths=(5, 5))
    with torch.no_grad():
        actual, expected = (
            model(**inputs, output_hidden_states=True).hidden_states
            for model in (inject(original), original)
        )
    torch.testing.assert_close(actual, expected, **TOLERANCES)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "head_dim", 8),
        ("gpt2", "add_cross_attention", True),
    ],
)
def test_weights_that_would_be_dropped_are_refused(gpu, name, option, value):
    with pytest.raises(NotImplementedError, match=f"would ignore this model's {option}"):
        inject(new_model(name, **{option: value}).to(gpu.device))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_an_activation_that_has_no_kernel(gpu, name):
    original = new_model(name, hidden_act="mish").to(gpu.device)
    assert_same_logits(inject(original), original, prompts(gpu.device))


def test_a_gpu_with_no_fp6_kernel_still_generates(gpu, monkeypatch):
    monkeypatch.delitem(_code_objects.manifest().families, "fp6")
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device)
    assert torch.equal(greedy(inject(original), inputs, 2), greedy(original, inputs, 2))
    if hasattr(gpu, "_machine"):  # A real GPU may have loaded them for an earlier test.
        with pytest.raises(_code_objects.NoCodeError, match=r"no fp6 kernels for (gfx|sm_)\d+"):
            FP6Linear.from_linear(torch.nn.Linear(64, 64).half())(torch.ones(1, 64).half())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_deepspeeds_own_layer_on_the_op(gpu, name, calls):
    """As the hybrid engine and other libraries' models have it."""
    original = new_model(name).to(gpu.device)
    engine, text = inject(original), torch.randint(2, VOCABULARY, (2, 6), device=gpu.device)
    kind = deepspeed.ops.transformer.DeepSpeedTransformerInference
    layers = [each for each in engine.modules() if isinstance(each, kind)]
    with torch.no_grad():
        first, expected = original(text, output_hidden_states=True).hidden_states[:2]
    del layers[0].config.opkiln_replaced
    outputs = [layers[0](part.clone())[0] for part in first.split([4, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(outputs, 1), expected, **TOLERANCES)
    with pytest.raises(NotImplementedError, match="attention_mask, which would be ignored"):
        layers[0](first, transformers.DynamicCache())
