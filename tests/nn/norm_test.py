import copy
import pickle

import pytest
import torch
import transformers

import opkiln.nn
from tests.support import tensors
from tests.support.gpus import MockGpu


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.1, "elementwise_affine": False}),
        ("LayerNorm", {}),
        ("LayerNorm", {"eps": 0.1, "bias": False}),
    ],
)
def test_it_stands_in_for_torchs(gpu, name, options):
    theirs, ours = (
        getattr(package, name)((3, 8), device=gpu.device, **options)
        for package in (torch.nn, opkiln.nn)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = gpu.on_gpu(torch.randn(5, 3, 8))
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)


def with_our_norms(model):
    model = copy.deepcopy(model)
    for name, norm in list(model.named_modules()):
        if type(norm).__name__ == "LlamaRMSNorm":
            ours = opkiln.nn.RMSNorm(64, norm.variance_epsilon, device=norm.weight.device)
            ours.load_state_dict(norm.state_dict())
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, ours)
    return model


def losses(model, tokens, wrap=lambda function: function):
    @wrap
    def loss():
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    optimizer, history = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        history.append(loss())
        history[-1].backward()
        optimizer.step()
    return torch.stack(history).detach()


def test_a_llama_with_our_norms_trains_to_the_same_loss_eagerly_and_compiled(gpu):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).to(gpu.device)
    tokens = gpu.on_gpu(torch.randint(100, (4, 17)))
    eager, compiled = with_our_norms(model), with_our_norms(model)
    backend = "aot_eager" if isinstance(gpu, MockGpu) else "inductor"

    expected = losses(model, tokens)
    assert expected[-1] < expected[0] / 3
    torch.testing.assert_close(losses(eager, tokens), expected, rtol=1e-4, atol=0)
    actual = losses(compiled, tokens, torch.compile(fullgraph=True, backend=backend))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    tensors.assert_launched(gpu, "norm_float32", "rms_norm_backward_float32")
