// What every quantizer does with a quantization group: reduces it to its range (absmax, or min and
// max), loads and stores its codes and scales, and draws random bits for stochastic rounding.
#pragma once

#include "kernels/portable/hash.h"
#include "kernels/quantize/arguments.h"
#include "kernels/quantize/bits.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

// The range of a group's values. If the group has a NaN or an infinity, `high` is infinite.
struct Range {
  float low, high;
};

// Returns the largest magnitude in the thread's packets, or NaN or infinity if there is one. It
// compares bits as integers, which orders magnitudes and puts infinity and NaN on top.
template <typename Row, typename Source>
OPKILN_DEVICE float thread_absmax(const Row& row, const Source& x) {
  using Values = decltype(x(CodesAt{}));
  uint32_t absmax = 0;
  if constexpr (kIsSame<Values, Floats<kCodesInPacket>>) {
    const auto see = [&](float value) {
      const uint32_t bits = bit_cast<uint32_t>(abs(value));
      absmax = bits > absmax ? bits : absmax;
    };
    for_each_element(row, see, x);
    return bit_cast<float>(absmax);
  } else {
    row.for_each([&](CodesAt at) {
#pragma unroll
      for (const uint32_t pair : bit_cast<Vector<uint32_t, 4>>(x(at)).elements) {
        absmax = max_of_halves(absmax, pair & 0x7fff7fff);
      }
    });
    absmax = max_of_halves(absmax, absmax >> 16);
    return widen(bit_cast<Values>(Vector<uint32_t, 4>{absmax}).elements[0]);
  }
}

// Reduces a group to its range. Without an offset, the range is symmetric about zero.
template <typename Row, typename Source>
OPKILN_DEVICE Range range_of(Row& row, const Source& x, bool has_offset) {
  if (!has_offset) {
    const float absmax = row.largest(min(thread_absmax(row, x), kInfinity));
    return {-absmax, absmax};
  }
  // max() ignores a NaN, so `poison` looks for one: a NaN or an infinity times zero leaves a NaN in
  // the sum.
  float poison = 0.0f, high = -kInfinity, depth = -kInfinity;
  const auto see = [&](float value) {
    poison = fma(value, 0.0f, poison);
    high = max(high, value);
    depth = max(depth, -value);
  };
  for_each_element(row, see, x);
  const float low = -row.largest(depth);
  return {low, row.largest(poison == 0.0f ? high : kInfinity)};
}

// One group's codes and scales in memory. kPiece bytes of its codes move at a time.
template <typename Row, uint32_t kBits, uint32_t kPiece>
class StoredGroup {
 public:
  // Without opaque(), nvcc would multiply the address out again for each packet.
  OPKILN_DEVICE StoredGroup(const Groups& groups, uint64_t index)
      : codes_(opaque(groups.codes + index * groups.code_stride)),
        scales_(groups.scales + index * groups.scale_stride) {}

  OPKILN_DEVICE Words<kBits> operator()(CodesAt at) const {
    return read_bytes<kBits, kPiece, Row::kIsAligned>(address(at), byte_count(at));
  }

  OPKILN_DEVICE void write(CodesAt at, const Words<kBits>& words) const {
    write_bytes<kBits, kPiece, Row::kIsAligned>(address(at), words, byte_count(at));
  }

  OPKILN_DEVICE float scale(uint32_t which = 0) const {
    return bit_cast<float>(read_bytes<4, 4, Row::kIsAligned>(scales_ + 4 * which));
  }

  OPKILN_DEVICE void write_scale(float value, uint32_t which = 0) const {
    write_bytes<4, 4, Row::kIsAligned>(scales_ + 4 * which, bit_cast<Words<4>>(value));
  }

 private:
  OPKILN_DEVICE uint8_t* address(CodesAt at) const {
    return codes_ + at.column / kCodesInPacket * kBits;
  }

  static OPKILN_DEVICE uint32_t byte_count(CodesAt at) { return (at.count * kBits + 7) / 8; }

  uint8_t* codes_;
  uint8_t* scales_;
};

// Replaces the codes past the end of the row with `padding`.
OPKILN_DEVICE Codes padded(Codes codes, CodesAt at, uint32_t padding) {
#pragma unroll
  for (uint32_t i = 0; i < kCodesInPacket; ++i) {
    if (i >= at.count) codes.elements[i] = padding;
  }
  return codes;
}

// 32 random bits for each column of a group, as a hash of the seed, the group and the column.
class GroupNoise {
 public:
  OPKILN_DEVICE GroupNoise(const uint64_t* seed, uint32_t group) {
    const uint64_t bits = load(seed);
    key_ = mix(static_cast<uint32_t>(bits) + kGolden * group, static_cast<uint32_t>(bits >> 32));
    offset_ = mix(key_ + group, static_cast<uint32_t>(bits));
  }

  OPKILN_DEVICE uint32_t operator()(uint64_t column) const {
    return mix(static_cast<uint32_t>(column) + offset_, key_);
  }

  // Returns a uniform number in [0, 1).
  OPKILN_DEVICE float uniform(uint64_t column) const {
    return static_cast<float>((*this)(column) >> 8) * 0x1p-24f;
  }

 private:
  uint32_t key_, offset_;
};

}  // namespace opkiln
