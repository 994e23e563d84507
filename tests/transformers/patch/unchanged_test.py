"""What `patch` must leave as it was, and what it says of that."""

import contextlib
import copy
import inspect
import pickle
import pickletools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama as llama

from opkiln.transformers import Report, patch
from tests.transformers.patch import pairs
from tests.transformers.patch.pairs import assert_same, batch, loss_and_gradients, patched, tiny

pytestmark = pytest.mark.usefixtures("gpu")


def test_the_report():
    report = patch(model := tiny("mixtral"))
    lines = str(report).splitlines()
    assert lines[:2] == ["opkiln changed:", "  the model: the loss, fused with the head"]
    assert "  model.layers.*.self_attn (2): RoPE" in lines
    assert lines[-2:] == [
        "It left:",
        "  model.layers.*.mlp (2): opkiln does not know MixtralSparseMoeBlock",
    ]
    classes = [type(each) for each in model.modules()]
    again = patch(model)
    assert (again.changed, again.left[""]) == ({}, "it is patched already")
    assert classes == [type(each) for each in model.modules()]


@pytest.mark.launches_nothing
def test_an_unknown_model_and_something_else():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    report = patch(transformers.GPT2LMHeadModel(config))
    assert (report.changed, [*report.left]) == ({}, ["", "transformer.h.0", "transformer.ln_f"])
    with pytest.raises(TypeError, match="Module, not str"):
        patch("llama")
    with pytest.raises(TypeError, match="left must be a dict, not list"):
        Report({}, ["mlp"])


def test_other_models_and_the_random_state_notice_nothing(gpu):
    other, inputs = tiny("phi3", resid_pdrop=0.5).half().eval(), batch(length=9)
    model = type(other)(other.config).half()
    before = dict(vars(llama)), torch.get_rng_state(), other.config.to_dict(), other(**inputs).loss
    assert not patch(model).left
    assert torch.equal(torch.get_rng_state(), before[1])
    model(**inputs)
    launches = len(gpu._machine.launches)
    assert (vars(llama), other.config.to_dict(), other(**inputs).loss) == (before[0], *before[2:])
    assert len(gpu._machine.launches) == launches


def detached(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))


@pytest.mark.parametrize(
    ("owner", "name", "change", "path"),
    [
        (llama.LlamaRMSNorm, "forward", lambda f: lambda s, x: f(s, x * 1.1), "model.norm"),
        (llama.LlamaMLP, "forward", lambda f: detached, "model.layers.1.mlp"),
        (llama, "rotate_half", lambda f: lambda x: -f(x), "model.layers.0.self_attn"),
        (
            llama.LlamaDecoderLayer,
            "forward",
            lambda f: lambda *a, **k: f(*a, **k) + 1,
            "model.layers.0",
        ),
        (
            llama,
            "CausalLMOutputWithPast",
            lambda f: lambda **k: f(**k | {"logits": 2 * k["logits"]}),
            "",
        ),
    ],
    ids=["norm", "gradient", "rope", "layer", "logits"],
)
def test_a_module_that_differs_is_left(monkeypatch, owner, name, change, path):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    report = patch(ours := tiny())
    assert "differs from it by" in report.left[path]
    assert_same(loss_and_gradients(ours, batch()), loss_and_gradients(tiny(), batch()))


def test_what_the_user_has_put_in_is_left():
    model = tiny(hidden_act="tanh")
    norm = model.model.layers[0].post_attention_layernorm
    norm.forward = lambda x, forward=norm.forward: 2 * forward(x)
    model.loss_function = lambda logits, **_: logits.mean()
    expected, left = loss_and_gradients(model, batch()), patch(model).left
    assert "a loss function of its own" in left[""]
    assert "a forward of its own" in left["model.layers.0.post_attention_layernorm"]
    assert "no kernel for its activation, Tanh" in left["model.layers.0.mlp"]
    assert_same(loss_and_gradients(model, batch()), expected)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_every_hook_sees_what_it_did(is_patched_first):
    def watched(model):
        def note(module, args, output):
            first = output[0] if isinstance(output, tuple) or hasattr(output, "keys") else output
            seen.extend([*args, first])

        seen = []
        for module in model.modules():
            module.register_forward_hook(note)
        return seen

    model = tiny()
    ours = patched(model) if is_patched_first else copy.deepcopy(model)
    actual, expected = watched(ours), watched(model)
    patch(ours)
    assert not actual
    ours(**batch()), model(**batch())
    assert_same(actual, expected)


