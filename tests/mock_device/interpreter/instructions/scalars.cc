// The scalar ALU's integer and bitwise instructions. The flag of a result is SCC.
#include "tests/mock_device/interpreter/instructions/bits.h"
#include "tests/mock_device/interpreter/instructions/comparisons.h"

namespace opkiln::interpreter {
namespace {

template <typename T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}

Flagged<i32> overflowing(i64 exact) { return {i32(exact), exact != i32(exact)}; }

// SCC is set if the sum needs more than 32 bits, also where the shift alone does.
template <u32 kShift>
Definition shift_and_add() {
  return salu([](u32 a, u32 b) {
    const u64 sum = (u64{a} << kShift) + b;
    return Flagged{u32(sum), sum >> 32 != 0};
  });
}

// clang-format off
template <typename T>
void add_bitwise(Table& table) {
  constexpr u32 kBits = 8 * sizeof(T);
  const std::string bits = std::to_string(kBits);
  const auto add_logic = [&](const char* operations, Formula formula) {
    table.add(operations, {{"s_*_b" + bits, salu(formula)}, {"s_*_saveexec_b" + bits, save_exec(formula)}});
  };
  add_logic("and",            [](T a, T b) { return nonzero(a & b); });
  add_logic("or",             [](T a, T b) { return nonzero(a | b); });
  add_logic("xor",            [](T a, T b) { return nonzero(a ^ b); });
  add_logic("nand",           [](T a, T b) { return nonzero(~(a & b)); });
  add_logic("nor",            [](T a, T b) { return nonzero(~(a | b)); });
  add_logic("xnor",           [](T a, T b) { return nonzero(~(a ^ b)); });
  add_logic("andn2 and_not1", [](T a, T b) { return nonzero(a & ~b); });
  add_logic("orn2 or_not1",   [](T a, T b) { return nonzero(a | ~b); });
  table.add("andn1 and_not0", {{"s_*_saveexec_b" + bits, save_exec([](T a, T b) { return nonzero(~a & b); })}});
  table.add("orn1 or_not0",   {{"s_*_saveexec_b" + bits, save_exec([](T a, T b) { return nonzero(~a | b); })}});
  table.add(bits, {
      {"s_cmov_b*",                   salu_in_place([](T a, bool scc, T d) { return scc ? a : d; })},
      {"s_mov_b*",                    salu([](T a) { return a; })},
      {"s_movrels_b*",                indexed(kSource0, salu([](T a) { return a; }))},
      {"s_movreld_b*",                indexed(kResult, salu([](T a) { return a; }))},
      {"s_cselect_b*",                salu([](T a, T b, bool scc) { return scc ? a : b; })},
      {"s_not_b*",                    salu([](T a) { return nonzero(~a); })},
      {"s_lshl_b*",                   salu([](T a, u32 b) { return nonzero(a << b % kBits); })},
      {"s_lshr_b*",                   salu([](T a, u32 b) { return nonzero(a >> b % kBits); })},
      {"s_ashr_i*",                   salu([](std::make_signed_t<T> a, u32 b) { return nonzero(a >> b % kBits); })},
      {"s_brev_b*",                   salu([](T a) { return __builtin_elementwise_bitreverse(a); })},
      {"s_bcnt1_i32_b*",              salu([](T a) { return nonzero(std::popcount(a)); })},
      {"s_bcnt0_i32_b*",              salu([](T a) { return nonzero(std::popcount(~a)); })},
      {"s_bfm_b*",                    salu([](u32 a, u32 b) { return ((T{1} << a % kBits) - 1) << b % kBits; })},
      {"s_flbit_i32_b* s_clz_i32_u*", salu([](T a) { return leading_zeros(a); })},
      {"s_ff1_i32_b* s_ctz_i32_b*",   salu([](T a) { return trailing_zeros(a); })},
      {"s_bitcmp0_b*",                salu([](T a, u32 b) { return (a >> b % kBits & 1) == 0; })},
      {"s_bitcmp1_b*",                salu([](T a, u32 b) { return (a >> b % kBits & 1) == 1; })},
      {"s_bitset0_b*",                salu_in_place([](u32 a, T d) { return d & ~(T{1} << a % kBits); })},
      {"s_bitset1_b*",                salu_in_place([](u32 a, T d) { return d | T{1} << a % kBits; })},
  });
}

template <typename T>
void add_signed_or_not(Table& table, const std::string& type) {
  table.add(type, {
      {"s_min_*", salu([](T a, T b) { return Flagged{a < b ? a : b, a < b}; })},
      {"s_max_*", salu([](T a, T b) { return Flagged{a > b ? a : b, a >= b}; })},
      {"s_bfe_*", salu([](T a, u32 b) { return nonzero(bit_field(a, b % 32, b >> 16 & 127)); })},
  });
  add_comparisons<T>(table, "s_cmp_*_" + type, salu);
}

// An instruction with a `k` in its name has a constant of 16 bits.
void add_arithmetic(Table& table) {
  table.add({
      {"s_movk_i32",                 salu([](i16 k) { return i32{k}; })},
      {"s_sext_i32_i8",              salu([](i32 a) { return bit_field(a, 0, 8); })},
      {"s_sext_i32_i16",             salu([](i32 a) { return bit_field(a, 0, 16); })},
      {"s_pack_ll_b32_b16",          salu([](u32 a, u32 b) { return (a & 0xffff) | b << 16; })},
      {"s_pack_lh_b32_b16",          salu([](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); })},
      {"s_pack_hl_b32_b16",          salu([](u32 a, u32 b) { return a >> 16 | b << 16; })},
      {"s_pack_hh_b32_b16",          salu([](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); })},
      {"s_flbit_i32 s_cls_i32",      salu([](i32 a) { return leading_signs(a); })},
      {"s_bfe_u64",                  salu([](u64 a, u32 b) { return nonzero(bit_field(a, b % 64, b >> 16 & 127)); })},
      {"s_bfe_i64",                  salu([](i64 a, u32 b) { return nonzero(bit_field(a, b % 64, b >> 16 & 127)); })},
      {"s_lshl1_add_u32",            shift_and_add<1>()},
      {"s_lshl2_add_u32",            shift_and_add<2>()},
      {"s_lshl3_add_u32",            shift_and_add<3>()},
      {"s_lshl4_add_u32",            shift_and_add<4>()},
      {"s_abs_i32",                  salu([](i32 a) { return nonzero<u32>(a < 0 ? -u32(a) : a); })},
      {"s_add_u32 s_add_co_u32",     salu([](u32 a, u32 b) { return add_with_carry(a, b); })},
      {"s_sub_u32 s_sub_co_u32",     salu([](u32 a, u32 b) { return subtract_with_borrow(a, b); })},
      {"s_addc_u32 s_add_co_ci_u32", salu([](u32 a, u32 b, bool scc) { return add_with_carry(a, b, scc); })},
      {"s_subb_u32 s_sub_co_ci_u32", salu([](u32 a, u32 b, bool scc) { return subtract_with_borrow(a, b, scc); })},
      {"s_add_i32 s_add_co_i32",     salu([](i32 a, i32 b) { return overflowing(i64{a} + b); })},
      {"s_sub_i32 s_sub_co_i32",     salu([](i32 a, i32 b) { return overflowing(i64{a} - b); })},
      {"s_addk_i32 s_addk_co_i32",   salu_in_place([](i16 k, i32 d) { return overflowing(i64{d} + k); })},
      {"s_add_nc_u64",               salu([](u64 a, u64 b) { return a + b; })},
      {"s_sub_nc_u64",               salu([](u64 a, u64 b) { return a - b; })},
      {"s_mul_i32",                  salu([](u32 a, u32 b) { return a * b; })},
      {"s_mulk_i32",                 salu_in_place([](i16 k, u32 d) { return d * k; })},
      {"s_mul_hi_u32",               salu([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; })},
      {"s_mul_hi_i32",               salu([](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; })},
      {"s_mul_u64",                  salu([](u64 a, u64 b) { return a * b; })},
  });
}
// clang-format on

}  // namespace

void add_scalar_instructions(Table& table) {
  add_bitwise<u32>(table);
  add_bitwise<u64>(table);
  add_signed_or_not<u32>(table, "u32");
  add_signed_or_not<i32>(table, "i32");
  add_comparisons<u64>(table, "s_cmp_*_u64", salu);
  add_comparisons<u32, u16>(table, "s_cmpk_*_u32", salu);
  add_comparisons<i32, i16>(table, "s_cmpk_*_i32", salu);
  add_arithmetic(table);
}

}  // namespace opkiln::interpreter
