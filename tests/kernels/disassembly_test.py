"""The instructions in AMD's code objects."""

import collections
import functools
import re

import pytest

from opkiln import _code_objects
from tests.kernels import barriers, spills
from tests.mock_device.interpreter import disassembly, program, snippets

FAMILIES = _code_objects.manifest().families
AMD = [name for name in FAMILIES["adam"] if name.startswith("gfx")]
DTYPES = ["float32", "float16", "bfloat16"]
MATRIX_INSTRUCTIONS = {
    "gfx908": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x8bf16"),
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k"),
    **dict.fromkeys(["gfx942", "gfx950"], ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16")),
    **{
        name: ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16")
        for name in AMD
        if name.startswith(("gfx11", "gfx12"))
    },
}
ADDS_ZERO = re.compile(r"v_(fma|mad)_mix(lo|hi)_f16 (\S+, ){3}0( |$)")
# How many operands each reads, and how many it writes.
ACCESSES = {
    "adagrad": (3, 2),
    "adam": (4, 3),
    "amsgrad": (5, 4),
    "lion": (3, 2),
    "lamb_moments": (4, 2),
    "lamb_apply": (3, 1),
    "grad_squares": (1, 0),
    "softmax": (1, 1),
    "softmax_backward": (2, 1),
    "gate": (2, 1),
}


@functools.cache
def functions(family, architecture):
    """Returns the kernels, and the functions that they call. The interpreter must know them all."""
    image = _code_objects.read(FAMILIES[family][architecture])
    listings = disassembly.listings(image)
    assert program.Code(image, "".join(listings.values())).undecoded == {}
    everything = {name: disassembly.instructions(text) for name, text in listings.items()}
    callees = {name: body for name, body in everything.items() if name.startswith("_Z")}
    return {name: body for name, body in everything.items() if name not in callees}, callees


def instructions_by_kernel(family, architecture):
    kernels, _ = functions(family, architecture)
    return {
        name: collections.Counter(each.mnemonic for each in body) for name, body in kernels.items()
    }


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_path_takes_an_unfinished_access_to_a_barrier(architecture, family):
    kernels, callees = functions(family, architecture)
    counters = [barriers.LDS] + [barriers.GLOBAL_STORES] * architecture.startswith("gfx1")
    found = [
        (name, hex(address), counter.hazard.pattern)
        for name, body in kernels.items()
        if any("barrier" in each.text for each in body)
        for counter in counters
        for address in barriers.unguarded(body, callees, counter)
    ]
    assert found == []


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_float16_product_has_zero_added_to_it(architecture, family):
    """That would turn -0 into +0."""
    kernels, callees = functions(family, architecture)
    for name, body in (kernels | callees).items():
        assert not [each.text for each in body if ADDS_ZERO.match(each.text)], name


@pytest.mark.parametrize("architecture", ["gfx906", "gfx1100", "gfx1201"])
def test_such_a_product_would_be_found(architecture):
    image = snippets.assemble(architecture, "v_fma_mixlo_f16 v0, v1, v2, 0 op_sel_hi:[0,1,0]")
    assert ADDS_ZERO.match(disassembly.functions(image)[snippets.KERNEL][0].text)


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", FAMILIES)
def test_only_known_kernels_touch_scratch_memory(architecture, family):
    """Before gfx942 and gfx11, a spill is a buffer instruction. Our kernels have no other."""
    kernels = instructions_by_kernel(family, architecture)
    spilling = {
        kernel
        for kernel, counts in kernels.items()
        if any(name.startswith(("scratch_", "buffer_load", "buffer_store")) for name in counts)
    }
    spills.check(family, architecture, kernels, spilling)


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", FAMILIES)
def test_amd_code_moves_128_bits_at_a_time(architecture, family):
    kernels = instructions_by_kernel(family, architecture)
    assert kernels
    for kernel, counts in kernels.items():
        assert not [name for name in counts if name.startswith(("scratch_", "flat_"))], kernel
        # These are only for halves of registers, which toolchains/rocm/rules.bzl turns off.
        assert not [name for name in counts if name.startswith(("v_mov_b16", "v_cndmask_b16"))]
        rule, _, dtype = kernel.rpartition("_")
        if rule not in ACCESSES or dtype not in DTYPES:
            continue
        loads, stores = (
            counts[f"global_{verb}_dwordx4"] + counts[f"global_{verb}_b128"]
            for verb in ("load", "store")
        )
        reads, writes = ACCESSES[rule]
        packets = loads // reads
        assert packets > 0, kernel
        assert (loads, stores) == (packets * reads, packets * writes), kernel


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", spills.TILE_FAMILIES)
def test_amd_code_uses_the_matrix_instructions_that_there_are(architecture, family):
    kernels = instructions_by_kernel(family, architecture)
    for kernel in spills.multiplying(family, kernels):
        used = [name for name in kernels[kernel] if "mma_" in name or "mfma_" in name]
        if architecture == "gfx950":  # A GEMM whose depth allows it has K = 32.
            used = [*{name.replace("x32_", "x16_") for name in used}]
        is_bfloat16, expected = "bfloat16" in kernel, MATRIX_INSTRUCTIONS.get(architecture, ())
        assert used == list(expected[is_bfloat16 : is_bfloat16 + 1]), kernel


def test_the_build_has_disassembled_the_code_already():
    assert disassembly.is_archived(_code_objects.read(FAMILIES["adam"]["gfx942"]))
