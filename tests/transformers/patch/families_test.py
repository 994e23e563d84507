"""Each family of models gives the same loss, gradients, logits and text once it is patched."""

import copy

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkiln.transformers
from opkiln.ops import _flash
from opkiln.transformers._patch import choice
from tests.support.tensors import assert_launched
from tests.transformers.patch import pairs
from tests.transformers.patch.pairs import assert_same, batch, loss_and_gradients, patched, tiny

KERNELS = "norm_of_sum_float32", "rms_norm_backward_float32", "rescale_streamed"


@pytest.fixture(autouse=True)
def as_for_large_batches(monkeypatch):
    monkeypatch.setattr("opkiln.transformers._patch.norm._FEWEST_IN_BRANCH", 0)


@pytest.mark.parametrize("kind", pairs.OPTIONS)
def test_a_family(gpu, kind):
    model, inputs = tiny(kind).to(gpu.device), batch(gpu.device)
    report = opkiln.transformers.patch(ours := copy.deepcopy(model))
    experts = {"mixtral": [0, 1], "qwen3_moe": [1]}.get(kind, [])
    assert [*report.left] == [f"model.layers.{at}.mlp" for at in experts], report
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    rope = "rope_float32" if kind == "phi3" else "rope_halves_float32"
    assert_launched(gpu, *KERNELS, rope, *["gate_float32"] * (kind != "mixtral"))

    output = ours.eval()(**inputs)
    assert not pairs.is_computed(output.logits)
    assert_same([output.logits], [model.eval()(**inputs).logits])
    prompt = {"input_ids": inputs["input_ids"][:1, :9], "max_new_tokens": 3, "do_sample": False}
    for each in (ours, model):
        each.config.output_router_logits = False
    assert torch.equal(ours.generate(**prompt), model.generate(**prompt))


@pytest.mark.parametrize("kind", pairs.OPTIONS)
def test_an_attention_function_gets_the_same_keywords(gpu, kind, monkeypatch):
    calls = []

    def spy(module, query, key, value, mask, **keywords):
        calls.append({k: v for k, v in keywords.items() if not torch.is_tensor(v)})
        return query.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "spy", spy)
    model = tiny(kind, "spy", attention_dropout=0.25).to(gpu.device)
    for each in (patched(model), model):
        each(batch(gpu.device, 9)["input_ids"], use_cache=False, anything=3)
    for call in calls:
        call.pop("use_cache", None)  # Only some layers pass it on, and no function reads it.
    assert calls[:2] == calls[2:] != []


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_inside_a_multimodal_wrapper(gpu, kind):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=pairs.config_of("gemma3_text" if kind == "gemma3" else "llama").to_dict(),
        vision_config=vision,
        image_token_index=49,
        **{"mm_tokens_per_image": 4} if kind == "gemma3" else {"vision_feature_layer": -1},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).to(gpu.device)
    inputs = batch(gpu.device) | {"pixel_values": torch.randn(3, 3, 4, 4).to(gpu.device)}
    inputs["input_ids"][:, :4] = 49
    if kind == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == 49).long()
    report = opkiln.transformers.patch(ours := copy.deepcopy(model.train()))
    assert all("vision_tower" in path for path in report.left), report
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    assert_launched(gpu, *KERNELS)


@pytest.fixture
def attention_calls(monkeypatch):
    calls, attend = [], _flash.attention
    monkeypatch.setattr(_flash, "attention", lambda *a, **k: calls.append(k) or attend(*a, **k))
    return calls


def assert_as_close_as_unpatched(ours, model, inputs):
    exact = loss_and_gradients(copy.deepcopy(model).float(), inputs)
    results = (loss_and_gradients(each, inputs) for each in (ours, model))
    for served, plain, right in zip(*results, exact, strict=True):
        rounding = torch.finfo(model.dtype).eps * right.norm()
        assert (served - right).norm() <= 2 * (plain - right).norm() + rounding


@pytest.mark.parametrize(("kind", "attention"), [("mistral", "sdpa"), ("gemma2", "eager")])
def test_our_attention_takes_over_where_torch_has_no_kernel(gpu, attention_calls, kind, attention):
    model = tiny(kind, attention)
    ours = patched(model).to(
        gpu.device, torch.float16
    )  # The choice is not made when it is patched.
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_close_as_unpatched(
            ours, model.to(gpu.device, torch.float16), batch(gpu.device, 20)
        )
    assert [call["mask"].shape for call in attention_calls] == [(3, 1, 1, 20)] * 2
    assert ours.config._attn_implementation == attention


