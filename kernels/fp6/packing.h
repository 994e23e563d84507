// The packed layout of FP6 weights, and their dequantization to fp16 or bf16 by bit operations.
//
// Codes are stored in panels of 64 channels by 64 features, laid out so that a warp's loads are
// coalesced on every architecture.
#pragma once

#include "kernels/fp6/arguments.h"
#include "kernels/portable/floats.h"

namespace opkiln::fp6 {

constexpr uint32_t kPanel = 64;  // A panel is a square of this many channels by this many features.
constexpr uint32_t kPlaneWords = kPanel * kPanel * 2 / 32;

OPKILN_DEVICE float scale_of(const Weights& weights, uint32_t channel) {
  if (weights.has_fp16_scales) {
    return widen(load(static_cast<const Half*>(weights.scales) + channel));
  }
  return load(static_cast<const float*>(weights.scales) + channel);
}

// A channel's 64 features in a panel fall into four parts, each of which is two runs of eight.
constexpr uint32_t kParts = 4;
OPKILN_DEVICE uint32_t start_of(uint32_t part, uint32_t run) { return 32 * run + 8 * part; }

// The codes of one part, for each of the four channels `row` + 16 * quarter. A channel's 16 codes
// take three words, one in each plane.
struct Codes {
  static constexpr uint32_t kQuarters = 4;
  Vector<Vector<uint32_t, kQuarters>, 3> planes;

  OPKILN_DEVICE static Codes at(const Weights& weights, uint32_t panel, uint32_t row,
                                uint32_t part) {
    const auto words_in = [&](const Planes& planes, uint32_t plane) {
      const uint32_t* words = planes.words + uint64_t{panel} * planes.stride + plane * kPlaneWords;
      return load<kQuarters>(words + (row * kParts + part) * kQuarters);
    };
    return {words_in(weights.first, 0), words_in(weights.others, 0), words_in(weights.others, 1)};
  }

  // Returns one channel's 16 values, without its scale. Each byte holds a code, with the sign on
  // top and the rest in the low five bits, as in the high byte of an fp16. The two spare bits in
  // each byte of the three words make up a fourth word of codes.
  template <typename T>
  OPKILN_DEVICE Vector<Vector<T, 8>, 2> decoded(uint32_t quarter) const {
    const uint32_t a = planes[0][quarter], b = planes[1][quarter], c = planes[2][quarter];
    const uint32_t top = blend(0x80808080, a << 1, a >> 1);
    const uint32_t fourth = blend(0xf0f0f0f0, top, blend(0x0c0c0c0c, b >> 3, c >> 5));
    const uint32_t pairs[] = {
        high_bytes<T>(a << 8), high_bytes<T>(a), high_bytes<T>(b << 8),      high_bytes<T>(b),
        high_bytes<T>(c << 8), high_bytes<T>(c), high_bytes<T>(fourth << 8), high_bytes<T>(fourth)};
    return bit_cast<Vector<Vector<T, 8>, 2>>(pairs);
  }

 private:
  // A bitwise select, which is one instruction on both vendors.
  OPKILN_DEVICE static uint32_t blend(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
    return (where_set & mask) | (elsewhere & ~mask);
  }

  // Converts the codes in bytes 1 and 3 to a pair of T. With its exponent in the low bits of T's, a
  // code reads as its value over 2^(T's bias - 3), subnormals included, so one multiply corrects
  // it.
  template <typename T>
  OPKILN_DEVICE static uint32_t high_bytes(uint32_t word) {
    if constexpr (kIsSame<T, Half>) {
      return scale_pair<T, 15 - 3>(word & 0x9f009f00);
    } else {
      return scale_pair<T, 127 - 3>(blend(0x80008000, word, word >> 3) & 0x83e083e0);
    }
  }
};

}  // namespace opkiln::fp6
