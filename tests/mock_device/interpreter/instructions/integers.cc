// The vector ALU's integer and bitwise instructions.
#include <algorithm>

#include "tests/mock_device/interpreter/instructions/bits.h"
#include "tests/mock_device/interpreter/instructions/comparisons.h"

namespace opkiln::interpreter {
namespace {

u64 product_u24(u32 a, u32 b) { return u64{a & 0xffffff} * (b & 0xffffff); }
i64 product_i24(i32 a, i32 b) { return i64{bit_field(a, 0, 24)} * bit_field(b, 0, 24); }

i32 clamped(i64 exact) { return std::clamp<i64>(exact, INT32_MIN, INT32_MAX); }

template <typename A, typename B>
u32 dot_of_bytes(A a, B b, u32 sum) {
#pragma unroll
  for (u32 at = 0; at < 32; at += 8) sum += bit_field(a, at, 8) * bit_field(b, at, 8);
  return sum;
}

// From gfx11 on, `neg_lo` says which of the two sources are signed.
Action dot_of_any_bytes(Syntax& syntax) {
  const Formula formulas[] = {[](u32 a, u32 b, u32 c) { return dot_of_bytes(a, b, c); },
                              [](i32 a, u32 b, u32 c) { return dot_of_bytes(a, b, c); },
                              [](u32 a, i32 b, u32 c) { return dot_of_bytes(a, b, c); },
                              [](i32 a, i32 b, u32 c) { return dot_of_bytes(a, b, c); }};
  return valu(formulas[syntax.bits("neg_lo") & 3]).decode(syntax);
}

// Each byte of `selectors` picks one of the eight bytes, spreads the sign of one of the four
// halves, or gives a constant.
u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
#pragma unroll
  for (u32 shift = 0; shift < 32; shift += 8) {
    const u32 selector = selectors >> shift & 255;
    const u32 picked = (selector & 4 ? high : low) >> selector % 4 * 8;
    const u32 sign = (selector & 2 ? high : low) >> (selector % 2 * 16 + 15) & 1;
    const u32 byte = selector < 8 ? picked : selector < 12 ? -sign : selector == 12 ? 0 : ~0u;
    result |= (byte & 255) << shift;
  }
  return result;
}

// Each bit of the result is the bit of `table` that the sources' three bits index.
u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma unroll
  for (u32 index = 0; index < 8; ++index) {
    const u32 matches = (index & 4 ? a : ~a) & (index & 2 ? b : ~b) & (index & 1 ? c : ~c);
    result |= matches & -(table >> index & 1);
  }
  return result;
}

// clang-format off
template <typename T>
void add_ordering(Table& table, const std::string& type) {
  table.add(type, {
      {"v_max_*",    valu([](T a, T b) { return std::max(a, b); })},
      {"v_min_*",    valu([](T a, T b) { return std::min(a, b); })},
      {"v_max3_*",   valu([](T a, T b, T c) { return std::max(std::max(a, b), c); })},
      {"v_min3_*",   valu([](T a, T b, T c) { return std::min(std::min(a, b), c); })},
      {"v_maxmin_*", valu([](T a, T b, T c) { return std::min(std::max(a, b), c); })},
      {"v_minmax_*", valu([](T a, T b, T c) { return std::max(std::min(a, b), c); })},
      {"v_med3_*",   valu([](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); })},
  });
  add_vector_comparisons<T>(table, type);
}

void add_moves(Table& table) {
  table.add({
      {"v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", valu([](u32 a) { return a; })},
      {"v_mov_b64",     valu([](u64 a) { return a; })},
      {"v_movrels_b32", indexed(kSource0, valu([](u32 a) { return a; }))},
      {"v_movreld_b32", indexed(kResult, valu([](u32 a) { return a; }))},
      {"v_pk_mov_b32",  packed_move()},
      {"v_cndmask_b32", valu([](u32 a, u32 b, bool takes_b) { return takes_b ? b : a; })},
  });
}

