"""Whatever calls came before it, a call of any op gives the bits that it gives as the first one.

The sizes are drawn from few values, so that most calls find a plan that was made for others.
"""

import random

import pytest
import torch

import opkiln.nn
from opkiln import ops
from opkiln._core import planning
from opkiln.deepspeed._ops import (
    fp_quantizer,
    inference_core_ops,
    quantizer,
    random_ltd,
    spatial_inference,
)
from opkiln.ops import _decode, _dropout, _flash, _self_attention
from tests.support.tensors import DTYPES, LAYOUTS, laid_out


class Draw:
    """One call's random sizes, options and tensors. It keeps those, as they may be written."""

    def __init__(self, gpu, seed):
        torch.manual_seed(seed)
        self._gpu, self._random, self.tensors = gpu, random.Random(seed), []
        self.dtype = self.often(torch.bfloat16, *DTYPES)
        self.half = self.often(torch.bfloat16, torch.float16)
        self.rows, self.width = self.size(), self.often(64, 8, 24, 7, 1, 520, 4104)
        self.has_gradients = self.of(False, True)

    def of(self, *choices):
        return self._random.choice(choices)

    def often(self, usual, *others):
        return usual if self._random.random() < 0.7 else self.of(*others)

    def size(self):
        return self.often(self._random.randint(2, 70), 0, 1)

    def place(self, values):
        layout = self.often("contiguous", "contiguous", *LAYOUTS)
        self.tensors.append(laid_out(self._gpu.on_gpu(values), layout))
        return self.tensors[-1]

    def tensor(self, *shape, dtype=None):
        return self.place(torch.randn(shape).to(dtype or self.dtype))

    def leaf(self, *shape, dtype=None):
        return self.tensor(*shape, dtype=dtype).requires_grad_(self.has_gradients)

    def matrix(self):
        return self.leaf(self.rows, self.width)

    def vector(self):
        return self.leaf(self.width, dtype=self.often(self.dtype, torch.float32))

    def perhaps(self, tensor):
        return self.often(tensor, None)


def evoformer(d):
    sequences, queries, keys, size = d.of(1, 3), d.size(), d.size(), d.often(16, 32, 12)
    heads = [d.leaf(1, sequences, n, 2, size, dtype=d.half) for n in (queries, keys, keys)]
    mask, pair = d.leaf(1, sequences, 1, 1, keys), d.leaf(1, 1, 2, queries, keys)
    return ops.evoformer_attention(*heads, mask_bias=d.perhaps(mask), pair_bias=d.perhaps(pair))


