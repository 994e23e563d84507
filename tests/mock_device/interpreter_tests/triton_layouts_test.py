"""The interpreter's matrix instructions, executed on registers that are laid out as Triton says.

Triton's layouts were written by other people and are used on real cards, so they do not share our
mistakes. A product cannot show the order of the terms in its sums, so neither can this test.
"""

import re
from typing import NamedTuple

import numpy as np
import pytest
from triton.experimental.gluon.language import DotOperandLayout
from triton.experimental.gluon.language.amd import AMDMFMALayout, AMDWMMALayout

from opkiln import _code_objects
from tests.mock_device.interpreter import disassembly, snippets


class Instruction(NamedTuple):
    architecture: str
    mnemonic: str
    version: int  # Triton's number for that generation of MFMA or of WMMA.
    k_width: int  # How many elements of A, and of B, a lane holds.
    accumulators: str  # The register file of C and D: `v`, or CDNA's `a`.

    def __str__(self):
        return f"{self.architecture}-{self.mnemonic}-{self.accumulators}"


INSTRUCTIONS = [
    Instruction(architecture, mnemonic, version, k_width, accumulators)
    for architecture, mnemonic, version, k_width, register_files in [
        ("gfx908", "v_mfma_f32_16x16x16f16", 1, 4, "a"),
        ("gfx908", "v_mfma_f32_16x16x8bf16", 1, 2, "a"),
        ("gfx90a", "v_mfma_f32_16x16x16f16", 2, 4, "av"),
        ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", 2, 4, "av"),
        ("gfx942", "v_mfma_f32_16x16x16_f16", 3, 4, "av"),
        ("gfx942", "v_mfma_f32_16x16x16_bf16", 3, 4, "av"),
        ("gfx950", "v_mfma_f32_16x16x16_f16", 4, 4, "av"),
        ("gfx950", "v_mfma_f32_16x16x16_bf16", 4, 4, "av"),
        ("gfx950", "v_mfma_f32_16x16x32_f16", 4, 8, "av"),
        ("gfx950", "v_mfma_f32_16x16x32_bf16", 4, 8, "av"),
        ("gfx1100", "v_wmma_f32_16x16x16_f16", 1, 16, "v"),
        ("gfx1100", "v_wmma_f32_16x16x16_bf16", 1, 16, "v"),
        ("gfx1201", "v_wmma_f32_16x16x16_f16", 2, 8, "v"),
        ("gfx1201", "v_wmma_f32_16x16x16_bf16", 2, 8, "v"),
    ]
    for accumulators in register_files
]
every_instruction = pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=str)


def sizes(instruction):
    return [int(size) for size in re.search(r"(\d+)x(\d+)x(\d+)", instruction.mnemonic).groups()]


def coordinates(layout, shape):
    """Returns the row and column of each element of each lane, as [2, elements, lanes]."""
    _, *lines = layout.format_hardware_view(shape).strip().splitlines()  # The first names the wave.
    cells = [re.findall(r"\( *(\d+), *(\d+)\)", line) for line in lines]
    return np.array(cells).astype(int).transpose(2, 0, 1)


def tritons_layouts(instruction):
    m, n, k = sizes(instruction)
    shared = {"version": instruction.version, "instr_shape": [m, n, k], "transposed": False}
    if "mfma" in instruction.mnemonic:
        result = AMDMFMALayout(warps_per_cta=[1, 1], **shared)
    else:
        result = AMDWMMALayout(warp_bases=[], **shared)
    return {
        "A": coordinates(DotOperandLayout(0, result, instruction.k_width), [m, k]),
        "B": coordinates(DotOperandLayout(1, result, instruction.k_width), [k, n]),
        "C": coordinates(result, [m, n]),
        "D": coordinates(result, [m, n]),
    }


def packed(elements, mnemonic):
    """Returns registers with two 16-bit elements each, the earlier one in the low half."""
    if "bf16" in mnemonic:
        bits = elements.view(np.uint32) >> 16
    else:
        bits = elements.astype(np.float16).view(np.uint16).astype(np.uint32)
    return bits[0::2] | bits[1::2] << 16


def span(file, first, count):
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def execute(instruction, a, b, c):
    """Takes the registers of A, B and C, and returns those of D."""
    registers = np.concatenate([np.zeros_like(c), c, a, b])
    count, file = len(c), instruction.accumulators
    operands = [
        span(file, 0, count),
        span("v", 2 * count, len(a)),
        span("v", 2 * count + len(a), len(b)),
        span(file, count, count),
    ]
    lines = [f"{instruction.mnemonic} {', '.join(operands)}"]
    if file == "a":
        lines[:0] = [f"v_accvgpr_write_b32 a{at}, v{at}" for at in range(count, 2 * count)]
        lines += [f"v_accvgpr_read_b32 v{at}, a{at}" for at in range(count)]
    return snippets.run(instruction.architecture, "\n".join(lines), registers)[:count]


def product_and_reference(instruction, layouts):
    m, n, k = sizes(instruction)
    # bfloat16 holds these integers exactly, and float32 holds any sum of their products.
    draw = np.random.default_rng(0).integers
    a, b, c = (draw(-128, 129, shape).astype(np.float32) for shape in [(m, k), (k, n), (m, n)])
    registers = execute(
        instruction,
        packed(a[tuple(layouts["A"])], instruction.mnemonic),
        packed(b[tuple(layouts["B"])], instruction.mnemonic),
        c[tuple(layouts["C"])].view(np.uint32),
    )
    d = np.full((m, n), np.nan)
    d[tuple(layouts["D"])] = registers.view(np.float32)
    return d, a.astype(np.float64) @ b + c


def test_the_table_has_the_matrix_instructions_of_the_wheel():
    used = {
        (architecture, each.mnemonic)
        for built in _code_objects.manifest().families.values()
        for architecture, code in built.items()
        for function in disassembly.functions(_code_objects.read(code)).values()
        for each in function
        if re.match("v_s?(mfma|wmma)", each.mnemonic)
    }
    assert used == {(each.architecture, each.mnemonic) for each in INSTRUCTIONS}


@every_instruction
def test_tritons_layouts_give_the_product(instruction):
    np.testing.assert_array_equal(*product_and_reference(instruction, tritons_layouts(instruction)))


@every_instruction
@pytest.mark.parametrize("operand", "ABCD")
@pytest.mark.parametrize("axis", [1, 2], ids=["elements", "lanes"])
def test_a_layout_with_neighbours_swapped_does_not(instruction, operand, axis):
    layouts = tritons_layouts(instruction)
    neighbours = np.arange(layouts[operand].shape[axis]) ^ 1
    layouts[operand] = layouts[operand].take(neighbours, axis)
    product, reference = product_and_reference(instruction, layouts)
    assert np.isfinite(product).all()
    assert (product != reference).mean() > 0.9
