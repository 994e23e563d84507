"""The signatures are flash-attn 2.8's, and a refusal names an argument as they do."""

import inspect

import pytest
import torch

from opkiln import flash_attn
from opkiln.flash_attn import flash_attn_interface

SCORING = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
OPTIONS = (
    f"dropout_p=0.0, {SCORING}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
PASS = (
    "dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes"
)
SINKS = "*, s_aux=None"  # transformers looks for this name, and without it drops the sinks.
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}, {SINKS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {OPTIONS}, block_table=None, {SINKS}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        f"{SCORING}, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        f"return_softmax_lse=False, {SINKS}"
    ),
    "_flash_attn_forward": f"q, k, v, {PASS}, return_softmax",
    "_flash_attn_backward": (
        f"dout, q, k, v, out, softmax_lse, dq, dk, dv, {PASS}, deterministic, rng_state=None"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature(name):
    function = getattr(flash_attn_interface, name)
    parameters = inspect.signature(function).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(plain) == f"({SIGNATURES[name]})"
    assert name.startswith("_") or getattr(flash_attn, name) is function


X = torch.ones(2, 6, 4, 8, dtype=torch.float16)
OFFSETS = torch.tensor([0, 2, 6], dtype=torch.int32)
VALID = {
    "flash_attn_func": {"q": X, "k": X, "v": X},
    "flash_attn_qkvpacked_func": {},
    "flash_attn_varlen_func": {"q": X[0], "k": X[0], "v": X[0]}
    | {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS, "max_seqlen_q": 4, "max_seqlen_k": 4},
    "flash_attn_with_kvcache": {"q": X[:, :1], "k_cache": 0 * X, "v_cache": 0 * X}
    | {"k": X[:, :1], "v": X[:, :1], "cache_seqlens": 2},
    "_flash_attn_backward": dict.fromkeys(["dout", "q", "k", "v", "out"], X)
    | dict.fromkeys(["dq", "dk", "dv", "alibi_slopes"])
    | dict.fromkeys(["dropout_p", "causal", "softcap", "deterministic"], 0)
    | dict.fromkeys(["softmax_scale", "window_size_left", "window_size_right"], 1)
    | {"softmax_lse": torch.zeros(2, 4, 6)},
}
REFUSALS = {
    "flash_attn_func": [
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"q": X[0]}, ValueError, r"q must be \[batch"),
        ({"k": X.bfloat16()}, TypeError, "k must be float16"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "3 heads of k must divide q's 4"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"window_size": 3}, ValueError, "window_size must be two integers"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes must have the shape \(4,\)"),
        ({"s_aux": torch.ones(3)}, ValueError, r"s_aux must have the shape \(4,\)"),
    ],
    "flash_attn_qkvpacked_func": [({"qkv": X}, ValueError, r"qkv must be \[batch, length, 3,")],
    "flash_attn_varlen_func": [
        ({"q": X}, ValueError, r"q must be \[tokens, heads, size\]"),
        ({"cu_seqlens_q": None, "cu_seqlens_k": None}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": OFFSETS.long()}, TypeError, "cu_seqlens_k must be int32"),
        ({"cu_seqlens_k": OFFSETS[:2]}, ValueError, "cu_seqlens_k must .* like cu_seqlens_q"),
        ({"k": X, "v": X, "block_table": X, "dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
    ],
    "flash_attn_with_kvcache": [
        ({"cache_seqlens": 6}, ValueError, "cache_seqlens must .* leave room for 1 new keys"),
        ({"cache_seqlens": [2, 2]}, TypeError, "cache_seqlens must be an integer or"),
        ({"cache_seqlens": None}, ValueError, "k needs cache_seqlens"),
        ({"rotary_cos": X[0, :, 0, :4]}, ValueError, "rotary_cos needs rotary_sin"),
        ({"cache_batch_idx": OFFSETS}, ValueError, r"cache_batch_idx must have the shape \(2,\)"),
        ({"num_splits": -1}, ValueError, "num_splits must be positive"),
    ],
    "_flash_attn_backward": [
        ({"dropout_p": 0.1}, ValueError, "rng_state must be .* FPDT"),
        ({"dk": X[:1]}, ValueError, "dk must have the shape .* like k"),
        ({"softmax_lse": torch.zeros(2, 6, 4)}, ValueError, "softmax_lse must have the shape"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [pytest.param(name, *case, id=case[2]) for name in REFUSALS for case in REFUSALS[name]],
)
def test_a_refusal_names_the_argument_and_writes_nothing(name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(flash_attn_interface, name)(**VALID[name] | changes)
    assert not VALID["flash_attn_with_kvcache"]["k_cache"].any()
