"""Replaces the pieces of DeepSpeed's Python that would impose its own kernels' limits on ours.

Each adapter is imported at its first call, with an import statement because torch.compile can trace
one.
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
    """Replaces `DS4Sci_EvoformerAttention`, which asserts the limits of DeepSpeed's kernels."""
    routed = serving.in_place_of(package.DS4Sci_EvoformerAttention, "evoformer_attn", _evoformer)
    package.DS4Sci_EvoformerAttention = package.evoformer_attn.DS4Sci_EvoformerAttention = routed


def patch_sparse(package: Any) -> None:
    """Replaces `SparseSelfAttention.forward`, which needs Triton 1.0 and caches a layout for each
    sequence length.
    """
    module = package.SparseSelfAttention
    module.forward = serving.in_place_of(module.forward, "sparse_attn", _sparse)


def patch_training_layer(package: Any) -> None:
    """Replaces `DeepSpeedTransformerLayer.forward`.

    DeepSpeed's version pads the sequence to a multiple of 16 with random tokens, which works only
    with a mask of one row. It also holds its activations where checkpointing cannot free them.
    """
    module, own = package.transformer, package.DeepSpeedTransformerLayer.forward

    def ours(layer: Any, hidden_states: Any, attention_mask: Any = None, *_: Any, **__: Any) -> Any:
        from opkiln.deepspeed._ops.transformer import training_layer

        return training_layer.forward(layer, hidden_states, attention_mask)

    @functools.wraps(own)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        prefix = "stochastic_" if layer.config.stochastic_mode else ""
        # This asks whether it is a ServedOp, which torch.compile would take for a plain module.
        op = getattr(module, f"{prefix}transformer_cuda_module")
        is_served = op is not None and "_load_own" in op.__dict__
        # DeepSpeed's tests pass `grads` to record gradients, which only its own code does.
        return (ours if is_served and kwargs.get("grads") is None else own)(layer, *args, **kwargs)

    module.DeepSpeedTransformerLayer.forward = forward
