"""The FP6 functions of `inference_core_ops`, and FastGen's layer on them."""

import sys

import pytest
import torch
from torch.nn import functional

import opkiln.deepspeed
from opkiln import _code_objects
from opkiln._core import kernel, planning
from opkiln.deepspeed._ops import inference_core_ops as core
from opkiln.ops._fp6 import kernels
from tests.support import fp6
from tests.support.tensors import LAYOUTS, assert_accurate, laid_out


def problem(tokens, features, channels, dtype=torch.float16, scale_dtype=torch.float16):
    """Returns the arguments of `cuda_wf6af16_linear`, and the matrix that they stand for."""
    values = fp6.VALUES[torch.randint(64, (channels, features))].half()
    scales = (torch.randint(1, 16, (channels, 1)) / 256).to(scale_dtype)
    tensors = [
        torch.full((tokens, channels), torch.nan, dtype=dtype),
        torch.randn(tokens, features).to(dtype),
        *core.preprocess_weight(values),
        scales,
    ]
    return tensors, [None, channels, tokens, features, 1], values.double() * scales.double()


def assert_product(output, x, weight):
    assert_accurate(output, x.double() @ weight.t(), x @ weight.to(x.dtype).t())


@pytest.mark.parametrize(
    ("tokens", "features", "channels"), [(1, 1, 1), (5, 128, 256), (21, 203, 70), (65, 203, 70)]
)
@pytest.mark.parametrize(
    "dtypes", [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)], ids=str
)
def test_any_shape(put, dtypes, tokens, features, channels):
    tensors, sizes, weight = problem(tokens, features, channels, *dtypes)
    output, *inputs = map(put, tensors)
    core.cuda_wf6af16_linear(output, *inputs, *sizes)
    assert_product(output, tensors[1], weight)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(gpu, layout):
    tensors, sizes, weight = problem(3, 72, 20)
    output, *inputs = (laid_out(gpu.on_gpu(each), layout) for each in tensors)
    core.cuda_wf6af16_linear(output, *inputs, *sizes)
    assert_product(output, tensors[1], weight)


