"""`scaled_dot_product_attention`, with the arguments and the meaning of torch's."""

import math
import operator

import torch
from torch import Tensor

from opkiln._core import custom_op
from opkiln.ops._flash import folding, op, sdpa_checks
from opkiln.ops._flash.api import draw_seed
from opkiln.ops._flash.sdpa_checks import size_at


def _shared_heads(key: Tensor, value: Tensor) -> int:
    """The kernels need as many heads of keys as of values, which torch does not."""
    key_heads, value_heads = size_at(key, -3), size_at(value, -3)
    if key_heads == value_heads:
        return key_heads
    return math.lcm(operator.index(key_heads), operator.index(value_heads))


@custom_op.planned_whole
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    deterministic: bool,
) -> Tensor:
    dropout, is_folded = sdpa_checks.check(query, key, value, attn_mask, dropout_p, enable_gqa)
    if custom_op.autocast_dtype(query):
        query, key, value = map(custom_op.narrowed_by_autocast, (query, key, value))
    options = scale, None, 0 if is_causal else None, True, 0.0, dropout, deterministic
    # Most models transpose the query, and then transpose the output back.
    is_transposed = query.dim() == 4 and query.stride(1) < query.stride(2)
    stores_heads_first = not is_transposed
    others = None, None, None, None, None, seed, *options, True, stores_heads_first, False
    if is_folded:
        output: Tensor = op.FORWARD(query, key, value, attn_mask, *others)[0]
        return output

    leading = sdpa_checks.leading_shape(query, key, value, enable_gqa)
    mask = None if attn_mask is None else folding.unexpanded(attn_mask)
    fold, key_heads = folding.folding_for(leading or (1,), mask), _shared_heads(key, value)
    query = fold.heads(query, fold.leading[-1])
    key, value = fold.heads(key, key_heads), fold.heads(value, key_heads)
    output = op.FORWARD(query, key, value, None if mask is None else fold.mask(mask), *others)[0]
    return fold.unfolded(output) if leading else output[0, 0]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes attention, like `torch.nn.functional.scaled_dot_product_attention`.

        output = dropout(softmax(query @ key^T * scale + attn_mask)) @ value

    On a GPU the algorithm is FlashAttention-2, so memory grows with the lengths and not with their
    product. On the CPU, torch stores all the scores in float32. A query that sees no key gets
    zeros. Gradients flow to `query`, `key`, `value` and a float `attn_mask`. Their last bits may
    differ between runs on a GPU, unless the call is made under
    `torch.use_deterministic_algorithms(True)`.

    Args:
        query: `[..., heads, queries, head_size]` in float16 or bfloat16, and on the CPU also in
            float32. Autocast converts `query`, `key` and `value` to its dtype. All but their last
            two dimensions broadcast, and may be left out. `head_size` is from 1 to 256.
        key: `[..., heads, keys, head_size]` in the dtype of `query`.
        value: `[..., heads, keys, value_size]` in the dtype of `query`. `value_size` is from 1 to
            256.
        attn_mask: A tensor that broadcasts to `[..., heads, queries, keys]`, or None. A bool one is
            true where a key is seen, and a float one is added to the scores. It is never expanded
            in memory, but its gradient has its shape.
        dropout_p: The share of the probabilities that are dropped, from 0 to 1. The draw follows
            torch's generator, but differs from that of torch's own attention.
        is_causal: Whether query `i` sees only the keys up to `i`. `attn_mask` applies as well.
        scale: A number that multiplies the dot products. None stands for `1 / sqrt(head_size)`.
        enable_gqa: Whether `key` and `value` may have fewer heads than `query`. Their heads must
            divide its own, and each then serves that many neighbouring heads of `query`.

    Returns:
        `[..., heads, queries, value_size]` in the dtype of `query`, or in autocast's. If `query`
        has four dimensions and its `transpose(1, 2)` is contiguous, so is the result's. If `query`
        is contiguous, so is the result.

    Raises:
        TypeError: A tensor argument is not a tensor of the dtypes described, such as a float32
            `query` on a GPU, or `dropout_p` or `scale` is not a number.
        ValueError: A shape is not as described, a head size or `dropout_p` is out of range, a
            length exceeds 2^28, the tensors are on different devices, or `scale` is not finite.
    """
    seed = draw_seed(query) if dropout_p else None
    deterministic = torch.are_deterministic_algorithms_enabled()
    options = dropout_p, bool(is_causal), scale, bool(enable_gqa), deterministic
    return _attend(query, key, value, attn_mask, seed, *options)
