"""Replaces two pieces of DeepSpeed's Python that stand between its users and the attention ops.

The adapters are imported at the first call, by statements, which torch.compile can follow.
"""

from typing import Any

from opkiln.deepspeed import _serving


def _evoformer(*args: Any, **kwargs: Any) -> Any:
    from opkiln.deepspeed import _evoformer_attn

    return _evoformer_attn.front_end(*args, **kwargs)


def _sparse(*args: Any, **kwargs: Any) -> Any:
    from opkiln.deepspeed import _sparse_attn

    return _sparse_attn.forward(*args, **kwargs)


def patch_evoformer(package: Any) -> None:
    """Its way to the op asserts the limits of DeepSpeed's own kernels."""
    routed = _serving.in_place_of(package.DS4Sci_EvoformerAttention, "evoformer_attn", _evoformer)
    package.DS4Sci_EvoformerAttention = package.evoformer_attn.DS4Sci_EvoformerAttention = routed


def patch_sparse(package: Any) -> None:
    """Its forward pass is in Triton 1.0, and keeps one layout for each length."""
    module = package.SparseSelfAttention
    module.forward = _serving.in_place_of(module.forward, "sparse_attn", _sparse)
