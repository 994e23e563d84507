"""With `attn_implementation="opkiln"`, models give eager attention's logits and gradients."""

import pytest
import torch
import transformers

from opkiln import _requirements
from tests.transformers.models import DECODERS, OPTIONS, assert_generates, padded, step, tiny

each_model = pytest.mark.parametrize("kind", OPTIONS)
each_decoder = pytest.mark.parametrize("kind", DECODERS)


def packed(*rows):
    positions = torch.stack([torch.cat([*map(torch.arange, lengths)]) for lengths in rows])
    tokens = torch.randint(2, 50, positions.shape)
    return {"input_ids": tokens, "position_ids": positions, "use_cache": False}


@each_model
@pytest.mark.parametrize("side", ["left", "right", "none"])
def test_padding_costs_a_mask_of_keys_at_most(place, calls, kind, side):
    inputs = {"input_ids": torch.randint(2, 50, (2, 11))} if side == "none" else padded(side)
    tiny(kind, place).assert_close(step(inputs))
    shapes = [None if each["mask"] is None else each["mask"].shape for each in calls()]
    assert shapes == [None if side == "none" else (3, 1, 1, 13)] * 2


@each_decoder
def test_packed_rows_cost_no_mask(place, calls, kind):
    tiny(kind, place).assert_close(step(packed([6, 1, 5], [3, 9])))
    if kind == "gpt_oss" and _requirements.release(transformers.__version__) < (5, 27):
        return  # In 5.17 its mask ignores position_ids, under eager attention too.
    assert [each["query_offsets"].tolist() for each in calls()] == [[0, 6, 7, 12, 15, 24]] * 2


@pytest.mark.parametrize("kind", ["mistral", "bert"])
def test_the_offsets_of_a_collator_keep_its_sequences_apart(place, kind):
    """Eager attention ignores them, so it is given each sequence alone."""
    rows = [torch.randint(2, 50, (length,)).tolist() for length in (7, 2, 6)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": row} for row in rows])
    del inputs["labels"]
    trio = tiny(kind, place)
    trio.assert_close(step(padded("right", rows)), step(inputs)(trio.ours))


@each_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_padded_prompts(place, kind, cache):
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_generates(tiny(kind, place), padded("left"), **options)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_that_outgrows_the_window(place, kind, cache):
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_generates(tiny(kind, place), padded("left", [[5, 9]]), **options)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_text_that_reaches_the_cache_in_pieces(place, cache, is_padded):
    inputs = padded("left") if is_padded else padded("left", [[*range(2, 15)]])

    @torch.no_grad()
    def run(model):
        tokens, mask = (each.to(model.device) for each in inputs.values())
        kind = transformers.StaticCache if cache == "static" else transformers.DynamicCache
        past = kind(config=model.config, **{"max_cache_len": 20} if cache == "static" else {})
        pieces = [
            model(tokens[:, start:end], mask[:, :end] if is_padded else None, None, past).logits
            for start, end in [(0, 3), (3, 9), (9, 10), (10, 13)]
        ]
        return [torch.cat(pieces, 1)[mask.bool()]]

    tiny("gemma2", place).assert_close(run)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_window_to_both_sides(place, calls, side):
    tokens = {"cls_token_id": 1, "sep_token_id": 1, "eos_token_id": 1}
    tiny("modernbert", place, local_attention=6, **tokens).assert_close(step(padded(side)))
    assert [each["window"] for each in calls()] == [(None, None), (3, 3)]


def test_a_position_bias_and_cross_attention(place, calls):
    sizes = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    trio = tiny("t5", place, transformers.AutoModelForSeq2SeqLM, **sizes)
    inputs = padded("right")
    trio.assert_close(step(inputs | {"decoder_input_ids": inputs["input_ids"]}))
    if _requirements.release(transformers.__version__) < (5, 27):
        return  # In 5.17 it keeps its own attention.
    encoders = calls()[0]
    assert encoders["mask"].size(0) == 1  # The padding is not multiplied by the bias's heads.
    assert torch.equal(encoders["key_mask"].cpu(), inputs["attention_mask"].bool())


def test_chunks_are_not_taken_for_a_window(place):
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size_mlp": 32, "moe_layers": []}
    head = transformers.AutoModelForCausalLM
    trio = tiny("llama4_text", place, head, attention_chunk_size=4, **sizes)
    trio.assert_close(step(padded("left")))


def test_a_users_own_mask(place):
    is_seen = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    mask = torch.where(is_seen, 0.0, -torch.inf).to(place[1])
    inputs = {"input_ids": torch.randint(2, 50, (2, 9)), "attention_mask": mask}
    tiny("llama", place).assert_close(step(inputs))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_keeps_the_pattern(place, calls, use_reentrant):
    trio = tiny("mistral", place)
    trio.ours.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    trio.assert_close(step(padded("left")))
    assert [each["window"] for each in calls()] == [(3, 0)] * 4


def test_dropout_applies_in_training_alone(place):
    model = tiny("llama", place, attention_dropout=0.5).ours
    tokens = torch.randint(2, 50, (1, 9), device=model.device)
    assert torch.equal(model(tokens).logits, model(tokens).logits)
    assert not torch.equal(model.train()(tokens).logits, model(tokens).logits)


def test_a_float32_model_needs_autocast_on_a_gpu(gpu):
    trio, run = tiny("llama", (gpu.device, torch.float32)), step(padded("left"))
    with pytest.raises(TypeError, match=r"dtype=torch\.bfloat16, or run it under torch\.autocast"):
        run(trio.ours)
    trio.assert_close(torch.autocast(gpu.device.type, torch.float16)(run))