def block_sparse(d):
    heads = [d.leaf(1, 2, d.rows, 16, dtype=d.half) for _ in range(3)]
    blocks = -(-d.rows // 16)
    return ops.block_sparse_attention(*heads, d.place(torch.rand(blocks, blocks) < 0.6), 16)


def flash(d):
    batch, queries, keys, size = d.often(2, 1), d.size(), d.size(), d.often(16, 12)
    query = d.leaf(batch, 2, queries, size, dtype=d.half)
    others = [d.leaf(batch, 1, keys, size, dtype=d.half) for _ in range(2)]
    mask = d.often(None, d.leaf(queries, keys))
    return ops.scaled_dot_product_attention(query, *others, mask, d.often(0.0, 0.25), True)


def kv_cache(d):
    batch, capacity, size = d.often(2, 1), 3 * d.size() + 2, d.often(16, 12)
    query, key, value = (d.tensor(batch, 1, heads, size, dtype=d.half) for heads in (2, 1, 1))
    caches = [d.tensor(batch, capacity, 1, size, dtype=d.half) for _ in range(2)]
    lengths = d.place(torch.randint(capacity, (batch,)).int())
    options = {"window": (d.often(None, 5), 0), "splits": d.often(0, 1, 2)}
    return _flash.attend_to_cache(query, *caches, key=key, value=value, lengths=lengths, **options)


def quantized(d):
    x, format = d.matrix(), d.often("int8", "int4", "e4m3", "e3m2")
    result = ops.quantize(x, format, group_size=d.often(None, 1, max(x.numel(), 1)))
    return result.codes, result.scales, ops.dequantize(result)


def fp6(d):
    features, channels = d.often(64, 7, 130), d.of(3, 70)
    linear = torch.nn.Linear(features, channels, bias=d.often(True, False))
    layer = opkiln.nn.FP6Linear.from_linear(linear).to(d.tensor(1).device, d.half)
    layer.requires_grad_(False)
    return layer(d.leaf(d.rows, features, dtype=d.half))


@torch.no_grad()
def decode(d):
    sequences, known, size = d.of(1, 2), d.size(), d.often(16, 12)
    heads = _decode.AttentionConfig(4, d.often(4, 2), 0.3, True, d.often(None, 5))
    packed = d.tensor(sequences, 1, (heads.queries + 2 * heads.keys) * size)
    past = _decode.KVCache(*(d.tensor(sequences, heads.keys, known, size) for _ in range(2)))
    cache = _decode.extend_cache(past, packed, heads.cache_shape(packed), 100)
    mask = d.perhaps(d.tensor(sequences, known + 1))
    return _decode.attend(packed, heads, mask, None, cache), *cache


def self_attention(d):
    batch, tokens = d.often(2, 1), d.often(5, 1, 9)
    key, ratio = _dropout.new_keys(1, d.tensor(1).device), d.often(0.25, 0.0)
    packed = d.leaf(batch, tokens, 48, dtype=torch.float16)
    mask = d.leaf(d.often(batch, 1), d.often(1, 2), d.often(1, tokens), tokens)
    return _self_attention.FORWARD(packed, d.perhaps(mask), key, 2, ratio)[0]


def dropout(d):
    key, ratio = _dropout.new_keys(1, d.tensor(1).device), d.often(0.25, 0.0)
    return _dropout.dropout(d.matrix(), d.perhaps(d.vector()), d.perhaps(d.matrix()), key, ratio)


def zero_plus_plus(d):
    x, options = d.tensor(4, 2 * d.width), (d.often(8, 4), d.often(0, 1))
    codes, params = quantizer.quantize(x, d.often(4, 8), *options)
    error = d.tensor(*x.shape)
    shuffled = quantizer.loco_swizzle_quant(x, d.often(error, x), 0.5, 4, *options, 1, 2, 2)
    return (
        quantizer.dequantize(codes, params, len(params), *options),
        *quantizer.quantized_reduction(*shuffled, 4, 2, *options, 2),
        quantizer.ds_sr_quantize_fp16(x, d.of(1, 2, 3), 4),
    )


def small_floats(d):
    x, stored = d.matrix(), d.place(torch.zeros(d.rows, d.width + 4, dtype=torch.uint8))
    fp_quantizer.quantize(stored, x, d.width, d.often(0, 1), 8, 3)
    fp_quantizer.dequantize(d.matrix(), stored, d.width, 3, 4)
    indices = d.place(torch.randint(-1, d.rows + 1, (2,)))
    fp_quantizer.selective_dequantize(d.tensor(2, d.width), stored, indices, d.width, 3, 4)


def core_ops(d):
    x, residual, weight = d.matrix(), d.matrix(), d.vector()
    outputs = d.often(d.matrix(), residual, x), d.often(d.matrix(), x)
    inference_core_ops.bias_activation(x, d.perhaps(weight), 1)
    inference_core_ops.gated_activation(x, d.tensor(d.rows, 2 * d.width), None, 5)
    inference_core_ops.pre_layer_norm(*outputs, x, residual, weight, weight, 1e-5)


def tokens(d):
    x, kept = d.tensor(2, d.rows + 3, d.width), d.of(1, 2, 3)
    indices = d.place(
        torch.randperm(d.rows + 3)[:kept].repeat(2, 1).to(d.of(torch.int32, torch.int64))
    )
    chosen = random_ltd.token_gather(x, indices, True)
    return random_ltd.token_scatter_(x, d.often(2 * chosen, x[:, :kept]), indices, True)


def spatial(d):
    x, other = (d.tensor(1, 2, d.rows, d.width).permute(0, 3, 1, 2) for _ in range(2))
    return spatial_inference.nhwc_bias_add_add(d.often(x, x.contiguous()), d.vector(), other)


CALLS = {
    "rms_norm": lambda d: ops.rms_norm(d.matrix(), d.width, d.perhaps(d.vector())),
    "layer_norm": lambda d: ops.layer_norm(d.matrix(), d.often(d.width, (d.rows, d.width))),
    "add_rms_norm": lambda d: ops.add_rms_norm(d.matrix(), d.matrix(), d.often(d.width, 8)),
    "add_layer_norm": lambda d: ops.add_layer_norm(
        d.matrix(), d.matrix(), d.width, d.vector(), d.perhaps(d.vector()), d.often(1e-5, 0.5)
    ),
    "softmax": lambda d: ops.softmax(d.matrix(), d.often(1, -1, 0, 2)),
    "bias_activation": lambda d: ops.bias_activation(
        d.matrix(), d.perhaps(d.vector()), d.often("gelu", "relu")
    ),
    "swiglu": lambda d: ops.swiglu(*d.leaf(d.rows, 2 * d.width).chunk(2, -1)),
    "geglu": lambda d: ops.geglu(d.matrix(), d.matrix(), d.often("none", "tanh")),
    "evoformer_attention": evoformer,
    "block_sparse_attention": block_sparse,
    "scaled_dot_product_attention": flash,
    "attend_to_cache": kv_cache,
    "quantize": quantized,
    "FP6Linear": fp6,
    "decode": decode,
    "dropout": dropout,
    "self_attention": self_attention,
    "quantizer": zero_plus_plus,
    "fp_quantizer": small_floats,
    "inference_core_ops": core_ops,
    "random_ltd": tokens,
    "spatial_inference": spatial,
}


def outcome(call, draw):
    """Returns the results, their gradients and the arguments afterwards, or else the refusal."""
    try:
        results = call(draw)
    except (ValueError, IndexError) as error:
        return str(error)
    results = [results] if isinstance(results, torch.Tensor) else [*(results or ())]
    if outputs := [each for each in results if each.requires_grad]:
        leaves = [each for each in draw.tensors if each.requires_grad]
        grads = [draw.tensor(*each.shape, dtype=each.dtype) for each in outputs]
        results += torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    return [each.detach() for each in results + draw.tensors]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_repeat_gives_what_a_first_call_does(gpu, call):
    planning.forget()
    seeds = range(40)
    repeats = [outcome(call, Draw(gpu, seed)) for seed in seeds]
    assert sum(isinstance(each, str) for each in repeats) < len(seeds) / 2
    kept, made = planning.count_plans(), 0
    for seed, repeat in zip(seeds, repeats, strict=True):
        planning.forget()
        first = outcome(call, Draw(gpu, seed))
        made += planning.count_plans()
        if isinstance(first, str):
            assert repeat == first
        else:
            torch.testing.assert_close(repeat, first, rtol=0, atol=0, equal_nan=True)
    assert kept < made, "no call used another's plan"
