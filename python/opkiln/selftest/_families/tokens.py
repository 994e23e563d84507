"""The ops that only move bytes."""

import torch

from opkiln.deepspeed._ops.random_ltd import token_gather, token_scatter_
from opkiln.deepspeed._ops.utils import cast_to_byte_tensor
from opkiln.selftest._check import Check, Checks


def tokens(device: torch.device) -> Checks:
    for channels in (64, 7):
        values, kept = torch.randn(1, 10, channels).half(), torch.tensor([[1, 4, 9]]).int()
        whole, positions = (each.to(device, copy=True) for each in (values, kept))
        actual = token_gather(whole, positions, True)
        yield Check(f"gather of {channels} channels", actual, values[:, kept[0]].double())


def random_ltd(device: torch.device) -> Checks:
    values, part, kept = torch.randn(10, 1, 24), torch.randn(2, 1, 24), torch.tensor([[3, 8]]).int()
    whole, chosen, positions = (each.to(device, copy=True) for each in (values, part, kept))
    token_scatter_(whole, chosen, positions, False)
    values[kept[0]] = part
    yield Check("random_ltd", whole, values.double())


def utils(device: torch.device) -> Checks:
    actual = cast_to_byte_tensor(torch.tensor([0x0201, 0x0403], dtype=torch.int16))
    yield Check("utils", actual.float(), torch.arange(1.0, 5.0).double())
