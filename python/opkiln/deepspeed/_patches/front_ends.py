"""Replaces the pieces of DeepSpeed's Python that would impose its own kernels' limits on ours.

The adapters are imported at the first call, by statements, which torch.compile can follow.
"""

import functools
from typing import Any

from opkiln.deepspeed._hook import serving


def _evoformer(*args: Any, **kwargs: Any) -> Any:
    from opkiln.deepspeed._ops import evoformer_attn

    return evoformer_attn.front_end(*args, **kwargs)


def _sparse(*args: Any, **kwargs: Any) -> Any:
    from opkiln.deepspeed._ops import sparse_attn

    return sparse_attn.forward(*args, **kwargs)


def patch_evoformer(package: Any) -> None:
    """Its way to the op asserts the limits of DeepSpeed's own kernels."""
    routed = serving.in_place_of(package.DS4Sci_EvoformerAttention, "evoformer_attn", _evoformer)
    package.DS4Sci_EvoformerAttention = package.evoformer_attn.DS4Sci_EvoformerAttention = routed


def patch_sparse(package: Any) -> None:
    """Its forward pass is in Triton 1.0, and keeps one layout for each length."""
    module = package.SparseSelfAttention
    module.forward = serving.in_place_of(module.forward, "sparse_attn", _sparse)


def patch_training_layer(package: Any) -> None:
    """It pads to 16 tokens with random ones, which needs a mask of one row, and holds its tensors
    where checkpointing cannot free them.
    """
    module, own = package.transformer, package.DeepSpeedTransformerLayer.forward

    def ours(layer: Any, hidden_states: Any, attention_mask: Any = None, *_: Any, **__: Any) -> Any:
        from opkiln.deepspeed._ops.transformer import training_layer

        return training_layer.forward(layer, hidden_states, attention_mask)

    @functools.wraps(own)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        prefix = "stochastic_" if layer.config.stochastic_mode else ""
        is_served = isinstance(
            getattr(module, f"{prefix}transformer_cuda_module"), serving.ServedOp
        )
        # With `grads`, DeepSpeed's tests ask its own code to record some.
        return (ours if is_served and kwargs.get("grads") is None else own)(layer, *args, **kwargs)

    module.DeepSpeedTransformerLayer.forward = forward
