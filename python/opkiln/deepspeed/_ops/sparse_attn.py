"""DeepSpeed's `sparse_attn` op: block-sparse attention.

Nothing in DeepSpeed calls the op's compiled module, so this exports no function, and replaces the
forward pass of `SparseSelfAttention`.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln._core import checks

__all__: list[str] = []


def _as_bias(name: str, mask: Tensor, mode: str, like: Tensor) -> Tensor:
    checks.check(name, mask, None)
    if mode == "mul":
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill_(mask == 0, -torch.inf)
    if mode != "add":
        raise ValueError(f"{name}_mode must be 'add' or 'mul', not {mode!r}.")
    return mask if mask.is_floating_point() else mask.to(like.dtype)


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rpe: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
) -> Tensor:
    """Replaces `SparseSelfAttention.forward`."""
    length, block_size = query.size(-2), module.sparsity_config.block
    blocks, most_blocks = -(-length // block_size), module.master_layout.size(-1)
    if blocks > most_blocks:
        raise ValueError(
            f"The length {length} is over max_seq_length, {most_blocks * block_size}; raise that."
        )
    # The layout is moved only once, because the copy synchronizes with the GPU.
    if module.master_layout.device != query.device:
        module.master_layout = module.master_layout.to(query.device)
    if module._need_layout_synchronization and torch.distributed.is_initialized():
        module.get_layout(0)  # This broadcasts rank 0's random layout to every rank.

    mask_bias, pair_bias = None, rpe
    if key_padding_mask is not None:
        mode = module.key_padding_mask_mode
        mask_bias = _as_bias("key_padding_mask", key_padding_mask, mode, query)
        if mask_bias.numel() not in (length, len(query) * length):
            raise ValueError(
                f"key_padding_mask must be [batch, {length}], not {tuple(key_padding_mask.shape)}."
            )
        mask_bias = mask_bias.reshape(-1, 1, 1, length)
    if attn_mask is not None:
        bias = _as_bias("attn_mask", attn_mask, module.attn_mask_mode, query)
        pair_bias = bias if rpe is None else rpe + bias
    return ops.block_sparse_attention(
        query,
        module.transpose_key_for_scores(key, length),
        value,
        module.master_layout[:, :blocks, :blocks],
        block_size,
        mask_bias=mask_bias,
        pair_bias=pair_bias,
    ).contiguous()
