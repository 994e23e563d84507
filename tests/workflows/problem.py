"""The model that every workflow trains, and its data.

Its gradients do not depend on its weights, and are exact in bf16 in any order of summation. So
whatever the dtype, the device and the number of ranks, only the optimizer's fp32 arithmetic
separates a run from its float64 reference, and one tight tolerance serves them all.
"""

from collections.abc import Iterable, Sequence

import torch

ROWS = 4
Weights = dict[str, torch.Tensor]

_INPUTS = 37
_OUTPUTS = (29, 6)
# Adam is blind to a constant scale, so it shows a wrong clip only if the steps differ in size.
_SCALES = (1, 4, 0.25, 2, 0.5, 1)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(_INPUTS, size) for size in _OUTPUTS)
        generator = torch.Generator().manual_seed(0)
        for param in self.parameters():  # A cast to 16 bits must not move the start.
            param.data.copy_(torch.randint(-128, 129, param.shape, generator=generator) / 128)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """Returns the loss. A row of the batch is an input, then a weight for each output."""
        inputs, *weights = batch.to(self.heads[0].weight).split([_INPUTS, *_OUTPUTS], dim=1)
        outputs = [head(inputs) * weight for head, weight in zip(self.heads, weights, strict=True)]
        return torch.cat(outputs, dim=1).float().sum()


def batches(rank: int = 0) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(1 + rank)
    drawn = torch.randint(-4, 5, (len(_SCALES), ROWS, _INPUTS + sum(_OUTPUTS)), generator=generator)
    steps = drawn / 4
    steps[:, :, _INPUTS:] *= torch.tensor(_SCALES).view(-1, 1, 1)
    return list(steps)


def train(model: Model, optimizer: torch.optim.Optimizer, data: Iterable[torch.Tensor]) -> None:
    for batch in data:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def weights(model: torch.nn.Module) -> Weights:
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def groups(model: torch.nn.Module) -> Sequence[dict[str, object]]:
    """The usual two groups: matrices, and biases without weight decay."""
    return [
        {"params": [param for param in model.parameters() if param.ndim > 1]},
        {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]


def assert_close(actual: Weights, expected: Weights) -> None:
    """A step moves a weight by about 1e-2, and its decay alone by about 1e-3."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6, check_dtype=False)


def assert_identical(actual: Weights, expected: Weights) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
