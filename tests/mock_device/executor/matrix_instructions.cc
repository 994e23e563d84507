// Models of the MMA instructions and of ldmatrix. Each element of a fragment is in the lane and the
// register where AMD's ISA guides and NVIDIA's PTX manual put it. Nothing here knows how
// kernels/portable uses the instructions.
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/portable/vendor/mock_interface.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {
namespace {

using enum vendor::MatrixInstruction;

// D[m][n] += A[m][k] * B[k][n]. A slot counts a lane's elements from the low end of its registers.
struct Place {
  uint32_t lane, slot;
};

struct Layout {
  uint32_t lanes, n, k;  // m is always 16.
  Place (*a)(uint32_t m, uint32_t k);
  Place (*b)(uint32_t n, uint32_t k);
  Place (*d)(uint32_t m, uint32_t n);
};

Place mma_a(uint32_t m, uint32_t k) {
  return {m % 8 * 4 + k % 8 / 2, k / 8 * 4 + m / 8 * 2 + k % 2};
}
Place mma_b(uint32_t n, uint32_t k) { return {n * 4 + k % 8 / 2, k / 8 * 2 + k % 2}; }
Place mma_d(uint32_t m, uint32_t n) { return {m % 8 * 4 + n / 2, m / 8 * 2 + n % 2}; }

template <uint32_t kSlots>
Place mfma_input(uint32_t line, uint32_t k) {
  return {k / kSlots * 16 + line, k % kSlots};
}
Place mfma_d(uint32_t m, uint32_t n) { return {m / 4 * 16 + n, m % 4}; }

Place gfx11_input(uint32_t line, uint32_t k) { return {line, k}; }
Place gfx11_d(uint32_t m, uint32_t n) { return {m % 2 * 16 + n, m / 2}; }

Place gfx12_input(uint32_t line, uint32_t k) { return {k / 4 % 2 * 16 + line, k / 8 * 4 + k % 4}; }
Place gfx12_d(uint32_t m, uint32_t n) { return {m / 8 * 16 + n, m % 8}; }

constexpr Layout layout_of(vendor::MatrixInstruction instruction) {
  switch (instruction) {
    case kMmaM8N8K4:
      return {};
    case kMmaM16N8K8:
      return {32, 8, 8, mma_a, mma_b, mma_d};
    case kMmaM16N8K16:
      return {32, 8, 16, mma_a, mma_b, mma_d};
    case kMfma16x16x8:
      return {64, 16, 8, mfma_input<2>, mfma_input<2>, mfma_d};
    case kMfma16x16x16:
      return {64, 16, 16, mfma_input<4>, mfma_input<4>, mfma_d};
    case kMfma16x16x32:
      return {64, 16, 32, mfma_input<8>, mfma_input<8>, mfma_d};
    case kWmmaGfx11:
      return {32, 16, 16, gfx11_input, gfx11_input, gfx11_d};
    case kWmmaGfx12:
      return {32, 16, 16, gfx12_input, gfx12_input, gfx12_d};
  }
}

struct Product {
  bool is_bfloat16, flushes;
  const uint32_t *a, *b;
  float* sums;

  float flushed(float sum) const {
    return flushes && std::fpclassify(sum) == FP_SUBNORMAL ? std::copysign(0.0f, sum) : sum;
  }

  float widened(const uint32_t* registers, uint32_t slot) const {
    uint32_t bits = registers[slot / 2] >> slot % 2 * 16 & 0xffff;
    if (flushes && !(bits & (is_bfloat16 ? 0x7f80 : 0x7c00))) bits &= 0x8000;
    if (is_bfloat16) return std::bit_cast<float>(bits << 16);
    const uint32_t sign = bits >> 15 << 31, moved = (bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | moved | 0x7f800000);
    return std::bit_cast<float>(sign | moved) * 0x1p112f;
  }
};

template <vendor::MatrixInstruction kInstruction>
void multiply(std::span<void* const> lanes) {
  constexpr Layout kLayout = layout_of(kInstruction);
  if (lanes.size() != kLayout.lanes) fail("a matrix instruction needs a whole wave");
  const auto in = [&](uint32_t lane) { return static_cast<const Product*>(lanes[lane]); };
  for (uint32_t lane = 0; kInstruction == kWmmaGfx11 && lane < 16; ++lane) {
    if (std::memcmp(in(lane)->a, in(lane + 16)->a, 32) ||
        std::memcmp(in(lane)->b, in(lane + 16)->b, 32)) {
      fail("gfx11's WMMA needs the same inputs in both halves of the wave");
    }
  }

  float b[kLayout.k][kLayout.n];
  for (uint32_t k = 0; k < kLayout.k; ++k) {
    for (uint32_t n = 0; n < kLayout.n; ++n) {
      const auto [lane, slot] = kLayout.b(n, k);
      b[k][n] = in(lane)->widened(in(lane)->b, slot);
    }
  }
  for (uint32_t m = 0; m < 16; ++m) {
    float row[kLayout.n] = {};
    for (uint32_t k = 0; k < kLayout.k; ++k) {
      const auto [lane, slot] = kLayout.a(m, k);
      const float a = in(lane)->widened(in(lane)->a, slot);
      for (uint32_t n = 0; n < kLayout.n; ++n) row[n] += a * b[k][n];
    }
    for (uint32_t n = 0; n < kLayout.n; ++n) {
      const auto [lane, slot] = kLayout.d(m, n);
      float& sum = in(lane)->sums[slot];
      sum = in(lane)->flushed(in(lane)->flushed(sum) + row[n]);
    }
  }
}

// Volta's m8n8k4, which computes four independent products. Product q has four lanes from 4 * q on,
// and four from 16 + 4 * q on. Each of those lanes gives one row of A and one column of B.
void multiply_by_eights(std::span<void* const> lanes) {
  if (lanes.size() != 32) fail("a matrix instruction needs a whole wave");
  for (uint32_t lane = 0; lane < 32; ++lane) {
    const auto with_line = [&](uint32_t line) {
      return static_cast<const Product*>(lanes[line / 4 * 16 + lane % 16 / 4 * 4 + line % 4]);
    };
    for (uint32_t slot = 0; slot < 8; ++slot) {
      const Product* left = with_line(lane / 16 * 4 + (lane & 1) + (slot & 2));
      const Product* right = with_line((slot & 4) + (lane & 2) + (slot & 1));
      float total = 0.0f;
      for (uint32_t k = 0; k < 4; ++k)
        total += left->widened(left->a, k) * right->widened(right->b, k);
      static_cast<const Product*>(lanes[lane])->sums[slot] += total;
    }
  }
}

struct MatrixLoad {
  const uint16_t* row;
  uint32_t* words;
};

// ldmatrix: lane 8 * i + j points at row j of matrix i, and each lane gets two elements of that
// matrix in word i.
template <bool kTransposes>
void load(std::span<void* const> lanes) {
  if (lanes.size() != 32) fail("ldmatrix needs a whole wave");
  const auto in = [&](uint32_t lane) { return static_cast<const MatrixLoad*>(lanes[lane]); };
  for (uint32_t lane = 0; lane < 32; ++lane) {
    if (reinterpret_cast<uintptr_t>(in(lane)->row) % 16) fail("ldmatrix has a misaligned row");
    for (uint32_t matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](uint32_t i, uint32_t j) -> uint32_t {
        return kTransposes ? in(8 * matrix + j)->row[i] : in(8 * matrix + i)->row[j];
      };
      const uint32_t i = lane / 4, j = lane % 4 * 2;
      in(lane)->words[matrix] = element(i, j) | element(i, j + 1) << 16;
    }
  }
}

}  // namespace

