"""A launch of the smallest kernel, which is quick to compile for every architecture."""

import torch

from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops import _tokens
from tests.mock_device.machine import Machine


@planned
def _gather(plan: Plan, tokens: TensorSpec, chosen: TensorSpec, positions: TensorSpec) -> None:
    _tokens.move(plan, tokens, chosen, positions, scatters=False)


def launch() -> None:
    """Has the first GPU pick the second of two tokens, and checks that it did."""
    tokens, chosen = torch.tensor([[[3.0], [5.0]]]), torch.zeros(1, 1, 1)
    _gather(tokens, chosen, torch.tensor([[1]]))
    assert chosen.item() == 5


def loaded(machine: Machine) -> set[tuple[int, str]]:
    return {(module.device, module.code.architecture) for module in machine.modules.values()}
