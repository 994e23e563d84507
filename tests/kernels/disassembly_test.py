"""The instructions in AMD's code. It takes a minute, so it does not depend on opkiln's Python."""

import collections
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

FILES = {
    (path.stem, path.parent.name): path
    for path in map(Path, os.environ["OPKILN_KERNEL_FILES"].split())
    if path.suffix == ".hsaco"
}
FAMILIES, AMD = (sorted(set(names)) for names in zip(*FILES, strict=True))
DTYPES = ["float32", "float16", "bfloat16"]
MULTIPLYING = {"attention": r"attention_(forward|\w+_grads)_", "fp6": "fp6_linear_"}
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
def instructions_by_kernel(family, architecture):
    command = [os.environ["OBJDUMP"], "--disassemble", FILES[family, architecture]]
    _, *pieces = re.split(r"\n\w+ <(\w+)>:", subprocess.check_output(command, text=True))
    return {
        kernel: collections.Counter(re.findall(r"\n\t(\w+)", body))
        for kernel, body in zip(pieces[::2], pieces[1::2], strict=True)
        if not kernel.startswith("_Z")  # A function that kernels call.
    }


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
@pytest.mark.parametrize("family", MULTIPLYING)
def test_amd_code_uses_the_matrix_instructions_that_there_are(architecture, family):
    kernels = instructions_by_kernel(family, architecture)
    multiplying = [kernel for kernel in kernels if re.match(MULTIPLYING[family], kernel)]
    assert multiplying
    for kernel in multiplying:
        used = [name for name in kernels[kernel] if "mma_" in name or "mfma_" in name]
        is_bfloat16, expected = "bfloat16" in kernel, MATRIX_INSTRUCTIONS.get(architecture, ())
        assert used == list(expected[is_bfloat16 : is_bfloat16 + 1]), kernel
