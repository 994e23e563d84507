// The forms of arithmetic instructions: where a formula's operands are in the assembly, and which
// modifiers they take.
#pragma once

#include "tests/mock_device/interpreter/decoder/formula.h"
#include "tests/mock_device/interpreter/decoder/table.h"

namespace opkiln::interpreter {

// `result, [carry out,] sources...`, with SDWA, op_sel and clamp. A mask that is left out is VCC.
Definition valu(Formula formula);
Definition transcendental(Formula formula);
Definition valu_in_place(Formula formula);    // The last source is the result's old value.
Definition valu_with_table(Formula formula);  // The last source is the modifier `bitop3`.
Definition valu_to_exec(Formula formula);     // A comparison whose mask is EXEC.

// The formula is applied to the low halves of the operands, and to the high ones.
Definition packed(Formula formula);
Definition packed_move();

// `result, pair, pair, sum`, where a pair is two fp16 in one word. In place, the sum is the result.
Definition dot_of_pairs(Formula formula, bool is_in_place);

// Each source of an fp32 formula is fp32, or one half of a register in fp16. An fp16 result goes to
// the half that starts at `result_bit`.
Definition mixed(Formula formula, uint32_t result_bit = 0);

// `result, sources...`. A `bool` source is SCC, and so is a flag in the result.
Definition salu(Formula formula);
Definition salu_in_place(Formula formula);

// Adds M0 to the register number of one operand of a `valu` or a `salu`.
Definition indexed(Indexed operand, Definition plain);

// The result is the old EXEC. The new one is a formula of the source and the old one.
Definition save_exec(Formula formula);

// A transcendental instruction on SGPRs, which sets no SCC.
Definition scalar_transcendental(Formula formula);

}  // namespace opkiln::interpreter
