// MFMA and WMMA: D = A * B + C, for a 16x16 result in fp32.
//
// The layouts are those of AMD's Matrix Instruction Calculator. In each of them a lane holds part
// of row `lane % 16` of A, and of column `lane % 16` of B, C and D.
#include <algorithm>
#include <cstring>

#include "tests/mock_device/interpreter/decoder/floats.h"
#include "tests/mock_device/interpreter/decoder/table.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

constexpr u32 kSize = 16, kMaxDepth = 32;  // gfx950 has the deepest, with K = 32.

// A group is 16 neighbouring lanes. A lane's elements are numbered two to a register.
struct Layout {
  u32 lanes, depth, elements;
  u32 (*k_of)(u32 group, u32 element);
  u32 (*row_of)(u32 group, u32 sum);
};

template <u32 kDepth>
constexpr Layout kMfma = {64, kDepth, kDepth / 4,
                          [](u32 group, u32 element) { return kDepth / 4 * group + element; },
                          [](u32 group, u32 sum) { return 4 * group + sum; }};

// Both halves of the wave hold all of A and B.
constexpr Layout kWmmaGfx11 = {32, 16, 16, [](u32, u32 element) { return element; },
                               [](u32 group, u32 sum) { return 2 * sum + group; }};

constexpr Layout kWmmaGfx12 = {
    32, 16, 8, [](u32 group, u32 element) { return element / 4 * 8 + 4 * group + element % 4; },
    [](u32 group, u32 sum) { return 8 * group + sum; }};

enum Input { kFp16, kBf16 };

using Line = f32 __attribute__((ext_vector_type(kSize)));
using Words = u32 __attribute__((ext_vector_type(kSize)));

// A subnormal has none of the bits of `exponent` set.
void flush(Words& words, u32 exponent, u32 sign) { words &= Words((words & exponent) != 0) | sign; }

struct Product {
  Layout layout;
  Input input;
  bool flushes;
  Operand d, a, b, c;

  // Widens one half of each of 16 lanes' words.
  void widen(const u32* from, u32 half, Line& line) const {
    using Halves = u16 __attribute__((ext_vector_type(kSize)));
    using Fp16s = f16 __attribute__((ext_vector_type(kSize)));
    Words words;
    std::memcpy(&words, from, sizeof(words));
    words >>= 16 * half;
    if (flushes) flush(words, input == kFp16 ? 0x7c00 : 0x7f80, 0x8000);
    line = input == kBf16
               ? Line(words << 16)
               : __builtin_convertvector(Fp16s(__builtin_convertvector(words, Halves)), Line);
  }

  // Fills in, for each k, a column of A or a row of B.
  void gather(Wave& wave, const Operand& operand, Line* lines) const {
    uint64_t seen = 0;
    for (u32 element = 0; element < layout.elements; ++element) {
      const u32* words = wave.vector(operand.registers.first + element / 2);
      for (u32 group = 0; group < layout.lanes / kSize; ++group, words += kSize) {
        const u32 k = layout.k_of(group, element);
        if (seen >> k & 1) {
          if (!std::equal(words, words + kSize, words - kSize)) {
            fail("the two halves of the wave hold different matrices");
          }
          continue;
        }
        seen |= uint64_t{1} << k;
        widen(words, element % 2, lines[k]);
      }
    }
  }

  void operator()(Wave& wave) const {
    if (wave.exec() != wave.all_lanes()) fail("a matrix instruction needs every lane active");
    Line columns[kMaxDepth], rows[kMaxDepth];
    Words results[kSize];  // In the order of D's registers and lanes.
    gather(wave, a, columns);
    gather(wave, b, rows);
    const u32 groups = layout.lanes / kSize;
    for (u32 index = 0; index < kSize; ++index) {
      const u32 i = layout.row_of(index % groups, index / groups);
      Words sums = u32(c.constant);
      if (c.is_vector())
        std::memcpy(&sums, wave.vector(c.registers.first) + index * kSize, 4 * kSize);
      if (flushes) flush(sums, Format<f32>::kInfinity, Format<f32>::kSign);
      // The documents do not say in which order the hardware adds.
      Line products = 0;
      for (u32 k = 0; k < layout.depth; ++k) products += columns[k][i] * rows[k];
      results[index] = Words(Line(sums) + products);
      if (flushes) flush(results[index], Format<f32>::kInfinity, Format<f32>::kSign);
    }
    std::memcpy(wave.vector(d.registers.first), results, sizeof(results));
    wave.counts.multiply_adds += kSize * kSize * layout.depth;
    wave.waits.note_product();
  }
};

Product decode(Syntax& syntax, const Layout& layout, Input input) {
  // gfx90a flushes the subnormal inputs and results of its 16-bit MFMA, whatever the mode says.
  const Product product = {layout,
                           input,
                           syntax.target.name == "gfx90a",
                           syntax.operand(),
                           syntax.operand(),
                           syntax.operand(),
                           syntax.operand()};
  const u32 sums = kSize * kSize / layout.lanes, inputs = layout.elements / 2;
  if (syntax.target.lanes != layout.lanes || product.d.registers.count != sums ||
      product.a.registers.count != inputs || product.b.registers.count != inputs ||
      product.c.registers.count != (product.c.is_vector() ? sums : 0)) {
    fail("the operands do not fit the layout for ", layout.lanes, " lanes");
  }
  return product;
}

Definition mfma(Layout layout, Input input) {
  return {kMatrix, [=](Syntax& syntax) { return decode(syntax, layout, input); }};
}

Definition wmma(Input input) {
  return {kMatrix, [=](Syntax& syntax) {
            return decode(syntax, syntax.target.generation == 11 ? kWmmaGfx11 : kWmmaGfx12, input);
          }};
}

}  // namespace

void add_matrix_instructions(Table& table) {
  table.add({
      {"v_mfma_f32_16x16x8bf16", mfma(kMfma<8>, kBf16)},
      {"v_mfma_f32_16x16x16f16 v_mfma_f32_16x16x16_f16", mfma(kMfma<16>, kFp16)},
      {"v_mfma_f32_16x16x16bf16_1k v_mfma_f32_16x16x16_bf16", mfma(kMfma<16>, kBf16)},
      {"v_mfma_f32_16x16x32_f16", mfma(kMfma<32>, kFp16)},
      {"v_mfma_f32_16x16x32_bf16", mfma(kMfma<32>, kBf16)},
      {"v_wmma_f32_16x16x16_f16", wmma(kFp16)},
      {"v_wmma_f32_16x16x16_bf16", wmma(kBf16)},
  });
}

}  // namespace opkiln::interpreter