def test_a_call_is_one_launch_on_the_callers_own_tensors(gpu):
    tensors, sizes, weight = problem(4, 128, 256)
    assert [each.shape for each in tensors[2:4]] == [(256 * 128 // 4,), (256 * 128 // 2,)]
    output, *inputs = map(gpu.on_gpu, tensors)
    core.cuda_wf6af16_linear(output, *inputs, *sizes)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        core.cuda_wf6af16_linear(output, *inputs, *sizes)
    assert not [each.name for each in profile.events() if each.name.startswith("aten::")]
    assert_product(output, tensors[1], weight)


def test_a_large_matrix_is_decoded_a_piece_at_a_time(put, monkeypatch, request):
    planning.forget()
    request.addfinalizer(planning.forget)
    monkeypatch.setattr(kernels, "_MOST_DECODED_BYTES", 20_000)
    pieces, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: pieces.append(mm(a, b, out=out).size(1)))
    tensors, sizes, weight = problem(65, 72, 300)
    output, *inputs = map(put, tensors)
    core.cuda_wf6af16_linear(output, *inputs, *sizes)
    assert pieces == [64, 128, 108]
    assert_product(output, tensors[1], weight)


@pytest.mark.parametrize("value", [32, -0.03125, 9, 0.0625 + 2**-14, torch.inf, torch.nan])
def test_a_value_that_fp6_lacks_is_refused(value):
    with pytest.raises(ValueError, match=f"weight holds {value}"):
        core.preprocess_weight(torch.tensor([[1, value]], dtype=torch.float16))


@pytest.mark.launches_nothing
def test_bad_arguments_are_refused_by_name(gpu):
    tensors, sizes, _ = problem(3, 64, 64)
    names = "output", "hidden_states", "weights_2bit", "weights_4bit", "scales"
    for at, name in enumerate(names):
        for error, bad in (ValueError, tensors[at][1:]), (TypeError, tensors[at].double()):
            with pytest.raises(error, match=name):
                core.cuda_wf6af16_linear(
                    *map(gpu.on_gpu, [*tensors[:at], bad, *tensors[at + 1 :]]), *sizes
                )


@pytest.mark.launches_nothing
def test_the_weights_never_go_to_deepspeeds_own_kernel(gpu, monkeypatch):
    def load(*_):
        raise _code_objects.NoCodeError("This wheel has no code for the GPU.")

    planning.forget()
    monkeypatch.setattr(kernel, "load", load)
    tensors, sizes, _ = problem(3, 64, 64)
    with pytest.raises(RuntimeError, match="no code") as raised:
        core.cuda_wf6af16_linear(*map(gpu.on_gpu, tensors), *sizes)
    assert not isinstance(raised.value, _code_objects.NoCodeError)


@pytest.fixture
def fp6_layer(gpu, monkeypatch):
    """Makes the layer as a model does."""
    opkiln.deepspeed.enable()
    from deepspeed.accelerator import get_accelerator
    from deepspeed.inference.v2 import RaggedInferenceEngineConfig
    from deepspeed.inference.v2.inference_utils import ActivationType
    from deepspeed.inference.v2.modules import configs, heuristics

    monkeypatch.setitem(sys.modules, "qtorch", None)
    monkeypatch.setattr(get_accelerator(), "current_device", lambda: gpu.device)

    def make(features, channels, dtype=torch.float16, activation="IDENTITY"):
        config = configs.DSLinearConfig(
            max_tokens=80,
            in_channels=features,
            out_channels=channels,
            activation=ActivationType[activation],
            input_dtype=dtype,
            output_dtype=dtype,
        )
        engine = RaggedInferenceEngineConfig(quantization={"quantization_mode": "wf6af16"})
        return heuristics.instantiate_linear(config, engine)

    return make


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", ["IDENTITY", "ReGLU"])
def test_fastgens_layer_runs_on_any_gpu_without_qtorch(gpu, fp6_layer, activation, dtype):
    linear = fp6.exact_linear(72, 48 if activation == "ReGLU" else 24).to(dtype)
    layer, x = fp6_layer(72, 24, dtype, activation), torch.randn(7, 72).to(dtype)
    weight, bias = (layer.transform_param(each.data).to(gpu.device) for each in linear.parameters())

    def reference(dtype):
        y = x.to(dtype) @ linear.weight.to(dtype).t() + linear.bias.to(dtype)
        return functional.relu(y[:, ::2]) * y[:, 1::2] if activation == "ReGLU" else y

    output = layer(gpu.on_gpu(x), weight, bias)
    assert_accurate(output, reference(torch.float64), reference(dtype))


def test_the_quantizer_gives_the_nearest_values(gpu, fp6_layer):
    weight = torch.randn(9, 200).half()
    weight[0] = 0
    values, scales = fp6_layer(200, 8).quantizer(weight, num_bits=6, exp_bits=3)
    assert values.dtype == scales.dtype == torch.float16
    exact_scales = weight.double().abs().amax(1, keepdim=True) / 28
    exact_scales[exact_scales == 0] = 1  # As DeepSpeed has it.
    assert_accurate(scales, exact_scales, exact_scales.half())
    scaled = (weight / exact_scales).nan_to_num()
    least = (scaled[..., None] - fp6.VALUES).abs().amin(-1)
    assert torch.isin(values.float(), fp6.VALUES).all()
    assert ((values - scaled).abs() <= least + 1e-5).all()


def test_neither_kernel_takes_the_others_packing(gpu, fp6_layer):
    layer, x = fp6_layer(64, 256), gpu.on_gpu(torch.randn(1, 64).half())
    ours = layer.transform_param(torch.randn(256, 64).half()).to(gpu.device)
    assert "weights_4bit" not in ours.aux_attrs  # DeepSpeed saves these, and its layer reads that.
    two, four = map(gpu.on_gpu, core.preprocess_weight(torch.ones(256, 64).half()))
    theirs = type(ours).initialize(two, weights_4bit=four, scales=ours.scales)
    with pytest.raises(ValueError, match="OPKILN_DEEPSPEED_SKIP=inference_core_ops"):
        layer(x, theirs)
    layer.inf_module = object()  # As if DeepSpeed had built the op.
    with pytest.raises(ValueError, match="opkiln packed this weight"):
        layer(x, ours)
