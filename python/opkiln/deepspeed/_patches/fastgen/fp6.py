"""Lifts the limits of DeepSpeed's FP6 kernel from FastGen's `quantization_mode="wf6af16"`.

That kernel needs one of NVIDIA's Ampere GPUs, float16, and multiples of 256 by 64 channels, and its
weights are rounded by qtorch, which compiles an extension when it is imported.
"""

import copy
import dataclasses
import functools
import sys
from typing import Any

from opkiln.deepspeed._hook import serving

_OP = "inference_core_ops"
# Where a parameter that opkiln has packed keeps its second tensor. The two packings have the same
# sizes and `engine.serialize` saves this name, so neither kernel can be handed the other's bytes.
_OUR_WEIGHTS_4BIT = "opkiln_weights_4bit"


def _is_ours(module: Any) -> bool:
    return isinstance(module.inf_module, serving.ServedOp)


def _patch_heuristics(module: Any) -> None:
    """Has `instantiate_linear` choose the FP6 layer on any device."""
    own = module.instantiate_linear

    @functools.wraps(own)
    def instantiate_linear(linear_config: Any, engine_config: Any) -> Any:
        if engine_config.quantization.quantization_mode != "wf6af16" or not serving.serves(_OP):
            return own(linear_config, engine_config)
        bundle = module.ConfigBundle(name="quantized_wf6af16_linear", config=linear_config)
        return module.DSLinearRegistry.instantiate_config(bundle)

    module.instantiate_linear = instantiate_linear


def _patch_kernel(module: Any) -> None:
    """Has `CUDAWf6Af16Linear` take any shape, with no workspace and no warning about split-K."""
    own = module.CUDAWf6Af16Linear.__call__

    @functools.wraps(own)
    def __call__(
        wrapper: Any,
        output: Any,
        hidden_states: Any,
        weights_2bit: Any,
        weights_4bit: Any,
        scale: Any,
        out_channels: int,
        tokens: int,
        in_channels: int,
    ) -> None:
        tensors = output, hidden_states, weights_2bit, weights_4bit, scale
        if _is_ours(wrapper):
            wrapper.kernel(*tensors, None, out_channels, tokens, in_channels, 1)
        else:
            own(wrapper, *tensors, out_channels, tokens, in_channels)

    module.CUDAWf6Af16Linear.__call__ = __call__


def _quantize_rows(weight: Any) -> tuple[Any, Any]:
    """Returns the codes' values in float16, and the scales, which are float32 unless `weight` is
    float16.
    """
    import torch
    from deepspeed.accelerator import get_accelerator

    from opkiln.ops._quantize import dequantize, quantize

    quantized = quantize(weight.detach().to(get_accelerator().current_device_name()), "e3m2")
    unscaled = dataclasses.replace(quantized, scales=torch.ones_like(quantized.scales))
    values, scales = dequantize(unscaled, dtype=torch.float16), quantized.scales
    scales = scales.masked_fill(scales == 0, 1)  # As DeepSpeed has it, for a row of zeros.
    scales = scales.half() if weight.dtype == torch.float16 else scales
    return values.to(weight.device), scales.to(weight.device)


def _patch_quantizer(module: Any) -> None:
    own = module.fp_quantize

    @functools.wraps(own)
    def fp_quantize(
        input: Any,
        num_bits: int = 6,
        exp_bits: int = 3,
        min_value: Any = None,
        max_value: Any = None,
        group_size: int = -1,
    ) -> Any:
        is_dynamic = min_value is None and max_value is None
        if is_dynamic and (num_bits, exp_bits, group_size) == (6, 3, -1) and serving.serves(_OP):
            return _quantize_rows(input)
        return own(input, num_bits, exp_bits, min_value, max_value, group_size)

    module.fp_quantize = fp_quantize
    vars(sys.modules[module.__package__])["fp_quantize"] = fp_quantize


def _patch_layer(module: Any) -> None:
    """Has `QuantizedWf6Af16Linear` quantize without qtorch, take bfloat16, and know its weights."""
    import torch

    layer = module.QuantizedWf6Af16Linear
    own_supports, own_transform, own_forward = (
        layer.supports_config,
        layer.transform_param,
        layer.forward,
    )

    @functools.wraps(own_supports)
    def supports_config(config: Any) -> Any:
        if config.input_dtype == config.output_dtype == torch.bfloat16 and serving.serves(_OP):
            config = copy.copy(config)
            vars(config).update(input_dtype=torch.float16, output_dtype=torch.float16)
        return own_supports(config)

    @functools.wraps(own_transform)
    def transform_param(layer: Any, param: Any) -> Any:
        packed = own_transform(layer, param)
        if not _is_ours(layer) or param.dim() == 1:
            return packed
        tensors = {_OUR_WEIGHTS_4BIT: packed.weights_4bit, "scales": packed.scales}
        return module.InferenceParameter.initialize(packed.data, **tensors)

    @functools.wraps(own_forward)
    def forward(layer: Any, hidden_states: Any, w: Any, b: Any = None) -> Any:
        if _is_ours(layer):
            if not hasattr(w, _OUR_WEIGHTS_4BIT):
                raise ValueError(
                    "opkiln did not pack this weight for FP6. If DeepSpeed's own kernel did, build "
                    f"the engine from the original model, or set OPKILN_DEEPSPEED_SKIP={_OP}."
                )
            w.weights_4bit = getattr(w, _OUR_WEIGHTS_4BIT)
        elif hasattr(w, _OUR_WEIGHTS_4BIT):
            raise ValueError(
                "opkiln packed this weight for FP6, and DeepSpeed's own kernel cannot read it; "
                "build the engine from the original model."
            )
        return own_forward(layer, hidden_states, w, b)

    _patch_quantizer(module)
    layer.supports_config = staticmethod(supports_config)
    layer.transform_param, layer.forward = transform_param, forward


def patch(package: Any) -> None:
    # The packages' star imports hide some of their submodules.
    for name, patch_module in [
        ("modules.heuristics", _patch_heuristics),
        ("kernels.core_ops.cuda_linear.cuda_linear", _patch_kernel),
        ("modules.implementations.linear.quantized_linear", _patch_layer),
    ]:
        patch_module(sys.modules[f"{package.__name__}.{name}"])