void multiply_add(vendor::MatrixInstruction instruction, bool is_bfloat16, bool flushes,
                  const uint32_t* a, const uint32_t* b, float* sums) {
  Product product = {is_bfloat16, flushes, a, b, sums};
  switch (instruction) {
    case kMmaM8N8K4:
      return run_with_wave(multiply_by_eights, &product);
    case kMmaM16N8K8:
      return run_with_wave(multiply<kMmaM16N8K8>, &product);
    case kMmaM16N8K16:
      return run_with_wave(multiply<kMmaM16N8K16>, &product);
    case kMfma16x16x8:
      return run_with_wave(multiply<kMfma16x16x8>, &product);
    case kMfma16x16x16:
      return run_with_wave(multiply<kMfma16x16x16>, &product);
    case kMfma16x16x32:
      return run_with_wave(multiply<kMfma16x16x32>, &product);
    case kWmmaGfx11:
      return run_with_wave(multiply<kWmmaGfx11>, &product);
    case kWmmaGfx12:
      return run_with_wave(multiply<kWmmaGfx12>, &product);
  }
}

void load_matrices(bool transposes, const void* row, uint32_t* words) {
  MatrixLoad registers = {static_cast<const uint16_t*>(row), words};
  run_with_wave(transposes ? load<true> : load<false>, &registers);
}

}  // namespace opkiln::mock
