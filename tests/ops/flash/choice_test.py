"""Which main loop each kind of call takes on Hopper, and what its own needs of its launch."""

import io

import pytest
import torch
from elftools.elf.elffile import ELFFile

from opkiln import _code_objects, _native
from opkiln.ops import _flash
from tests.mock_device import code_object
from tests.mock_device.session import mock_gpus
from tests.support import flash

_EIATTR_REGCOUNT = 0x2F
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


def test_warpgroups_start_with_the_registers_that_they_share_out():
    """With any fewer, a consumer would wait for ever for those that the producer gives up."""
    elf = ELFFile(io.BytesIO(_code_objects.read(_code_objects.select("attention", "sm_90"))))
    symbols, info = (elf.get_section_by_name(each) for each in (".symtab", ".nv.info"))
    registers = {
        symbols.get_symbol(values[0]).name: values[1]
        for attribute, values in code_object._nvidia_attributes(info.data())
        if attribute == _EIATTR_REGCOUNT
    }
    names = [name for name in registers if "_warpgroup_" in name]
    assert names
    for name in names:
        _, facts = _native.kernel_facts(name, "sm_90")
        threads = facts["threads"] * facts["resident_blocks"]
        assert registers[name] == 65536 // threads // 8 * 8, name