void add_sums(Table& table) {
  table.add({
      {"v_add_u32 v_add_nc_u32",               valu([](u32 a, u32 b) { return a + b; })},
      {"v_sub_u32 v_sub_nc_u32",               valu([](u32 a, u32 b) { return a - b; })},
      {"v_subrev_u32 v_subrev_nc_u32",         valu([](u32 a, u32 b) { return b - a; })},
      {"v_add_u32+clamp v_add_nc_u32+clamp",   valu([](u32 a, u32 b) { return a + std::min(b, ~a); })},
      {"v_sub_u32+clamp v_sub_nc_u32+clamp",   valu([](u32 a, u32 b) { return a - std::min(a, b); })},
      {"v_subrev_u32+clamp",                   valu([](u32 a, u32 b) { return b - std::min(a, b); })},
      {"v_subrev_nc_u32+clamp",                valu([](u32 a, u32 b) { return b - std::min(a, b); })},
      {"v_add_i32+clamp v_add_nc_i32+clamp",   valu([](i32 a, i32 b) { return clamped(i64{a} + b); })},
      {"v_sub_i32+clamp v_sub_nc_i32+clamp",   valu([](i32 a, i32 b) { return clamped(i64{a} - b); })},
      {"v_subrev_u16",                         valu([](u16 a, u16 b) -> u16 { return b - a; })},
      {"v_add_u16 v_add_nc_u16",               valu([](u16 a, u16 b) -> u16 { return a + b; })},
      {"v_sub_u16 v_sub_nc_u16",               valu([](u16 a, u16 b) -> u16 { return a - b; })},
      {"v_sub_u16+clamp v_sub_nc_u16+clamp",   valu([](u16 a, u16 b) -> u16 { return a - std::min(a, b); })},
      {"v_add3_u32",                           valu([](u32 a, u32 b, u32 c) { return a + b + c; })},
      {"v_sad_u32",                            valu([](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; })},
      {"v_xad_u32",                            valu([](u32 a, u32 b, u32 c) { return (a ^ b) + c; })},
      {"v_add_lshl_u32",                       valu([](u32 a, u32 b, u32 c) { return (a + b) << c % 32; })},
      {"v_lshl_add_u32",                       valu([](u32 a, u32 b, u32 c) { return (a << b % 32) + c; })},
      {"v_lshl_add_u64",                       valu([](u64 a, u32 b, u64 c) { return (a << b % 8) + c; })},
      {"v_add_co_u32",                         valu([](u32 a, u32 b) { return add_with_carry(a, b); })},
      {"v_sub_co_u32",                         valu([](u32 a, u32 b) { return subtract_with_borrow(a, b); })},
      {"v_subrev_co_u32",                      valu([](u32 a, u32 b) { return subtract_with_borrow(b, a); })},
      {"v_addc_co_u32 v_add_co_ci_u32",        valu([](u32 a, u32 b, bool c) { return add_with_carry(a, b, c); })},
      {"v_subb_co_u32 v_sub_co_ci_u32",        valu([](u32 a, u32 b, bool c) { return subtract_with_borrow(a, b, c); })},
      {"v_subbrev_co_u32 v_subrev_co_ci_u32",  valu([](u32 a, u32 b, bool c) { return subtract_with_borrow(b, a, c); })},
  });
}

