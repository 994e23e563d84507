"""Every kernel of attention, against the formula in float64."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from opkiln import ops
from opkiln._core.dtypes import ceil_div
from opkiln.deepspeed._ops.evoformer_attn import front_end
from opkiln.deepspeed._ops.sparse_attn import forward
from opkiln.selftest._check import Check, Checks

_LENGTH = 70  # This fills one block of queries and part of a second.
_RESULTS = "output", "query_grad", "key_grad", "value_grad", "mask_grad", "pair_grad"


def _formula(query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> Tensor:
    scores = torch.einsum("bnqhd,bnkhd->bnhqk", query, key) * query.size(-1) ** -0.5
    return torch.einsum("bnhqk,bnkhd->bnqhd", sum(biases, scores).softmax(-1), value)


def _inputs(
    size: int, dtype: torch.dtype, sequences: int = 2, length: int = _LENGTH
) -> list[Tensor]:
    shapes = [(1, sequences, length, 1, size)] * 3
    shapes += (1, sequences, 1, 1, length), (1, 1, 1, length, length)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _check(name: str, actual: Tensor, expected: Tensor) -> Check:
    """Allows for the softmax weights and their gradients being rounded before each matmul."""
    slack = 2 * torch.finfo(actual.dtype).eps * expected.abs().max().item()
    return Check(name, actual.detach(), expected.detach(), slack)


def _with_gradients(output: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    return [output, *torch.autograd.grad(output, inputs, grad.to(output))]


def _both_ways(device: torch.device, case: str, inputs: list[Tensor], grad_size: float) -> Checks:
    exact = [each.double().requires_grad_() for each in inputs]
    ours = [each.to(device, copy=True).requires_grad_() for each in inputs]
    output = ops.evoformer_attention(*ours[:3], mask_bias=ours[3], pair_bias=ours[4])
    grad = (grad_size * torch.randn(output.shape)).to(output.dtype)
    results = _with_gradients(output, ours, grad), _with_gradients(_formula(*exact), exact, grad)
    for name, actual, expected in zip(_RESULTS, *results, strict=True):
        yield _check(f"attention's {name}, {case}", actual, expected)


def _block_sparse(device: torch.device, size: int, dtype: torch.dtype, length: int) -> Checks:
    """Some GPUs have kernels of their own for a layout without biases, and Hopper two kinds."""
    inputs, blocks = _inputs(size, dtype, 1, length)[:3], ceil_div(length, 32)
    layout = torch.ones(blocks, blocks).tril().triu(-1)
    exact = [each.double().requires_grad_() for each in inputs]
    ours = [each.to(device, copy=True).requires_grad_() for each in inputs]
    query, key, value = (each[0].transpose(1, 2) for each in ours)
    output = ops.block_sparse_attention(query, key, value, layout.bool().to(device), 32)
    bias = torch.kron(layout, torch.ones(32, 32))[:length, :length].log()
    formula = _formula(exact[0], exact[1], exact[2], bias)[0].transpose(1, 2)
    grad = torch.randn(output.shape).to(dtype)
    results = _with_gradients(output, ours, grad), _with_gradients(formula, exact, grad)
    for name, actual, expected in zip(_RESULTS, *results, strict=False):
        yield _check(f"block-sparse {name}, {length} x {size} in {dtype}", actual, expected)


def attention(device: torch.device) -> Checks:
    for case in itertools.product([64, 128], [torch.float16, torch.bfloat16], [_LENGTH, 33]):
        yield from _block_sparse(device, *case)
    for dtype, size in itertools.product([torch.float16, torch.bfloat16], [16, 24, 64, 128]):
        yield from _both_ways(device, f"heads of {size} in {dtype}", _inputs(size, dtype), 1.0)
    # Many of the scores' gradients are then subnormal, which some matrix cores take for zero.
    inputs = _inputs(32, torch.float16, sequences=1, length=32)
    yield from _both_ways(device, "small gradients in torch.float16", inputs, 0.001)


def evoformer_attn(device: torch.device) -> Checks:
    inputs = _inputs(8, torch.bfloat16)
    query, key, value, *biases = (each.to(device) for each in inputs)
    actual = front_end(query, key, value, biases)
    yield _check("evoformer_attn", actual, _formula(*(each.double() for each in inputs)))


def sparse_attn(device: torch.device) -> Checks:
    inputs, layout = _inputs(32, torch.float16)[:3], torch.ones(1, 5, 5).tril().triu(-2).long()
    module = SimpleNamespace(
        master_layout=layout,
        sparsity_config=SimpleNamespace(block=16),
        _need_layout_synchronization=False,
        transpose_key_for_scores=lambda key, length: key,
    )
    actual = forward(module, *(each[0].transpose(1, 2).to(device) for each in inputs))
    bias = torch.kron(layout[0], torch.ones(16, 16))[:_LENGTH, :_LENGTH].log()
    expected = _formula(*(each.double() for each in inputs), bias)
    yield _check("sparse_attn", actual, expected[0].transpose(1, 2))
