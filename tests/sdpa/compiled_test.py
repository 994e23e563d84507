"""Under `torch.compile`, the choice between torch's attention and opkiln's is made in tracing."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional
from torch.nn.attention import SDPBackend

import opkiln.sdpa
from tests.sdpa.problems import TORCHS, assert_right, inputs

pytestmark = pytest.mark.usefixtures("enabled")


def compile_whole(function, **options):
    """Also returns a list that gains, for each forward graph, whether it calls opkiln."""
    served = []

    def note(graph, _):
        served.append("opkiln.flash_attention" in graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=note, bw_compiler=lambda graph, _: make_boxed_func(graph))
    return torch.compile(function, fullgraph=True, backend=backend, **options), served


def causal(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1)


def plain(*tensors):
    return functional.scaled_dot_product_attention(*tensors)


def test_one_graph_serves_any_length(gpu):
    compiled, served = compile_whole(
        lambda *tensors: plain(*tensors, None, 0.0, True), dynamic=True
    )
    for length in (9, 21):
        tensors = inputs(gpu.on_gpu, length)
        assert_right(compiled, functools.partial(TORCHS, is_causal=True), tensors)
    assert served == [True]


def test_a_bias_under_autocast(gpu):
    compiled, served = compile_whole(plain)
    bias = gpu.on_gpu(torch.randn(12, 12).half()).requires_grad_()
    tensors = [each.float() for each in (*inputs(gpu.on_gpu), bias)]
    assert_right(torch.autocast(gpu.device.type, torch.float16)(compiled), TORCHS, tensors)
    assert served == [True]


def test_a_compiled_function_follows_the_switch(gpu):
    compiled, served = compile_whole(causal)
    for switch in (opkiln.sdpa.disable, opkiln.sdpa.enable):
        switch()
        with torch.inference_mode():
            compiled(*inputs(gpu.on_gpu))
    assert served == [False, True]


def test_torchs_own_layer_is_served(gpu):
    layer = torch.nn.MultiheadAttention(16, 2).to(gpu.device, torch.float16)
    tokens = gpu.on_gpu(torch.randn(9, 2, 16).half())

    def run(tokens):
        return layer(tokens, tokens, tokens, need_weights=False)[0]

    compiled, served = compile_whole(run)
    torch.testing.assert_close(compiled(tokens), run(tokens))
    assert served == [True]


def test_a_causal_bias_compiles(gpu):
    from torch.nn.attention.bias import causal_upper_left

    compiled, served = compile_whole(plain)
    bias = causal_upper_left(12, 12)
    reference = functools.partial(TORCHS, is_causal=True)
    assert_right(lambda *tensors: compiled(*tensors, bias), reference, inputs(gpu.on_gpu))
    assert served == [True]


@pytest.mark.launches_nothing
def test_float32_stays_with_torch_and_is_said_once(gpu, capsys):
    compiled, served = compile_whole(plain)
    for length in (9, 21):
        tensors = inputs(gpu.on_gpu, length, torch.float32)
        torch.testing.assert_close(compiled(*tensors), TORCHS(*tensors))
    assert served == [False, False]
    assert capsys.readouterr().err.count("must be float16 or bfloat16") == 1


@pytest.mark.launches_nothing
def test_torch_is_asked_about_tensors_like_the_traced_ones(gpu, monkeypatch):
    choose = []

    def fused(query, key, value, mask, dropout, is_causal, **_):
        choose.append([each.shape for each in (query, key, value, mask)])
        assert (query.dtype, mask.dtype, dropout, is_causal) == (torch.half, torch.bool, 0, False)
        assert (query.stride(-1), value.stride(-1), key.requires_grad) == (1, 2, True)
        return int(SDPBackend.EFFICIENT_ATTENTION)

    monkeypatch.setattr(torch, "_fused_sdp_choice", fused)
    query, key, value = inputs(gpu.on_gpu, key_heads=1)
    compiled, served = compile_whole(plain)
    compiled(query[:, :, :5], key, value[..., ::2], gpu.on_gpu(torch.ones(2, 1, 5, 12).bool()))
    assert choose == [[(4, 4, 64, 16), (4, 1, 128, 16), (4, 1, 128, 8), (4, 1, 64, 128)]]
    assert served == [False]


@pytest.mark.launches_nothing
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch's cache has no tag")
def test_the_disk_cache_keeps_the_two_kinds_of_code_apart(gpu, monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", "mine")
    for _ in range(2):
        opkiln.sdpa.enable()
    assert torch.compiler.config.cache_key_tag == "mine+opkiln.sdpa"
    opkiln.sdpa.disable()
    assert torch.compiler.config.cache_key_tag == "mine"
