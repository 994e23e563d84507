"""DeepSpeed's own Python on the quantizers and the small ops. Older releases run these too."""

import importlib
import inspect
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("calls")


def test_zeros_weight_quantizer(gpu):
    quantizer = deepspeed.runtime.zero.partition_parameters.CUDAQuantizer()
    weight = gpu.on_gpu(torch.randn(96, 200).half())
    decoded = quantizer.dequantize(*quantizer.quantize(weight))
    assert 0 < (decoded - weight).abs().max() <= weight.abs().max() / 127


@pytest.mark.parametrize("bits", [4, 8])
def test_zero_inferences_dequantizer(gpu, bits):
    from deepspeed.inference.quantization import utils

    config = {"num_bits": bits, "group_size": 32, "group_dim": 1, "symmetric": False}
    weight = gpu.on_gpu(torch.randn(8, 64).half())
    decoded = utils.DeQuantizer(config, torch.float16).dequantize(
        *utils.Quantizer(config).quantize(weight)
    )
    assert (decoded - weight).abs().max() < 4 / (2**bits - 1)


@pytest.mark.parametrize(("bits", "error"), [(12, 0.003), (8, 0.04), (6, 0.07), (4, 0.2)])
def test_float_quantization(gpu, bits, error):
    from deepspeed.ops.fp_quantizer.quantize import FP_Quantize

    takes_config = "quantization_config" in inspect.signature(FP_Quantize).parameters
    quantizer = FP_Quantize(SimpleNamespace(group_size=128) if takes_config else 128)
    x = gpu.on_gpu(torch.randn(4, 3, 128).bfloat16())
    stored = quantizer.quantize(x, q_bits=bits)
    decoded = quantizer.dequantize(stored, q_bits=bits)
    assert (decoded - x).norm() < error * x.norm()
    chosen = gpu.on_gpu(torch.tensor([3, 1], dtype=torch.int32))
    assert torch.equal(quantizer.selective_dequantize(stored, chosen, q_bits=bits), decoded[chosen])
    if bits == 8:
        data, scales = quantizer.quantize(x, return_meta_tensor=True)
        assert torch.equal(quantizer.dequantize(data, scale=scales), decoded)
        peaks = x.view(12, 128).abs().amax(1, keepdim=True).float()
        torch.testing.assert_close(quantizer.get_scales(), peaks / 480)


def test_inference_v2s_kernels(gpu):
    kernels = importlib.import_module("deepspeed.inference.v2.kernels.core_ops")
    kinds = deepspeed.inference.v2.inference_utils.ActivationType
    x, y, out, total = (gpu.on_gpu(torch.randn(5, 64).half()) for _ in range(4))
    gamma, beta = (gpu.on_gpu(torch.randn(64).half()) for _ in range(2))

    def check(actual, expected):
        torch.testing.assert_close(actual.float(), expected, rtol=2e-3, atol=2e-3)

    kernels.CUDAFPPreLN(64, torch.half)(total, out, x, y, gamma, beta)
    assert torch.equal(total, x + y)
    check(out, functional.layer_norm(total.float(), [64], gamma.float(), beta.float()))
    kernels.CUDARMSPreNorm(64, torch.half)(total.zero_(), out, x, y, gamma)
    check(out, functional.rms_norm((x + y).float(), [64], gamma.float(), 1e-5))
    assert torch.equal(total, x + y)
    kernels.CUDAGatedActivation(64, torch.half, kinds.SiGLU)(gated := x.new_empty(5, 32), x)
    check(gated, functional.silu(x[:, ::2].float()) * x[:, 1::2])
    kernels.BlasLibLinear(torch.half)(product := x.new_empty(5, 5), x, y)
    check(product, x.float() @ y.float().t())
    kernels.CUDABiasActivation(64, torch.half, kinds.RELU)(out.copy_(x), beta)
    check(out, (x.float() + beta).relu())


def test_a_diffusion_models_bias(gpu):
    from deepspeed.ops.transformer.inference.bias_add import nhwc_bias_add

    x = gpu.on_gpu(torch.randn(2, 16, 3, 3).half()).contiguous(memory_format=torch.channels_last)
    bias = gpu.on_gpu(torch.randn(16).half())
    assert torch.equal(nhwc_bias_add(x, bias), x + bias.view(16, 1, 1))


def test_a_layer_that_drops_tokens_has_the_right_gradients(gpu):
    from deepspeed.ops.random_ltd import dropping_utils as ltd

    (kept,), _ = ltd.gpt_sample_tokens(4, 9, 2, device=gpu.device)
    assert (kept.diff() > 0).all()
    x = gpu.on_gpu(torch.randn(2, 9, 8)).requires_grad_()
    whole, part = ltd.GatherTokens.apply(x, kept, True)
    output = ltd.ScatterTokens.apply(whole, 3 * part, kept, True)
    factors = torch.ones_like(x)
    factors[torch.arange(2)[:, None], kept] = 3
    assert torch.equal(output, factors * x)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], factors)
