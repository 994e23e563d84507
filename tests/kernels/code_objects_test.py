"""What the compilers made of the kernels, read from the wheel's own code objects."""

import collections
import re
import subprocess

import pytest

from opkiln import _code_objects
from tests.mock_device import code_object
from tests.support import processes

MANIFEST = _code_objects.manifest()
AMD = [name for name, row in MANIFEST.architectures.items() if row.vendor == "rocm"]
DTYPES = ["float32", "float16", "bfloat16"]
WITH_BFLOAT16 = ["bfloat16", "float32_state_bfloat16", "bfloat16_state_float32"]
FORMATS = ["float32", "float16", "float16_state_float32", *WITH_BFLOAT16]
FORMATS += [f"{name}_stochastic" for name in WITH_BFLOAT16]


def in_every_format(*rules):
    return {f"{rule}_{name}" for rule in rules for name in FORMATS}


def over_rows(dtypes, *names):
    return {f"{name}_{form}" for name in names for form in ["streamed", *dtypes]}


CODES = ["int4", "int8", "fp4", "fp6", "fp8", "fp12"]
KERNELS = {
    "activation": over_rows(DTYPES, "activate", "gate", "activate_backward")
    | over_rows(DTYPES[1:], "gate_pairs", "biased_sum"),
    "norm": over_rows(DTYPES, "norm", "norm_of_sum", "rms_norm_backward", "layer_norm_backward"),
    "quantize": over_rows(
        DTYPES[1:], *(f"{way}code_{code}" for way in ("en", "de") for code in CODES)
    )
    | over_rows([], *(f"encode_{code}_feedback" for code in CODES[:2]), "add_int4", "add_int8")
    | over_rows([], "decode_uint4", "decode_uint8", "fake_quantize"),
    "rows": {"column_sums"},
    "softmax": over_rows(DTYPES, "softmax", "softmax_backward"),
    "tokens": over_rows([], "move_tokens"),
    "adagrad": in_every_format("adagrad"),
    "adam": in_every_format("adam", "amsgrad"),
    "lamb": in_every_format("lamb_moments", "lamb_apply")
    | {f"lamb_moments_float32_grad_{dtype}" for dtype in DTYPES[1:]}
    | {f"lamb_apply_float32_copy_{dtype}" for dtype in DTYPES[1:]},
    "lion": in_every_format("lion"),
    "multi_tensor": {"advance_step_counts", "add_partials"}
    | {f"grad_squares_{dtype}" for dtype in DTYPES},
}
# These give each of 512 threads 128 registers. Later chips have at least twice as many.
VEGA = ["gfx900", "gfx906", "gfx90c"]
SPILLING_ON_VEGA = {"column_sums"} | {
    f"{kind}_norm_backward_{dtype}" for kind in ("rms", "layer") for dtype in DTYPES[1:]
}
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


def image(family, architecture):
    return _code_objects.read(MANIFEST.families[family][architecture])


def instructions_by_kernel(family, architecture, tmp_path):
    path = tmp_path / "code.hsaco"
    path.write_bytes(image(family, architecture))
    objdump = processes.runfile("*llvm/bin/llvm-objdump")
    text = subprocess.check_output([objdump, "--disassemble", path], text=True)
    _, *pieces = re.split(r"^\w+ <(\w+)>:$", text, flags=re.MULTILINE)
    return {
        kernel: collections.Counter(re.findall(r"^\t(\w+)", body, re.MULTILINE))
        for kernel, body in zip(pieces[::2], pieces[1::2], strict=True)
    }


def test_the_table():
    assert len(AMD) == 27
    nvidia = [name for name in MANIFEST.architectures if name not in AMD]
    assert nvidia == [f"sm_{number}" for number in (70, 75, 80, 86, 89, 90, 100, 120)]
    assert MANIFEST.families.keys() == KERNELS.keys()


@pytest.mark.parametrize("architecture", MANIFEST.architectures)
@pytest.mark.parametrize("family", KERNELS)
def test_every_kernel_is_there_and_only_known_ones_spill(family, architecture):
    code = code_object.parse(image(family, architecture))
    assert code.architecture == architecture  # With no xnack or sramecc setting, too.
    assert code.kernels.keys() == KERNELS[family]
    spilling = {
        name for name, each in code.kernels.items() if each.scratch_bytes or each.spilled_registers
    }
    assert spilling == (SPILLING_ON_VEGA & KERNELS[family] if architecture in VEGA else set())
    for kernel in code.kernels.values():
        assert kernel.wave_size == MANIFEST.architectures[architecture].wave_size
        assert kernel.argument_bytes <= 4096 - 256


@pytest.mark.parametrize("architecture", AMD)
def test_amd_code_is_version_5(architecture):
    elf_abi_version = image("adam", architecture)[8]
    assert elf_abi_version == 3


@pytest.mark.parametrize("architecture", AMD)
@pytest.mark.parametrize("family", KERNELS)
def test_amd_code_moves_128_bits_at_a_time(architecture, family, tmp_path):
    kernels = instructions_by_kernel(family, architecture, tmp_path)
    assert kernels.keys() == KERNELS[family]
    for kernel, counts in kernels.items():
        assert not [name for name in counts if name.startswith(("scratch_", "flat_"))], kernel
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