def test_a_hook_may_edit_the_gated_product_and_read_eager_attentions_weights():
    def ablate(module, args):
        args[0][..., :5] = 0

    results = []
    for model in (patched(tiny()).bfloat16(), tiny().bfloat16()):
        layer, weights = model.model.layers[0], []
        layer.mlp.down_proj.register_forward_pre_hook(ablate)
        layer.self_attn.register_forward_hook(lambda *call, to=weights: to.append(call[2][1]))
        results.append([*loss_and_gradients(model, batch(length=9)), *weights])
    assert_same(*results, 0.05)


@contextlib.contextmanager
def hooked(model):
    mlp = model.model.layers[0].mlp
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        yield


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "watch",
    [hooked, lambda _: FlopCounterMode(display=False), lambda _: Passive()],
    ids=["hook", "global hooks", "mode"],
)
def test_checkpointing_where_only_the_forward_pass_is_watched(watch):
    model, inputs = (
        patched(tiny(attention="sdpa")).bfloat16(),
        batch(length=9) | {"use_cache": False},
    )
    _, expected = loss_and_gradients(model, inputs)
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with watch(model):
        loss = model(**inputs).loss
    loss.backward()
    assert_same([pairs.gradients(model)], [expected], 0.05)


def test_modules_whose_weights_are_plain_tensors_or_absent():
    """DataParallel's replicas and FSDP1 have the first kind."""
    ours, model = patched(tiny("qwen3")), tiny("qwen3")
    for module in ours.modules():
        vars(module).update(
            {key: 1 * it for key, it in module._parameters.items() if it is not None}
        )
        module._parameters = {key: None for key, it in module._parameters.items() if it is None}
    assert_same([ours(**batch()).loss], [model(**batch()).loss])
    ours.model.norm = model.model.norm = torch.nn.Identity()
    assert_same([ours(**batch()).loss], [model(**batch()).loss])


def test_saving_copying_and_the_signature(tmp_path):
    ours = patched(model := tiny())
    assert ours.state_dict().keys() == model.state_dict().keys()
    assert (repr(ours), inspect.signature(ours.forward)) == (
        repr(model),
        inspect.signature(model.forward),
    )
    for each, name in (ours, "ours"), (model, "theirs"):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "theirs").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert [*map(type, twin.modules())] == [*map(type, ours.modules())]
        assert twin(**batch()).loss == ours(**batch()).loss


def test_a_pickle_names_one_function_of_opkilns_which_later_releases_must_keep():
    opcodes = pickletools.genops(pickle.dumps(patched(tiny()), protocol=2))
    names = {argument for code, argument, _ in opcodes if code.name == "GLOBAL"}
    ours = {name for name in names if "opkiln" in name}
    assert ours == {"opkiln.transformers._patch.classes unpickle"}


def test_a_meta_model_under_torchs_contexts_and_float64_later():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert not patch(tiny()).left
    ours, model = patched(tiny()).double(), tiny().double()
    assert_same(loss_and_gradients(ours, batch()), loss_and_gradients(model, batch()), 1e-6)


def test_a_static_cache_and_hidden_states():
    ours, prompt = patched(model := tiny().eval()), batch(length=6)["input_ids"][:1]
    options = {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(*(each.generate(prompt, **options) for each in (ours, model)))
    for _ in range(2):  # The hooks that record them are added once.
        states = (
            each.half()(prompt, output_hidden_states=True).hidden_states for each in (ours, model)
        )
        assert_same(*states, 5e-3)


def test_the_hubs_kernels_give_way(tmp_path, monkeypatch):
    """These attributes are what `kernels` leaves on a module for which it has found a kernel."""
    tiny().save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected, layer = loss_and_gradients(tiny(), batch()), ours.model.layers[0]
    for module in (layer.input_layernorm, layer.mlp.act_fn, llama.apply_rotary_pos_emb):
        for name in ("forward", "_kernel_repo"):
            monkeypatch.setitem(vars(module), name, lambda *_, **__: 1 / 0)
    assert not patch(ours).left
    assert not hasattr(type(layer.input_layernorm), "kernel_layer_name")
    assert "forward" in vars(llama.apply_rotary_pos_emb)
    assert_same(loss_and_gradients(ours, batch()), expected)
    assert_same(loss_and_gradients(ours.train(), batch()), expected)


def test_a_device_map_that_was_applied_first():
    from accelerate import hooks

    model, ours = tiny(), tiny()
    hooks.attach_align_device_hook(ours, execution_device="cpu", offload=True)
    assert not patch(ours).left
    with torch.no_grad():
        output, expected = ours(**batch()), model(**batch())
    assert not pairs.is_computed(output.logits)
    assert_same([output.loss, output.logits], [expected.loss, expected.logits])
