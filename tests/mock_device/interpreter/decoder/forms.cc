#include "tests/mock_device/interpreter/decoder/forms.h"

#include <map>

#include "tests/mock_device/interpreter/decoder/alu.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

enum class Variant { kPlain, kInPlace, kWithTable, kToExec };

// Each has its first bit and its width.
const std::map<std::string_view, std::pair<uint32_t, uint32_t>> kSdwaSelections = {
    {"BYTE_0", {0, 8}},  {"BYTE_1", {8, 8}},   {"BYTE_2", {16, 8}}, {"BYTE_3", {24, 8}},
    {"WORD_0", {0, 16}}, {"WORD_1", {16, 16}}, {"DWORD", {0, 32}},
};

// An operand of another size would have the formula reach past its registers.
Operand sized_operand(Syntax& syntax, Type type) {
  const Operand operand = syntax.operand(type);
  const uint32_t count = operand.registers.count;
  if (type.kind != Type::kFlag && count != 0 && count != (type.bits + 31u) / 32) {
    fail("an operand of ", u32{type.bits}, " bits has ", count, " registers");
  }
  return operand;
}

bool take_sdwa(Syntax& syntax, const std::string& name, Operand& operand) {
  const auto value = syntax.modifier(name);
  if (!value) return false;
  const auto found = kSdwaSelections.find(*value);
  if (found == kSdwaSelections.end()) fail("unknown modifier `", name, ":", *value, "`");
  operand.select(found->second.first, found->second.second);
  return true;
}

void take_parts_of_registers(Syntax& syntax, Alu& alu, uint32_t written_sources) {
  if (alu.formula.result.bits == 16) {
    alu.result.width = 16;
    // gfx9 zeroes the upper half, but for its newer instructions of three sources.
    const bool has_op_sel =
        written_sources == 3 && syntax.mnemonic().find("legacy") == std::string::npos;
    alu.result.preserves = syntax.target.generation > 9 || has_op_sel;
  }
  take_sdwa(syntax, "src0_sel", alu.sources[0]);
  take_sdwa(syntax, "src1_sel", alu.sources[1]);
  if (take_sdwa(syntax, "dst_sel", alu.result)) {
    const auto rest = syntax.modifier("dst_unused").value_or("");
    alu.result.preserves = rest == "UNUSED_PRESERVE";
    if (!alu.result.preserves && rest != "UNUSED_PAD") {
      fail("unknown modifier `dst_unused:", rest, "`");
    }
  }
  const uint32_t upper_halves = syntax.bits("op_sel");
  for (uint32_t i = 0; i <= written_sources; ++i) {
    if (upper_halves >> i & 1) (i < written_sources ? alu.sources[i] : alu.result).select(16, 16);
  }
}

Alu decode_valu(Syntax& syntax, const Formula& formula, Variant variant) {
  Alu alu = {formula};
  if (formula.result.kind != Type::kFlag) alu.result = sized_operand(syntax, formula.result);
  if (formula.has_flag) {
    alu.flag = variant == Variant::kToExec ? syntax.implicit_mask(kExec) : syntax.operand();
  }
  const bool is_last_implied = variant == Variant::kInPlace || variant == Variant::kWithTable;
  const uint32_t written = formula.source_count - is_last_implied;
  for (uint32_t i = 0; i < written; ++i) {
    const bool is_vcc = formula.sources[i].kind == Type::kFlag && !syntax.has_operand();
    alu.sources[i] =
        is_vcc ? syntax.implicit_mask(kVcc) : sized_operand(syntax, formula.sources[i]);
  }
  take_parts_of_registers(syntax, alu, written);
  if (variant == Variant::kInPlace) alu.sources[written] = alu.result;
  if (variant == Variant::kWithTable) alu.sources[written].constant = syntax.number("bitop3");
  alu.clamps = formula.result.kind == Type::kFloat && syntax.modifier("clamp");
  return alu;
}

Definition valu_of(Class kind, Formula formula, Variant variant) {
  return {kind, [=](Syntax& syntax) { return decode_valu(syntax, formula, variant); }};
}

// A packed operand is two halves of a register, or two registers.
Operand half_of(Operand whole, bool is_upper) {
  if (whole.type.bits == 16) {
    whole.select(16 * is_upper, 16);
    whole.preserves = true;
  } else if (whole.registers.count > 0) {
    whole.registers = {whole.registers.first + is_upper, 1};
  } else if (is_upper) {
    whole.constant >>= 32;
  }
  return whole;
}

Alu decode_salu(Syntax& syntax, const Formula& formula, Variant variant) {
  const Operand scc = {.type = {Type::kFlag, 1}, .registers = {kScc, 1}};
  Alu alu = {.formula = formula, .is_scalar = true, .flag = scc};
  if (formula.result.kind != Type::kFlag) alu.result = sized_operand(syntax, formula.result);
  for (uint32_t i = 0; i < formula.source_count; ++i) {
    const Type type = formula.sources[i];
    const bool is_result = variant == Variant::kInPlace && i + 1 == formula.source_count;
    alu.sources[i] = is_result                  ? alu.result
                     : type.kind == Type::kFlag ? scc
                                                : sized_operand(syntax, type);
  }
  return alu;
}

Definition salu_of(Class kind, Formula formula, Variant variant) {
  return {kind, [=](Syntax& syntax) { return decode_salu(syntax, formula, variant); }};
}

}  // namespace

