"""Inputs for attention, and the check of a result against torch's own in float64."""

import torch

TORCHS = torch._C._nn.scaled_dot_product_attention


def inputs(put, length=12, dtype=torch.float16, size=16, key_heads=4):
    shapes = [(2, heads, length, size) for heads in (4, key_heads, key_heads)]
    return [put(torch.randn(shape).to(dtype)).requires_grad_() for shape in shapes]


def with_gradients(function, tensors):
    output = function(*tensors)
    weights = torch.linspace(-1, 1, output.numel()).half().view(output.shape).to(output)
    return output, *torch.autograd.grad(output, tensors, weights)


def assert_right(function, reference, tensors):
    """Each result may be off by four roundings of its largest element."""
    exact = [each.detach().cpu().double().requires_grad_() for each in tensors]
    results = with_gradients(function, tensors)
    for ours, expected in zip(results, with_gradients(reference, exact), strict=True):
        tolerance = 2 * torch.finfo(results[0].dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), expected, rtol=0, atol=tolerance)