void add_products(Table& table) {
  table.add({
      {"v_mul_lo_u16",     valu([](u16 a, u16 b) -> u16 { return u32{a} * b; })},
      {"v_mul_lo_u32",     valu([](u32 a, u32 b) { return a * b; })},
      {"v_mul_hi_u32",     valu([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; })},
      {"v_mul_hi_i32",     valu([](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; })},
      {"v_mul_u32_u24",    valu([](u32 a, u32 b) -> u32 { return product_u24(a, b); })},
      {"v_mul_i32_i24",    valu([](i32 a, i32 b) -> i32 { return product_i24(a, b); })},
      {"v_mul_hi_u32_u24", valu([](u32 a, u32 b) -> u32 { return product_u24(a, b) >> 32; })},
      {"v_mul_hi_i32_i24", valu([](i32 a, i32 b) -> i32 { return product_i24(a, b) >> 32; })},
      {"v_mad_u32_u16",    valu([](u16 a, u16 b, u32 c) { return u32{a} * b + c; })},
      {"v_mad_i32_i16",    valu([](i16 a, i16 b, u32 c) { return a * b + c; })},
      {"v_mad_u32_u24",    valu([](u32 a, u32 b, u32 c) -> u32 { return product_u24(a, b) + c; })},
      {"v_mad_i32_i24",    valu([](i32 a, i32 b, i32 c) -> i32 { return product_i24(a, b) + c; })},
      {"v_dot4_u32_u8",    valu([](u32 a, u32 b, u32 c) { return dot_of_bytes(a, b, c); })},
      {"v_dot4_i32_i8",    valu([](i32 a, i32 b, u32 c) { return dot_of_bytes(a, b, c); })},
      {"v_dot4c_i32_i8",   valu_in_place([](i32 a, i32 b, u32 d) { return dot_of_bytes(a, b, d); })},
      {"v_dot4_i32_iu8",   {kValu, dot_of_any_bytes}},
      {"v_mad_u16 v_mad_legacy_u16", valu([](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; })},
      {"v_mad_u64_u32 v_mad_co_u64_u32", valu([](u32 a, u32 b, u64 c) {
         return Flagged{u64{a} * b + c, u64{a} * b > ~c};
       })},
      {"v_mad_i64_i32 v_mad_co_i64_i32", valu([](i32 a, i32 b, i64 c) {
         const __int128 sum = __int128{c} + i64{a} * b;
         return Flagged{i64(sum), sum < 0};
       })},
  });
}

// A shift with `rev` in its name has the count first.
template <typename Unsigned>
void add_shifts(Table& table) {
  using Signed = std::make_signed_t<Unsigned>;
  using Count = std::conditional_t<sizeof(Unsigned) == 2, u16, u32>;
  constexpr u32 kBits = 8 * sizeof(Unsigned);
  table.add(std::to_string(kBits), {
      {"v_lshlrev_b*", valu([](Count a, Unsigned b) -> Unsigned { return b << a % kBits; })},
      {"v_lshrrev_b*", valu([](Count a, Unsigned b) -> Unsigned { return b >> a % kBits; })},
      {"v_ashrrev_i*", valu([](Count a, Signed b) -> Signed { return b >> a % kBits; })},
  });
}

