"""What the compilers made of the kernels, read from the wheel's own code objects."""

import io
import struct

import pytest
from elftools.elf.elffile import ELFFile

from opkiln import _code_objects
from tests.mock_device import code_object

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
MULTIPLYING = {
    "attention": {
        f"attention_{name}_{dtype}_{size}"
        for name in ("forward", "query_grads", "key_grads", "pair_grads")
        for dtype in DTYPES[1:]
        for size in (32, 64, 128)
    },
    "fp6": {f"fp6_linear_{dtype}" for dtype in DTYPES[1:]},
}
KERNELS = {
    "activation": over_rows(DTYPES, "activate", "gate", "activate_backward")
    | over_rows(DTYPES[1:], "gate_pairs", "biased_sum"),
    "attention": {f"attention_{name}" for name in ("arrange_mask", "arrange_pairs", "list_visits")}
    | MULTIPLYING["attention"],
    "decode": {f"decode_{dtype}" for dtype in DTYPES},
    "fp6": {f"fp6_decode_{dtype}" for dtype in DTYPES[1:]} | MULTIPLYING["fp6"],
    "norm": over_rows(DTYPES, "norm", "norm_of_sum", "rms_norm_backward", "layer_norm_backward"),
    "quantize": over_rows(
        DTYPES[1:], *(f"{way}code_{code}" for way in ("en", "de") for code in CODES)
    )
    | over_rows([], *(f"encode_{code}_feedback" for code in CODES[:2]), "add_int4", "add_int8")
    | over_rows([], "decode_uint4", "decode_uint8", "fake_quantize"),
    "column_sums": {"column_sums"},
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
# These call a function for some products, around which registers are saved.
SPILLING_ON_TILES = ("gfx10", "sm_70", "sm_75")


def image(family, architecture):
    return _code_objects.read(MANIFEST.families[family][architecture])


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
    if family in MULTIPLYING and architecture.startswith(SPILLING_ON_TILES):
        assert spilling <= MULTIPLYING[family]
    elif (family, architecture) == ("attention", "sm_100"):
        assert spilling <= {"attention_query_grads_float16_64"}
    else:
        assert spilling == (SPILLING_ON_VEGA & KERNELS[family] if architecture in VEGA else set())
    for kernel in code.kernels.values():
        assert kernel.wave_size == MANIFEST.architectures[architecture].wave_size
        assert kernel.argument_bytes <= 4096 - 256


@pytest.mark.parametrize("architecture", AMD)
def test_amd_code_is_version_5(architecture):
    elf_abi_version = image("adam", architecture)[8]
    assert elf_abi_version == 3


@pytest.mark.parametrize(
    "architecture", [name for name in MANIFEST.architectures if name not in AMD]
)
@pytest.mark.parametrize("family", MULTIPLYING)
def test_nvidia_code_uses_the_tensor_cores(architecture, family):
    """The toolchain has no disassembler, but an instruction's low 12 bits are its opcode."""
    hmma = 0x236 if architecture == "sm_70" else 0x23C
    elf = ELFFile(io.BytesIO(image(family, architecture)))
    for kernel in KERNELS[family]:
        code = elf.get_section_by_name(f".text.{kernel}").data()
        opcodes = {word & 0xFFF for (word,) in struct.iter_unpack("<H14x", code)}
        lacks_dtype = architecture in ("sm_70", "sm_75") and "bfloat16" in kernel
        assert (hmma in opcodes) == (kernel in MULTIPLYING[family] and not lacks_dtype), kernel