def test_bfloat16_keeps_less_for_the_backward_pass(gpu):
    def saved_bytes(model):
        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        saved, x = {}, torch.ones(64, 32).to(gpu.device, torch.bfloat16).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model.model.layers[0].mlp(x)
        return output.grad_fn and sum(saved.values())

    ours = patched(model := tiny().to(gpu.device, torch.bfloat16))
    assert_as_close_as_unpatched(ours, model, batch(gpu.device))
    assert saved_bytes(model) - saved_bytes(ours) == 2 * 64 * 48 * 2


def test_a_tied_embedding_with_padding_and_without_the_heads_gradient(gpu):
    ours = patched(model := tiny().to(gpu.device))
    tokens = batch(gpu.device)["input_ids"] % 5  # Zero is the padding, and every token repeats.
    inputs = {"input_ids": tokens, "labels": tokens, "output_hidden_states": True}
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    for each in (ours, model):
        each.zero_grad()
        each(**inputs).hidden_states[1].square().sum().backward()
    assert_same([pairs.gradients(ours)], [pairs.gradients(model)])


def test_plain_causal_attention_does_not_look_for_packed_sequences(gpu, monkeypatch):
    """That would wait for the GPU."""
    ours, tokens = (
        patched(model := tiny(attention="sdpa").to(gpu.device)),
        batch(gpu.device)["input_ids"],
    )
    plain = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    packed = plain | {"position_ids": torch.arange(pairs.LENGTH, device=gpu.device)[None] % 30}
    assert_same(loss_and_gradients(ours, packed), loss_and_gradients(model, packed))
    expected = loss_and_gradients(model, plain)
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", None)
    assert_same(loss_and_gradients(ours, plain), expected)


def test_packed_sequences_reach_our_attention_as_offsets(gpu, attention_calls):
    model = tiny().to(gpu.device, torch.float16)
    rows = [{"input_ids": [*range(2, end)]} for end in (9, 30, 5)]
    packed = transformers.DataCollatorWithFlattening()(rows)
    inputs = {name: each.to(gpu.device) for name, each in packed.items()} | {"use_cache": False}
    assert_as_close_as_unpatched(patched(model), model, inputs)
    assert attention_calls[0]["query_offsets"].tolist() == [0, 7, 35, 38]


def test_torchs_fused_attention_and_eagers_weights_are_left_alone(
    gpu, attention_calls, monkeypatch
):
    monkeypatch.setattr(choice, "torch_has_fused_kernel", lambda *_: True)
    fused, eager = (tiny("llama", name).to(gpu.device, torch.float16) for name in ("sdpa", "eager"))
    assert "torch has a fused attention kernel" in opkiln.transformers.patch(fused).left["model"]
    fused(**batch(gpu.device, 9))
    weights = patched(eager)(**batch(gpu.device, 9), output_attentions=True).attentions
    assert ([each.shape for each in weights], attention_calls) == ([(3, 2, 9, 9)] * 2, [])


@pytest.mark.real_gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="It depends on the card.")
def test_torch_is_asked_about_its_fused_kernels(gpu):
    assert choice.torch_has_fused_kernel(gpu.device, torch.float16, 64)
    with sdpa_kernel(SDPBackend.MATH):
        assert not choice.torch_has_fused_kernel(gpu.device, torch.float16, 64)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_autocast(gpu, kind):
    model, inputs = tiny(kind, "sdpa").to(gpu.device), batch(gpu.device)
    exact, results = loss_and_gradients(model, inputs), []
    for each in (patched(model), model):
        each.zero_grad()
        with torch.autocast(gpu.device.type, torch.bfloat16):
            output = each(**inputs, output_hidden_states=True)
        output.loss.backward()
        dtypes = [it.dtype for it in (output.loss, output.logits, *output.hidden_states)]
        results.append((dtypes, (pairs.gradients(each) - exact[1]).norm()))
        assert_same([output.loss], exact[:1], 2e-3)
    (dtypes, error), (their_dtypes, their_error) = results
    assert (dtypes, error <= 2 * their_error) == (their_dtypes, True)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(gpu, is_reentrant):
    model, inputs, calls = tiny().to(gpu.device), batch(gpu.device), []
    (ours := patched(model)).gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_it_compiles_without_a_break(gpu, kind):
    torch.compiler.reset()
    model, graphs = tiny(kind, "sdpa").to(gpu.device), []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours = torch.compile(patched(model), fullgraph=True, backend=backend)
    inputs = batch(gpu.device, 20) | {"use_cache": False}
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    (graph,) = graphs
    assert all(f"opkiln.{name}" in graph for name in ("norm", "rope", "activation"))