void add_bitwise(Table& table) {
  table.add({
      {"v_not_b32",                valu([](u32 a) { return ~a; })},
      {"v_and_b32",                valu([](u32 a, u32 b) { return a & b; })},
      {"v_or_b32",                 valu([](u32 a, u32 b) { return a | b; })},
      {"v_xor_b32",                valu([](u32 a, u32 b) { return a ^ b; })},
      {"v_xnor_b32",               valu([](u32 a, u32 b) { return ~(a ^ b); })},
      {"v_or3_b32",                valu([](u32 a, u32 b, u32 c) { return a | b | c; })},
      {"v_xor3_b32",               valu([](u32 a, u32 b, u32 c) { return a ^ b ^ c; })},
      {"v_and_or_b32",             valu([](u32 a, u32 b, u32 c) { return (a & b) | c; })},
      {"v_lshl_or_b32",            valu([](u32 a, u32 b, u32 c) { return a << b % 32 | c; })},
      {"v_bfi_b32",                valu([](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); })},
      {"v_bfe_u32",                valu([](u32 a, u32 b, u32 c) { return bit_field(a, b % 32, c % 32); })},
      {"v_bfe_i32",                valu([](i32 a, u32 b, u32 c) { return bit_field(a, b % 32, c % 32); })},
      {"v_alignbit_b32",           valu([](u32 a, u32 b, u32 c) -> u32 { return (u64{a} << 32 | b) >> c % 32; })},
      {"v_alignbyte_b32",          valu([](u32 a, u32 b, u32 c) -> u32 { return (u64{a} << 32 | b) >> c % 4 * 8; })},
      {"v_bfm_b32",                valu([](u32 a, u32 b) { return ((1u << a % 32) - 1) << b % 32; })},
      {"v_not_b16",                valu([](u16 a) -> u16 { return ~a; })},
      {"v_and_b16",                valu([](u16 a, u16 b) -> u16 { return a & b; })},
      {"v_or_b16",                 valu([](u16 a, u16 b) -> u16 { return a | b; })},
      {"v_xor_b16",                valu([](u16 a, u16 b) -> u16 { return a ^ b; })},
      {"v_perm_b32",               valu([](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); })},
      {"v_bfrev_b32",              valu([](u32 a) { return __builtin_bitreverse32(a); })},
      {"v_bcnt_u32_b32",           valu([](u32 a, u32 b) { return std::popcount(a) + b; })},
      {"v_ffbh_u32 v_clz_i32_u32", valu([](u32 a) { return leading_zeros(a); })},
      {"v_ffbl_b32 v_ctz_i32_b32", valu([](u32 a) { return trailing_zeros(a); })},
      {"v_ffbh_i32 v_cls_i32",     valu([](i32 a) { return leading_signs(a); })},
      {"v_bitop3_b32", valu_with_table([](u32 a, u32 b, u32 c, u32 t) { return look_up_bits(a, b, c, t); })},
      {"v_bitop3_b16", valu_with_table([](u16 a, u16 b, u16 c, u32 t) -> u16 { return look_up_bits(a, b, c, t); })},
  });
}

void add_packed(Table& table) {
  table.add({
      {"v_pk_add_u16 v_pk_add_i16", packed([](u16 a, u16 b) -> u16 { return a + b; })},
      {"v_pk_sub_u16 v_pk_sub_i16", packed([](u16 a, u16 b) -> u16 { return a - b; })},
      {"v_pk_mul_lo_u16",           packed([](u16 a, u16 b) -> u16 { return u32{a} * b; })},
      {"v_pk_mad_u16",              packed([](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; })},
      {"v_pk_max_u16",              packed([](u16 a, u16 b) { return std::max(a, b); })},
      {"v_pk_min_u16",              packed([](u16 a, u16 b) { return std::min(a, b); })},
      {"v_pk_max_i16",              packed([](i16 a, i16 b) { return std::max(a, b); })},
      {"v_pk_min_i16",              packed([](i16 a, i16 b) { return std::min(a, b); })},
      {"v_pk_lshlrev_b16",          packed([](u16 a, u16 b) -> u16 { return b << a % 16; })},
      {"v_pk_lshrrev_b16",          packed([](u16 a, u16 b) -> u16 { return b >> a % 16; })},
      {"v_pk_ashrrev_i16",          packed([](u16 a, i16 b) -> i16 { return b >> a % 16; })},
  });
}
// clang-format on

}  // namespace

void add_integer_instructions(Table& table) {
  add_ordering<u16>(table, "u16");
  add_ordering<i16>(table, "i16");
  add_ordering<u32>(table, "u32");
  add_ordering<i32>(table, "i32");
  add_vector_comparisons<u64>(table, "u64");
  add_vector_comparisons<i64>(table, "i64");
  add_shifts<u16>(table);
  add_shifts<u32>(table);
  add_shifts<u64>(table);
  add_moves(table);
  add_sums(table);
  add_products(table);
  add_bitwise(table);
  add_packed(table);
}

}  // namespace opkiln::interpreter
