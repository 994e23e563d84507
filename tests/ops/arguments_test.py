"""Every public function takes numbers as people have them, and names what it cannot take."""

import dataclasses
import fractions
import functools
import io

import numpy as np
import pytest
import torch

import opkiln.nn
from opkiln import ops
from opkiln._core import planning

INTEGERS = [np.int64, np.int32, np.uint8, np.array, torch.tensor]
FLOATS = [np.float64, np.float32, np.float16, np.array, fractions.Fraction]


def heads(x):
    return [x.half().view(1, 2, 32, 8)] * 3


def sparse(x, block_size=16, **options):
    return ops.block_sparse_attention(*heads(x), x.new_ones(2, 2).bool(), block_size, **options)


def evoformer(x, **options):
    return ops.evoformer_attention(*(each[None] for each in heads(x)), **options)


def flash(x, **options):
    return ops.scaled_dot_product_attention(*heads(x), **options)


# Each takes a matrix of 16 by 32, and what to pass its plain numbers through.
WITH_INTEGERS = {
    "rms_norm": lambda x, n: ops.rms_norm(x, n(32)),
    "layer_norm": lambda x, n: ops.layer_norm(x, [n(16), n(32)]),
    "add_rms_norm": lambda x, n: ops.add_rms_norm(x, x, (n(32),))[0],
    "add_layer_norm": lambda x, n: ops.add_layer_norm(x, x, n(32))[0],
    "softmax": lambda x, n: ops.softmax(x, n(1)),
    "quantize": lambda x, n: x * ops.dequantize(ops.quantize(x, group_size=n(16))),
    "block_sparse_attention": lambda x, n: sparse(x, n(16)),
}
WITH_FLOATS = {
    "rms_norm": lambda x, n: ops.rms_norm(x, 32, eps=n(0.5)),
    "layer_norm": lambda x, n: ops.layer_norm(x, 32, eps=n(0.5)),
    "add_rms_norm": lambda x, n: ops.add_rms_norm(x, x, 32, eps=n(0.5))[0],
    "add_layer_norm": lambda x, n: ops.add_layer_norm(x, x, 32, eps=n(0.5))[0],
    "block_sparse_attention": lambda x, n: sparse(x, scale=n(0.5)),
    "evoformer_attention": lambda x, n: evoformer(x, scale=n(0.5)),
    "scaled_dot_product_attention": lambda x, n: flash(x, scale=n(0.5), dropout_p=n(0.0)),
}


def results(function, x):
    """Without gradients a call is planned and then replayed. With them, it takes a third path."""
    with torch.no_grad():
        planned, replayed = function(x), function(x)
    output = function(leaf := x.detach().requires_grad_())
    return planned, replayed, output, *torch.autograd.grad(output.square().sum(), leaf)


def assert_same(function, x, kinds, plain):
    for kind in kinds:
        planning.forget()
        actual = results(functools.partial(function, n=kind), x)
        expected = results(functools.partial(function, n=plain), x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=str(kind))


@pytest.mark.parametrize("function", WITH_INTEGERS.values(), ids=WITH_INTEGERS)
def test_any_type_of_integer_is_a_size(put, function):
    assert_same(function, put(torch.randn(16, 32)), INTEGERS, int)


@pytest.mark.parametrize("function", WITH_FLOATS.values(), ids=WITH_FLOATS)
def test_any_real_number_is_a_factor(put, function):
    assert_same(function, put(torch.randn(16, 32)), FLOATS, float)


def test_a_whole_float_is_a_width_or_a_dimension(gpu):
    x = gpu.on_gpu(torch.randn(16, 32))
    for name in ("rms_norm", "layer_norm", "softmax"):
        assert_same(WITH_INTEGERS[name], x, [float, np.float32], int)


def test_any_sequence_is_a_shape(gpu):
    kinds = [list, torch.Size, np.array, torch.tensor]
    x = gpu.on_gpu(torch.randn(3, 4, 8))
    assert_same(lambda x, n: ops.layer_norm(x, n([4, 8])), x, kinds, tuple)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("shape", [np.prod([8, 12]), [np.int32(96)], np.array([96])], ids=repr)
def test_a_module_sized_by_numpy_trains_and_evaluates(gpu, name, shape):
    ours = getattr(opkiln.nn, name)(shape, eps=np.float32(0.5), device=gpu.device)
    theirs = getattr(torch.nn, name)(96, eps=0.5, device=gpu.device)
    x = gpu.on_gpu(torch.randn(3, 96))
    torch.testing.assert_close(results(ours, x), results(theirs, x))


def test_what_numpy_gave_is_saved_as_plain_values(gpu):
    first = ops.quantize(gpu.on_gpu(torch.randn(4, 32)), np.str_("int4"), group_size=np.int64(16))
    second = dataclasses.replace(first, shape=np.array([4, 32]), group_size=np.int32(16))
    torch.save([first, second], stored := io.BytesIO())
    for each in torch.load(io.BytesIO(stored.getvalue()), weights_only=True):
        assert (each.format, each.group_size, each.shape) == ("int4", 16, (4, 32))
        assert torch.equal(ops.dequantize(each), ops.dequantize(first))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x, "32"), "normalized_shape must be an integer, not '32'"),
        (lambda x: ops.rms_norm(x, [32.5]), r"normalized_shape must be an integer, not 32\.5"),
        (lambda x: ops.layer_norm(x, 32, eps="1e-5"), "eps must be a number, not '1e-5'"),
        (lambda x: ops.layer_norm(x, 32, eps=None), "eps must be a number, not None"),
        (lambda x: ops.softmax(x, (1,)), r"dim must be an integer, not \(1,\)"),
        (lambda x: ops.softmax(x, 1, dtype="float16"), "must be a torch.dtype, such as"),
        (lambda x: ops.dequantize(ops.quantize(x), dtype=np.float16), "must be a torch.dtype"),
        (lambda x: ops.quantize(x, group_size="16"), "group_size must be an integer, not '16'"),
        (lambda x: ops.quantize(x, "INT8"), r"not 'INT8'\. Did you mean int8\?"),
        (lambda x: ops.bias_activation(x, None, "gelu-tanh"), r"Did you mean gelu_tanh\?"),
        (lambda x: sparse(x, scale="0.5"), "scale must be a number, not '0.5'"),
        (lambda x: sparse(x, scale=x[0, 0]), "not a tensor; it would get no gradient"),
        (lambda x: sparse(x, mask_bias=x[0] > 0), r"pass torch\.where\(mask\.bool\(\), 0\.0, -"),
        (lambda x: evoformer(x, pair_bias=x[0, 0].long()), "pair_bias .* added to the scores"),
        (lambda x: flash(x, scale="0.5"), "scale must be a number, not '0.5'"),
        (lambda x: dataclasses.replace(ops.quantize(x), version=0), "no layout has version 0"),
    ],
)
def test_a_refusal_names_its_cause(gpu, call, message):
    x = ops.softmax(gpu.on_gpu(torch.randn(16, 32)), 1)
    with pytest.raises((TypeError, ValueError), match=message):
        call(x)
