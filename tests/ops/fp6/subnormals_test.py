"""gfx90a's matrix cores take subnormals for zero. Its FP6 errors may be twice gfx942's."""

import pytest
import torch

from opkiln.nn import FP6Linear
from tests.mock_device.session import mock_gpus
from tests.support import fp6


def output_on(architecture, linear, input):
    with mock_gpus(architecture, machine_code=True) as machine:
        output = FP6Linear.from_linear(linear)(input)
    assert any(each.kernel.startswith("fp6_linear") for each in machine.launches)
    return output


@pytest.mark.parametrize(
    "sizes", [[1e-5], [1e-3], [1e-4, 300, 1e-3, 1, 20] * 4], ids=["tiny", "small", "mixed"]
)
def test_each_token_keeps_its_accuracy(sizes):
    torch.manual_seed(0)
    linear = fp6.exact_linear(600, 70, bias=False)
    input = (torch.tensor(sizes)[:, None] * torch.randn(len(sizes), 600)).half()
    exact = input.double() @ linear.weight.double().t()
    ours, theirs = (
        (output_on(each, linear, input) - exact).norm(dim=1) / exact.norm(dim=1)
        for each in ("gfx90a", "gfx942")
    )
    print(f"At most {ours.max():.3%} on gfx90a, and {theirs.max():.3%} on gfx942")
    assert (ours <= 2 * theirs).all()


@pytest.mark.parametrize("value", [2**-24, 2**-14 - 2**-24, 63.97, 64, 2000])
def test_every_code_times_one_input_is_rounded_once(value):
    """The codes that are subnormal in FP6 must reach the matrix cores as normal numbers."""
    linear = fp6.exact_linear(65, 64, bias=False)
    linear.weight[:, :64] = fp6.VALUES[(torch.arange(64)[:, None] + torch.arange(64)) % 64]
    linear.weight[:, 64] = 28
    input = (value * torch.eye(64, 65)).half()
    assert torch.equal(
        output_on("gfx90a", linear, input), (input.float() @ linear.weight.t()).half()
    )


def test_a_large_input_costs_only_its_own_panel_of_its_own_token():
    """Each wave takes four panels, so it has sums from before the large one and from after it."""
    torch.manual_seed(0)
    linear = fp6.exact_linear(2048, 64, bias=False)
    input = (torch.randint(-8, 9, (3, 2048)) * 2.0**-20).half()
    input[1, 1024:1088], linear.weight[:, 1024] = 0, 0
    input[1, 1024] = 1000
    expected = (input.double() @ linear.weight.double().t()).half()
    assert torch.equal(output_on("gfx90a", linear, input), expected)