Definition valu(Formula formula) { return valu_of(kValu, formula, Variant::kPlain); }
Definition valu_in_place(Formula formula) { return valu_of(kValu, formula, Variant::kInPlace); }
Definition valu_with_table(Formula formula) { return valu_of(kValu, formula, Variant::kWithTable); }
Definition valu_to_exec(Formula formula) { return valu_of(kValu, formula, Variant::kToExec); }
Definition salu(Formula formula) { return salu_of(kSalu, formula, Variant::kPlain); }
Definition salu_in_place(Formula formula) { return salu_of(kSalu, formula, Variant::kInPlace); }

Definition transcendental(Formula formula) {
  return valu_of(kTranscendental, formula, Variant::kPlain);
}

Definition scalar_transcendental(Formula formula) {
  return salu_of(kTranscendental, formula, Variant::kPlain);
}

Definition packed(Formula formula) {
  return {kValu, [=](Syntax& syntax) {
            Alu whole = {.formula = formula, .result = syntax.operand(formula.result)};
            for (uint32_t i = 0; i < formula.source_count; ++i) {
              whole.sources[i] = syntax.operand(formula.sources[i]);
            }
            whole.clamps = formula.result.kind == Type::kFloat && syntax.modifier("clamp");
            const auto half = [&](bool is_upper, uint32_t upper_sources, uint32_t negated) {
              Alu alu = whole;
              alu.result = half_of(whole.result, is_upper);
              for (uint32_t i = 0; i < formula.source_count; ++i) {
                alu.sources[i] = half_of(whole.sources[i], upper_sources >> i & 1);
                alu.sources[i].negated = negated >> i & 1;
              }
              return alu;
            };
            return AluPair{half(false, syntax.bits("op_sel"), syntax.bits("neg_lo")),
                           half(true, syntax.bits("op_sel_hi", ~0u), syntax.bits("neg_hi"))};
          }};
}

// Unlike other packed instructions, this takes one source for each half of the result.
Definition packed_move() {
  return {kValu, [](Syntax& syntax) {
            const Operand result = syntax.operand(),
                          sources[] = {syntax.operand(), syntax.operand()};
            const uint32_t upper_sources = syntax.bits("op_sel");
            const auto half = [&](uint32_t i) {
              return Alu{.formula = [](u32 a) { return a; },
                         .sources = {half_of(sources[i], upper_sources >> i & 1)},
                         .result = half_of(result, i)};
            };
            return AluPair{half(0), half(1)};
          }};
}

Definition dot_of_pairs(Formula formula, bool is_in_place) {
  return {kValu, [=](Syntax& syntax) {
            Alu alu = {
                .formula = formula, .result = syntax.operand(formula.result), .is_product = true};
            const uint32_t upper_halves = syntax.bits("op_sel_hi", ~0u);
            for (const uint32_t i : {0, 1}) {
              // An inline constant is an fp16 in the low half.
              Operand& pair = alu.sources[i] = syntax.operand({Type::kFloat, 16});
              pair.type = kB32;
              const bool repeats_low_half = !(upper_halves >> i & 1);
              if (pair.negated || pair.absolute || (repeats_low_half && pair.registers.count > 0)) {
                fail("modifiers of a pair in a register are not implemented");
              }
              if (repeats_low_half) pair.constant = (pair.constant & 0xffff) * 0x10001;
            }
            alu.sources[2] = is_in_place ? alu.result : syntax.operand(formula.result);
            return alu;
          }};
}

Definition mixed(Formula formula, uint32_t result_bit) {
  return {kValu, [=](Syntax& syntax) {
            const uint32_t in_fp16 = syntax.bits("op_sel_hi"), upper_halves = syntax.bits("op_sel");
            Alu alu = {.formula = formula, .result = syntax.operand(formula.result)};
            alu.result.select(result_bit, formula.result.bits);
            alu.result.preserves = true;
            for (uint32_t i = 0; i < formula.source_count; ++i) {
              const bool widens = in_fp16 >> i & 1;
              Operand& source = alu.sources[i];
              source = syntax.operand({Type::kFloat, uint8_t(widens ? 16 : 32)});
              if (!widens) continue;
              source.select(16 * (upper_halves >> i & 1), 16);
              source.widens = true;
              source.type = formula.sources[i];
            }
            alu.clamps = syntax.modifier("clamp").has_value();
            return alu;
          }};
}

Definition indexed(Indexed operand, Definition plain) {
  return {plain.kind, [=](Syntax& syntax) {
            const Alu alu = *plain.decode(syntax).target<Alu>();
            return [=](Wave& wave) { alu.run_indexed(wave, operand, wave.scalars[kM0]); };
          }};
}

Definition save_exec(Formula formula) {
  return {kSalu, [=](Syntax& syntax) {
            const Operand saved = syntax.operand(formula.result);
            const Operand exec = syntax.implicit({kExec, saved.registers.count}, formula.result);
            const Alu update = {.formula = formula,
                                .is_scalar = true,
                                .sources = {syntax.operand(formula.result), exec},
                                .result = exec,
                                .flag = {.registers = {kScc, 1}}};
            return [=](Wave& wave) {
              const uint64_t old = exec.uniform(wave);
              update(wave);
              wave.set_scalar(saved.registers, old);
            };
          }};
}

}  // namespace opkiln::interpreter
