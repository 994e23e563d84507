"""Tensors as people really have them, and the standard of accuracy for what is made of them."""

import itertools
import random

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "offset", "padded rows", "odd padding", "strided", "transposed"]


def laid_out(tensor, layout):
    """Returns the same values in other memory, with NaN or else 99 between and around them."""
    *leading, width = tensor.shape
    filler = torch.nan if tensor.is_floating_point() else 99
    if layout == "contiguous":
        return tensor.clone()
    if layout == "offset":
        view = tensor.new_full([tensor.numel() + 2], filler)[1:-1].view(tensor.shape)
    elif layout == "transposed":
        view = tensor.new_empty(tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))
    elif layout == "strided":
        view = tensor.new_full([*leading, 2 * width], filler)[..., ::2]
    else:
        padding = 16 if layout == "padded rows" else 3
        view = tensor.new_full([*leading, width + 2 * padding], filler)[..., padding:-padding]
    return view.copy_(tensor)


def random_cases(count, seed):
    """Yields a shape, a dtype and an endless supply of layouts. Half the cases are aligned."""
    generator = random.Random(seed)
    for case in range(count):
        leading = [generator.randint(1, 5) for _ in range(generator.randint(0, 2))]
        width = int(2 ** generator.uniform(0, 9))
        aligned = ["contiguous", "padded rows"]
        layouts = generator.choices(aligned if case % 2 else LAYOUTS, k=8)
        shape = *leading, 8 * width if case % 2 else width
        yield shape, generator.choice(DTYPES), itertools.cycle(layouts)


def assert_accurate(actual, exact, torchs):
    """`torchs` is torch's own result in the same dtype. Ours may be twice as far from `exact`."""
    assert (actual.shape, actual.dtype) == (torchs.shape, torchs.dtype)
    ours, theirs = ((each.detach().cpu().double() - exact).abs() for each in (actual, torchs))
    if exact.numel():
        # A few elements say little of torch, which may have been lucky with them.
        luck = exact.abs().max() * (torch.finfo(actual.dtype).eps / 2 + 2**-22) + 2**-24
        assert ours.max() <= 2 * theirs.max() + luck
        assert ours.norm() <= 2 * theirs.norm() + 2 * luck


def _results(function, inputs, grads):
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [*map(grads, outputs)])]


def check_both_ways(put, ours, reference, inputs, layouts=None):
    """Compares the outputs and every gradient, and the outputs again with no gradients wanted."""
    layouts = layouts or itertools.repeat("contiguous")
    noise = torch.randn(inputs[0].shape).to(inputs[0].dtype)
    exact = _results(reference, [x.double() for x in inputs], lambda y: noise.to(y.dtype))
    torchs = _results(reference, inputs, lambda y: noise.to(y.dtype))

    placed = [laid_out(put(each), next(layouts)) for each in inputs]
    actual = _results(ours, placed, lambda y: laid_out(put(noise.to(y.dtype)), next(layouts)))
    for triple in zip(actual, exact, torchs, strict=True):
        assert_accurate(*triple)
    direct = ours(*placed)
    for first, second in zip(
        direct if isinstance(direct, tuple) else [direct], actual, strict=False
    ):
        assert torch.equal(first, second)
    for before, after in zip(inputs, placed, strict=True):
        assert torch.equal(before, after.cpu())


def assert_launched(gpu, *kernels):
    """Only the mock keeps a log."""
    if hasattr(gpu, "_machine"):
        assert set(kernels) <= {launch.kernel for launch in gpu._machine.launches}
