// The packed layout of FP6 weights, and their dequantization to fp16 or bf16 by bit operations.
//
// Codes are stored in panels of 64 channels by 64 features, laid out so that a warp's loads are
// coalesced on every architecture.
#pragma once

#include "kernels/fp6/arguments.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/math.h"
#include "kernels/portable/packed/packed.h"

namespace opkiln::fp6 {

constexpr uint32_t kPanel = 64;  // A panel is a square of this many channels by this many features.
constexpr uint32_t kPlaneWords = kPanel * kPanel * 2 / 32;
constexpr uint32_t kQuarters = 4;

// A channel's 64 features in a panel fall into four parts, each of which is two runs of eight.
constexpr uint32_t kParts = 4;
OPKILN_DEVICE uint32_t start_of(uint32_t part, uint32_t run) { return 32 * run + 8 * part; }

// With its exponent in the low bits of an fp16's, a code reads as its value over this, subnormals
// included.
constexpr float kFp16Bias = 1 << (15 - 3);

OPKILN_DEVICE uint32_t panels_across(const Weights& weights) {
  return (weights.features + kPanel - 1) / kPanel;
}

OPKILN_DEVICE float scale_of(const Weights& weights, uint32_t channel) {
  if (weights.has_fp16_scales) {
    return widen(load(static_cast<const Half*>(weights.scales) + channel));
  }
  return load(static_cast<const float*>(weights.scales) + channel);
}

// Where the planes of one panel begin.
struct PanelAddress {
  const uint32_t *first, *others;

  OPKILN_DEVICE PanelAddress(const Weights& weights, uint32_t panel)
      : first(weights.first.words + uint64_t{panel} * weights.first.stride),
        others(weights.others.words + uint64_t{panel} * weights.others.stride) {}
};

// The codes of one part, for each of the four channels `row` + 16 * quarter. A channel's 16 codes
// take three words, one in each plane.
//
// Each byte holds a code, with the sign on top and the rest in the low five bits, as in the high
// byte of an fp16. The two spare bits in each byte of the three words make up a fourth word of
// codes.
struct Codes {
  static constexpr uint32_t kWords = 4;
  using OfQuarters = Vector<uint32_t, kQuarters>;
  Vector<OfQuarters, 3> planes;

  // The bytes from the beginning of a plane to these codes.
  OPKILN_DEVICE static uint32_t offset_of(uint32_t row, uint32_t part) {
    return (row * kParts + part) * kWidestAccess;
  }

  // AMD's loads add a lane's 32-bit offset and a constant one to the warp's address for free.
  OPKILN_DEVICE static Codes at(const PanelAddress& panel, uint32_t offset, uint32_t constant = 0) {
    const auto words_at = [&](const uint32_t* planes, uint32_t plane) {
      const char* own = reinterpret_cast<const char*>(planes) + offset + constant;
      return load_once(reinterpret_cast<const uint32_t*>(own) + plane * kPlaneWords);
    };
    return {words_at(panel.first, 0), words_at(panel.others, 0), words_at(panel.others, 1)};
  }

  // Returns the values of a channel's codes from 4 * i on, over kFp16Bias.
  OPKILN_DEVICE Vector<Half, 4> as_fp16(uint32_t quarter, uint32_t i) const {
    // The compiler merges the calls for the four quarters, so each shift is done once.
    const uint32_t codes = words(i)[quarter], raised = shift_unmasked<8>(words(i))[quarter];
    Vector<uint32_t, 2> pairs = {raised & 0x9f009f00, codes & 0x9f009f00};
#if defined(OPKILN_LOOKS_UP_BYTES)
    // The fourth word's spare bits are clear, so its bytes only have to move.
    if (i == 3) pairs = {look_up_bytes(codes, 0x020c000c), look_up_bytes(codes, 0x030c010c)};
#endif
    return bit_cast<Vector<Half, 4>>(pairs);
  }

  // Returns the values themselves. A bf16 that read as its value over 2^124 would leave the
  // products no room in fp32.
  OPKILN_DEVICE Vector<BFloat16, 4> as_bf16(uint32_t quarter, uint32_t i) const {
    Vector<uint32_t, 2> pairs;
#pragma unroll
    for (uint32_t j = 0; j < 2; ++j) {
      if constexpr (OPKILN_HAS_MMA_K16) {  // One instruction multiplies a pair of bf16.
        const uint32_t codes = words(i)[quarter] << (j ? 0 : 8);
        pairs[j] = scale_pair<BFloat16, 127 - 3>(blend<0x80008000>(codes, codes >> 3) & 0x83e083e0);
      } else {  // One instruction widens either fp16 of a pair and multiplies it.
        const auto halves = opaque(bit_cast<Vector<Vector<Half, 2>, 2>>(as_fp16(quarter, i))[j]);
        const auto value = [&](uint32_t k) { return fma(widen(halves[k]), kFp16Bias, 0.0f); };
        pairs[j] = vendor::high_halves(bit_cast<uint32_t>(value(0)), bit_cast<uint32_t>(value(1)));
      }
    }
    return bit_cast<Vector<BFloat16, 4>>(pairs);
  }

 private:
  // Returns the i-th word of each of the four channels.
  OPKILN_DEVICE OfQuarters words(uint32_t i) const {
    if (i < 3) return planes[i];
    OfQuarters low = shift_unmasked<-2>(planes[2]), fourth;
#pragma unroll
    for (uint32_t q = 0; q < kQuarters; ++q) low[q] = blend<0x60606060>(planes[1][q], low[q]);
    low = shift_unmasked<-3>(low);
#pragma unroll
    for (uint32_t q = 0; q < kQuarters; ++q) {
#if defined(OPKILN_LOOKS_UP_BYTES)
      const uint32_t high = shift_unmasked<-5>(planes[0])[q] & 0x03030303;
      fourth[q] = look_up_bytes(0x90801000, high) | (low[q] & 0x0f0f0f0f);
#else
      const uint32_t high = blend<0x80808080>(planes[0][q] << 1, planes[0][q] >> 1);
      fourth[q] = blend<0x0f0f0f0f>(low[q], high);
#endif
    }
    return fourth;
  }
};

}  // namespace opkiln::fp6
