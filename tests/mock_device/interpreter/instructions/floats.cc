// The vector ALU's float instructions, and the scalar ones of gfx11.5 and gfx12.
#include "tests/mock_device/interpreter/decoder/floats.h"

#include <cmath>
#include <utility>

#include "tests/mock_device/interpreter/instructions/comparisons.h"
#include "tests/mock_device/interpreter/instructions/division.h"

namespace opkiln::interpreter {
namespace {

// fp32 has too few bits to round an fp16 FMA only once.
f16 fused(f16 a, f16 b, f16 c) { return f16(std::fma(f64(a), f64(b), f64(c))); }
f32 fused(f32 a, f32 b, f32 c) { return std::fma(a, b, c); }
f64 fused(f64 a, f64 b, f64 c) { return std::fma(a, b, c); }

// The old multiply-add rounds twice and has no subnormals, whatever the mode.
f32 unfused(f32 a, f32 b, f32 c) { return flushed(flushed(flushed(a) * flushed(b)) + flushed(c)); }

// Only gfx90a flushes the fp16 inputs, as measured for LLVM's change 205101. The sum is taken to be
// flushed everywhere. The documents give neither the order of the additions nor their rounding.
template <bool kFlushesPairs>
f32 dot2(u32 a, u32 b, f32 sum) {
  const auto half = [](u32 bits) {
    return f32(kFlushesPairs ? flushed(from_bits<f16>(bits)) : from_bits<f16>(bits));
  };
  return flushed(fused(half(a >> 16), half(b >> 16), fused(half(a), half(b), flushed(sum))));
}

Definition dot2_of_fp16(bool is_in_place) {
  return {kValu, [=](Syntax& syntax) {
            const Formula keeping = [](u32 a, u32 b, f32 c) { return dot2<false>(a, b, c); };
            const Formula flushing = [](u32 a, u32 b, f32 c) { return dot2<true>(a, b, c); };
            const bool flushes = syntax.target.name == "gfx90a";
            return dot_of_pairs(flushes ? flushing : keeping, is_in_place).decode(syntax);
          }};
}

// The host's conversion rounds to nearest, and this steps back where that went away from zero.
u32 truncated_to_fp16(f32 x) {
  const f16 nearest = f16(x);
  return bits_of(nearest) - (std::abs(f32(nearest)) > std::abs(x));
}

// An infinity or a NaN is its own mantissa, with the exponent 0.
std::pair<f32, i32> split(f32 x) {
  int power = 0;
  return {std::isfinite(x) ? std::frexp(x, &power) : x, power};
}

// `names` has a `*` where the operation goes.
template <typename T, T max(T, T), T min(T, T)>
void add_extrema(Table& table, const std::string& names) {
  const auto add = [&](const char* operation, Formula formula) {
    table.add(operation, {{names, valu(formula)}});
  };
  add("max", [](T a, T b) { return max(a, b); });
  add("min", [](T a, T b) { return min(a, b); });
  add("max3", [](T a, T b, T c) { return max(max(a, b), c); });
  add("min3", [](T a, T b, T c) { return min(min(a, b), c); });
  add("maxmin", [](T a, T b, T c) { return min(max(a, b), c); });
  add("minmax", [](T a, T b, T c) { return max(min(a, b), c); });
  add("med3", [](T a, T b, T c) {
    if (is_nan(a) || is_nan(b) || is_nan(c)) return min(min(a, b), c);
    return max(min(a, b), min(max(a, b), c));
  });
}

// clang-format off
template <typename T>
void add_arithmetic(Table& table, const std::string& type) {
  table.add(type, {
      {"v_add_*",                     valu([](T a, T b) -> T { return a + b; })},
      {"v_sub_*",                     valu([](T a, T b) -> T { return a - b; })},
      {"v_subrev_*",                  valu([](T a, T b) -> T { return b - a; })},
      {"v_mul_*",                     valu([](T a, T b) -> T { return a * b; })},
      {"v_fma_* v_fmaak_* v_fmamk_*", valu([](T a, T b, T c) { return fused(a, b, c); })},
      {"v_fmac_*",                    valu_in_place([](T a, T b, T d) { return fused(a, b, d); })},
      {"v_floor_*",                   valu([](T a) { return __builtin_elementwise_floor(a); })},
      {"v_ceil_*",                    valu([](T a) { return __builtin_elementwise_ceil(a); })},
      {"v_trunc_*",                   valu([](T a) { return __builtin_elementwise_trunc(a); })},
      {"v_rndne_*",                   valu([](T a) { return __builtin_elementwise_roundeven(a); })},
      {"v_maximum_*",                 valu([](T a, T b) { return maximum(a, b); })},
      {"v_minimum_*",                 valu([](T a, T b) { return minimum(a, b); })},
      {"v_maximum3_*",                valu([](T a, T b, T c) { return maximum(maximum(a, b), c); })},
      {"v_minimum3_*",                valu([](T a, T b, T c) { return minimum(minimum(a, b), c); })},
  });
  // It takes bits, because it sees a subnormal in every mode.
  const Formula is_of_class = [](BitsOf<T> a, u32 mask) -> bool { return mask >> class_of(from_bits<T>(a)) & 1; };
  table.add(type, {{"v_cmp_class_*", valu(is_of_class)}, {"v_cmpx_class_*", valu_to_exec(is_of_class)}});
  add_vector_comparisons<T>(table, type);
  add_extrema<T, max_ieee, min_ieee>(table, "v_*_" + type);
  add_extrema<T, max_number, min_number>(table, "v_*_num_" + type);
}

template <typename T>
void add_division(Table& table, const std::string& type) {
  table.add(type, {
      {"v_ldexp_*",     valu([](T a, i32 b) { return std::ldexp(a, b); })},
      {"v_div_scale_*", valu([](T a, T b, T c) { return Division<T>::scale(a, b, c); })},
      {"v_div_fmas_*",  valu([](T a, T b, T c, bool vcc) { return Division<T>::last_fma(a, b, c, vcc); })},
      {"v_div_fixup_*", valu([](T a, T b, T c) { return Division<T>::fix_up(a, b, c); })},
  });
}

// In fp32 these have no subnormals, whatever the mode. Hardware is good to 1 ulp, and these round
// correctly.
void add_transcendentals(Table& table) {
  const auto add = [&](const char* operations, Formula formula) {
    table.add(operations, {{"v_*_f32", transcendental(formula)}, {"v_s_*_f32", scalar_transcendental(formula)}});
  };
  add("rcp rcp_iflag", [](f32 a) { return flushed(1 / flushed(a)); });
  add("sqrt",          [](f32 a) { return std::sqrt(flushed(a)); });
  add("rsq",           [](f32 a) { return f32(1 / std::sqrt(f64(flushed(a)))); });
  add("exp",           [](f32 a) { return flushed(std::exp2(a)); });
  add("log",           [](f32 a) { return std::log2(flushed(a)); });
  table.add({{"v_rcp_f64", transcendental([](f64 a) { return 1 / a; })}});
}

void add_conversions(Table& table) {
  const auto add = [&](const char* types, Formula formula) {
    table.add(types, {{"v_cvt_*", valu(formula)}, {"s_cvt_*", salu(formula)}});
  };
  add("f16_f32",    [](f32 a) { return f16(a); });
  add("f32_f16",    [](f16 a) { return f32(a); });
  add("f32_f64",    [](f64 a) { return f32(a); });
  add("f64_f32",    [](f32 a) { return f64(a); });
  add("f32_u32",    [](u32 a) { return f32(a); });
  add("f32_i32",    [](i32 a) { return f32(a); });
  add("f64_u32",    [](u32 a) { return f64(a); });
  add("f64_i32",    [](i32 a) { return f64(a); });
  add("u32_f32",    [](f32 a) { return saturated<u32>(a); });
  add("i32_f32",    [](f32 a) { return saturated<i32>(a); });
  add("u32_f64",    [](f64 a) { return saturated<u32>(a); });
  add("i32_f64",    [](f64 a) { return saturated<i32>(a); });
  add("hi_f32_f16", [](u32 a) { return f32(from_bits<f16>(a >> 16)); });
  add("f32_bf16",   [](u16 a) { return from_bits<f32>(u32{a} << 16); });
  add("f16_u16",    [](u16 a) { return f16(a); });
  add("f16_i16",    [](i16 a) { return f16(a); });
  add("f32_ubyte0", [](u32 a) { return f32(a & 255); });
  add("f32_ubyte1", [](u32 a) { return f32(a >> 8 & 255); });
  add("f32_ubyte2", [](u32 a) { return f32(a >> 16 & 255); });
  add("f32_ubyte3", [](u32 a) { return f32(a >> 24); });
  add("flr_i32_f32 floor_i32_f32",    [](f32 a) { return saturated<i32>(std::floor(a)); });
  add("pkrtz_f16_f32 pk_rtz_f16_f32", [](f32 a, f32 b) { return truncated_to_fp16(a) | truncated_to_fp16(b) << 16; });
  table.add({
      {"v_frexp_mant_f32",    valu([](f32 a) { return split(a).first; })},
      {"v_frexp_exp_i32_f32", valu([](f32 a) { return split(a).second; })},
  });
  table.add({
      {"v_pack_b32_f16",    valu([](f16 a, f16 b) { return bits_of(a) | u32{bits_of(b)} << 16; })},
      {"v_cvt_pk_f16_f32",  valu([](f32 a, f32 b) { return bits_of(f16(a)) | u32{bits_of(f16(b))} << 16; })},
      {"v_cvt_pk_bf16_f32", valu([](f32 a, f32 b) { return rounded_to_bf16(a) | rounded_to_bf16(b) << 16; })},
  });
}

template <typename T>
void add_packed(Table& table, const std::string& type) {
  table.add(type, {
      {"v_pk_add_*", packed([](T a, T b) -> T { return a + b; })},
      {"v_pk_mul_*", packed([](T a, T b) -> T { return a * b; })},
      {"v_pk_fma_*", packed([](T a, T b, T c) { return fused(a, b, c); })},
  });
}

void add_packed_extrema(Table& table) {
  table.add({
      {"v_pk_max_f16",     packed([](f16 a, f16 b) { return max_ieee(a, b); })},
      {"v_pk_min_f16",     packed([](f16 a, f16 b) { return min_ieee(a, b); })},
      {"v_pk_max_num_f16", packed([](f16 a, f16 b) { return max_number(a, b); })},
      {"v_pk_min_num_f16", packed([](f16 a, f16 b) { return min_number(a, b); })},
  });
}

void add_multiply_adds(Table& table) {
  table.add({
      {"v_fma_mix_f32",                     mixed([](f32 a, f32 b, f32 c) { return fused(a, b, c); })},
      {"v_fma_mixlo_f16",                   mixed([](f32 a, f32 b, f32 c) { return f16(fused(a, b, c)); })},
      {"v_fma_mixhi_f16",                   mixed([](f32 a, f32 b, f32 c) { return f16(fused(a, b, c)); }, 16)},
      {"v_mad_f32 v_madak_f32 v_madmk_f32", valu([](f32 a, f32 b, f32 c) { return unfused(a, b, c); })},
      {"v_mac_f32",                         valu_in_place([](f32 a, f32 b, f32 d) { return unfused(a, b, d); })},
      {"v_dot2_f32_f16",                    dot2_of_fp16(/*is_in_place=*/false)},
      {"v_dot2c_f32_f16 v_dot2acc_f32_f16", dot2_of_fp16(/*is_in_place=*/true)},
  });
}

template <typename T>
void add_scalar_floats(Table& table, const std::string& type) {
  table.add(type, {
      {"s_add_*",             salu([](T a, T b) -> T { return a + b; })},
      {"s_sub_*",             salu([](T a, T b) -> T { return a - b; })},
      {"s_mul_*",             salu([](T a, T b) -> T { return a * b; })},
      {"s_fmaak_* s_fmamk_*", salu([](T a, T b, T c) { return fused(a, b, c); })},
      {"s_fmac_*",            salu_in_place([](T a, T b, T d) { return fused(a, b, d); })},
      {"s_max_*",             salu([](T a, T b) { return max_ieee(a, b); })},
      {"s_min_*",             salu([](T a, T b) { return min_ieee(a, b); })},
      {"s_max_num_*",         salu([](T a, T b) { return max_number(a, b); })},
      {"s_min_num_*",         salu([](T a, T b) { return min_number(a, b); })},
      {"s_maximum_*",         salu([](T a, T b) { return maximum(a, b); })},
      {"s_minimum_*",         salu([](T a, T b) { return minimum(a, b); })},
      {"s_floor_*",           salu([](T a) { return __builtin_elementwise_floor(a); })},
      {"s_ceil_*",            salu([](T a) { return __builtin_elementwise_ceil(a); })},
      {"s_trunc_*",           salu([](T a) { return __builtin_elementwise_trunc(a); })},
      {"s_rndne_*",           salu([](T a) { return __builtin_elementwise_roundeven(a); })},
  });
  add_comparisons<T>(table, "s_cmp_*_" + type, salu);
}
// clang-format on

}  // namespace

void add_float_instructions(Table& table) {
  add_arithmetic<f16>(table, "f16");
  add_arithmetic<f32>(table, "f32");
  add_arithmetic<f64>(table, "f64");
  add_division<f32>(table, "f32");
  add_division<f64>(table, "f64");
  add_packed<f16>(table, "f16");
  add_packed<f32>(table, "f32");
  add_packed_extrema(table);
  add_transcendentals(table);
  add_conversions(table);
  add_multiply_adds(table);
  add_scalar_floats<f16>(table, "f16");
  add_scalar_floats<f32>(table, "f32");
}

}  // namespace opkiln::interpreter
