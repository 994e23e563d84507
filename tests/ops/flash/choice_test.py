"""Which main loop each kind of call takes on Hopper."""

import pytest
import torch

from opkiln.ops import _flash
from tests.mock_device.session import mock_gpus
from tests.support import flash

_OFFSETS = flash.integers(0, 60, 120)
_PLAIN = ["warpgroup_plain_forward", "warpgroup_fused_grads"]
_GENERAL = ["forward", "query_grads", "key_grads"]
_ON_WARPGROUPS = [f"warpgroup_{each}" for each in _GENERAL]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options", "expected"),
    [
        (65, 65, 64, {}, _PLAIN),
        (65, 65, 128, {"window": (9, 0)}, _PLAIN),
        (1024, 65, 64, {}, ["warpgroup_tall_forward", _PLAIN[1]]),
        (1024, 65, 64, {"window": (9, 0)}, _PLAIN),
        (65, 65, 64, {"deterministic": True}, [_PLAIN[0], *_ON_WARPGROUPS[1:]]),
        (65, 65, 128, {"softcap": 5.0}, _ON_WARPGROUPS),
        (65, 65, 96, {}, _ON_WARPGROUPS),
        (65, 65, 32, {"mask": torch.ones(65, 65).bool()}, _ON_WARPGROUPS),
        (65, 65, 32, {"softcap": 5.0}, _GENERAL),
        (65, 65, 16, {}, _GENERAL),
        (65, 65, 136, {}, _GENERAL),
        (64, 99, 64, {}, ["plain_forward", "fused_grads"]),
        (
            120,
            120,
            64,
            {"query_offsets": _OFFSETS, "key_offsets": _OFFSETS},
            ["plain_forward", "fused_grads"],
        ),
    ],
)
def test_the_passes(queries, keys, size, options, expected):
    inputs = [each.requires_grad_() for each in flash.random(torch.half, queries, keys, size)]
    with mock_gpus("sm_90") as machine:
        _flash.attention(*inputs, **options)[0].sum().backward()
    names = [each.kernel.removeprefix("attention_") for each in machine.launches]
    passes = [each.partition("_float16")[0] for each in names]
    assert [each for each in passes if each.endswith(("forward", "grads"))] == expected
