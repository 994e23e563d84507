"""The attention function of `attn_implementation="opkiln"`."""

from typing import Any

import torch
from torch import Tensor

from opkiln import _notices
from opkiln._core import custom_op
from opkiln._core.dtypes import HALVES
from opkiln.ops import _flash
from opkiln.transformers._lazy_mask import LazyMask, Pattern

# Each of these changes the result, so it must not be dropped with the keywords that do not.
_REFUSED = {
    "block_indices": "blocks that the model selects",
    "head_mask": "a mask of heads",
    "sinks": "a sink for each query",
}


def _check(query: Tensor, options: dict[str, Any]) -> None:
    for name, what in _REFUSED.items():
        if options.get(name) is not None:
            raise NotImplementedError(
                f'attn_implementation="opkiln" cannot take {name}, which is {what}; use "eager".'
            )
    if query.dtype not in HALVES and custom_op.is_on_gpu(query):
        raise TypeError(
            f'On a GPU, attn_implementation="opkiln" needs float16 or bfloat16, not {query.dtype}. '
            "Load the model with dtype=torch.bfloat16, or run it under torch.autocast."
        )
    if options.get("output_attentions") and not torch.compiler.is_compiling():
        _notices.say_once('attn_implementation="opkiln" has no attention weights; "eager" has.')


def _read(
    mask: Tensor | None, is_causal: bool, queries: int, keys: int
) -> tuple[Pattern, Tensor | None]:
    """Returns the pattern, and the mask that the kernels need beside it."""
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        if pattern.queries == queries and pattern.keys == keys and mask.is_intact():
            return pattern, pattern.padding
        mask = mask.whole()
    if mask is not None and mask.dim() != 4:
        raise ValueError(
            'attn_implementation="opkiln" needs a mask of [batch, heads, queries, keys], '
            f'but the model gave its attention {tuple(mask.shape)}; use "eager".'
        )
    if mask is not None and mask.shape[3] > keys:  # Older models leave this to attention.
        mask = mask[..., :keys]
    return Pattern(queries, keys, keys, (None, 0 if is_causal and mask is None else None)), mask


def _is_padding(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, size]`, and returns `[batch, length, heads, size]`.

    The mask decides which keys are seen. Only where there is none does `is_causal` count.
    """
    query, key, value = (
        custom_op.narrowed_by_autocast(each).transpose(1, 2) for each in (query, key, value)
    )
    _check(query, options)
    if (is_causal := options.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", False)
    if query.shape[0] != key.shape[0]:  # Learned queries have a batch of 1.
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (each.expand(batch, -1, -1, -1) for each in (query, key, value))
    batch, queries, heads, _ = query.shape

    pattern, mask = _read(attention_mask, is_causal, queries, key.shape[1])
    bias = options.get("position_bias")
    if bias is not None and pattern.offsets is not None:  # Packed sequences take no mask.
        assert isinstance(attention_mask, LazyMask)
        pattern, mask = _read(attention_mask.whole(), is_causal, queries, key.shape[1])
    if mask is not None:
        mask = mask.to(query.device)  # A device map spreads the layers over several.
    if pattern.used_keys != pattern.keys:
        key, value = key[:, : pattern.used_keys], value[:, : pattern.used_keys]
    key_mask = None  # For one query, the sum of the masks is small, and lets the keys be split.
    if bias is not None and queries > 1 and mask is not None and _is_padding(mask):
        key_mask, mask = mask[:, 0, 0].expand(batch, pattern.used_keys), None
    if bias is not None:
        mask = _with_bias(mask, bias[..., : pattern.used_keys])

    shared: dict[str, Any] = {
        "scale": scaling,
        "window": pattern.window,
        "sinks": options.get("s_aux"),
        "softcap": options.get("softcap") or 0.0,
    }
    offsets = pattern.offsets, pattern.offsets
    if mask is None and options.get("cu_seq_lens_q") is not None:
        offsets = options["cu_seq_lens_q"], options.get("cu_seq_lens_k")
    if offsets[0] is not None:
        query, key, value = (each.flatten(0, 1)[None] for each in (query, key, value))
        for name, each in zip(("query_offsets", "key_offsets"), offsets, strict=True):
            shared[name] = None if each is None else each.flatten().to(query.device, torch.int32)
    elif queries == 1 and mask is None and not dropout and not torch.is_grad_enabled():
        # One query would leave most of the GPU idle, so the kernel for decoding splits the keys.
        return _flash.attend_to_cache(query, key, value, **shared)[0], None
    shared |= {"dropout": dropout, "deterministic": bool(options.get("deterministic"))}
    output, _ = _flash.attention(query, key, value, mask=mask, key_mask=key_mask, **shared)
    return output.view(batch, queries, heads, value.shape[3]), None
